"""The base class of the parts that a BeamNet variant is composed of."""

from typing import Any

from csi_zoo.models.beamnet.arrays import Namespace, Weights
from csi_zoo.models.beamnet.layout import BeamNetConfig


class Part:
    """A transform, initializer, codebook or context model, bound to weights.

    Attributes:
        config: The model's sizes.
        weights: The model's weights and constant tables, as tensors of `xp`.
        xp: The array namespace, `NUMPY` or `KERAS`.
        forecast: The `Forecast` of the layer that an update corrects, and otherwise `None`.
    """

    def __init__(
        self, config: BeamNetConfig, weights: Weights, xp: Namespace, forecast: Any = None
    ) -> None:
        self.config = config
        self.weights = weights
        self.xp = xp
        self.forecast = forecast
