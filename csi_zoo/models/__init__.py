"""The architectures. Each builder takes a geometry and returns a compiled `NeuralCodec`."""

from csi_zoo.layers.front_ends.front_end import (
    Alignment,
    Centring,
    FrontEnd,
    Ranking,
    Scaling,
    Steering,
)
from csi_zoo.models import migration  # noqa: F401 (it registers the classes that old files name)
from csi_zoo.models.autoencoder import autoencoder
from csi_zoo.models.beamnet import (
    BeamNet,
    LinkRestartError,
    TemporalBeamNet,
    any_array,
    beamnet,
    channel_beamnet,
    kronecker_beamnet,
    kronecker_channel_beamnet,
    temporal,
)
from csi_zoo.models.builders import BUILDERS
from csi_zoo.models.csinet.clnet import clnet
from csi_zoo.models.csinet.crnet import crnet
from csi_zoo.models.csinet.csinet import csinet
from csi_zoo.models.csinet.transnet import transnet
from csi_zoo.models.neural_codec import NeuralCodec
from csi_zoo.models.parts import Parts
from csi_zoo.models.tokens.builders import cnn, evcsinet, scalable, scalable_gated
from csi_zoo.models.tokens.deep import deep, deep_separable
from csi_zoo.models.tokens.slim import slim

__all__ = [
    "BUILDERS",
    "Alignment",
    "BeamNet",
    "Centring",
    "FrontEnd",
    "LinkRestartError",
    "NeuralCodec",
    "Parts",
    "Ranking",
    "Scaling",
    "Steering",
    "TemporalBeamNet",
    "any_array",
    "autoencoder",
    "beamnet",
    "channel_beamnet",
    "clnet",
    "cnn",
    "crnet",
    "csinet",
    "deep",
    "deep_separable",
    "evcsinet",
    "kronecker_beamnet",
    "kronecker_channel_beamnet",
    "scalable",
    "scalable_gated",
    "slim",
    "temporal",
    "transnet",
]
