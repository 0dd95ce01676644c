"""Exports a model's encoder and decoder as files that run without Keras."""

from csi_zoo.exporting.exporter import export
from csi_zoo.exporting.formats import FORMATS
from csi_zoo.exporting.verification import ExportCheck

__all__ = ["FORMATS", "ExportCheck", "export"]
