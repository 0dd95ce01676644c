"""Sample types, and their data sets in memory, on disk and in batches."""

from csi_zoo.data.dataset import Dataset, as_dataset
from csi_zoo.data.matrices import ChannelMatrices
from csi_zoo.data.sequences import Sequences

__all__ = ["ChannelMatrices", "Dataset", "Sequences", "as_dataset"]
