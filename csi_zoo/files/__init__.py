"""Reads users' files into data sets, and writes results for MATLAB."""

from csi_zoo.files.channel_tensors import compute_eigenvectors
from csi_zoo.files.inspection import inspect
from csi_zoo.files.loading import load
from csi_zoo.files.matlab import save_mat

__all__ = ["compute_eigenvectors", "inspect", "load", "save_mat"]
