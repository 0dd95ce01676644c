"""AI-based CSI compression as 3GPP Rel-20 specifies it, following RAN1 up to meeting #127."""

from csi_zoo.rel20.checking import check_encoder
from csi_zoo.rel20.encoder_training import train_encoder
from csi_zoo.rel20.exchange import Exchange, FeedbackSet
from csi_zoo.rel20.feedback import Feedback
from csi_zoo.rel20.monitoring import Monitor
from csi_zoo.rel20.pairing import pair, pairing_id, with_levels
from csi_zoo.rel20.sharing import share_dataset, share_encoder
from csi_zoo.rel20.target_csi import TargetCSI

__all__ = [
    "Exchange",
    "Feedback",
    "FeedbackSet",
    "Monitor",
    "TargetCSI",
    "check_encoder",
    "pair",
    "pairing_id",
    "share_dataset",
    "share_encoder",
    "train_encoder",
    "with_levels",
]
