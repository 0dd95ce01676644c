"""Training, the recipes of presets, and sweeps. KerasTuner loads when a sweep first needs it."""

from importlib import import_module
from typing import Any

from csi_zoo.training.distillation import learn_from_reports
from csi_zoo.training.panels import train_on_panels
from csi_zoo.training.phases import compress_progressively, guide_encoder, train
from csi_zoo.training.preset_training import train_preset, train_preset_on
from csi_zoo.training.recipe import Recipe
from csi_zoo.training.schedule import Schedule
from csi_zoo.training.seed_runs import list_training_differences, train_seeds
from csi_zoo.training.trainer import NoGainWarning

__all__ = [
    "NoGainWarning",
    "Recipe",
    "Schedule",
    "compress_progressively",
    "guide_encoder",
    "learn_from_reports",
    "list_training_differences",
    "train",
    "train_on_panels",
    "train_preset",
    "train_preset_on",
    "train_seeds",
]

_LAZY_MODULES = {"CSIHyperModel": "hypermodel", "SweepResults": "sweep_results", "sweep": "sweeps"}


def __getattr__(name: str) -> Any:
    if name in _LAZY_MODULES:
        return getattr(import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
