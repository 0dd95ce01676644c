"""An architecture with a quantizer of its own. `csi-zoo train mu_law:mu_law_net` trains it."""

import math

import csi_zoo  # isort: skip (it selects the backend, so it precedes Keras)
import keras
from keras import ops

from csi_zoo import layers, models


@keras.saving.register_keras_serializable("mu_law")
class MuLaw(layers.Bottleneck):
    """Quantizes values from -1 to 1 in cells that are narrow near zero and wide at the ends."""

    def __init__(self, bits: int = 4, mu: float = 8.0, **kwargs: object) -> None:
        super().__init__(**kwargs)
        self.bits, self.mu = bits, mu

    def field_widths(self, size: int) -> list[int]:
        return [self.bits] * size

    def quantize(self, values: keras.KerasTensor) -> keras.KerasTensor:
        # ONNX has no log1p or expm1, so both methods use log and exp.
        x = ops.sign(values) * ops.log(1 + self.mu * ops.abs(values)) / math.log(1 + self.mu)
        return ops.clip(ops.floor((x + 1) / 2 * 2**self.bits), 0, 2**self.bits - 1)

    def dequantize(self, fields: keras.KerasTensor) -> keras.KerasTensor:
        x = (ops.cast(fields, "float32") + 0.5) / 2**self.bits * 2 - 1
        return ops.sign(x) * (ops.exp(ops.abs(x) * math.log(1 + self.mu)) - 1) / self.mu

    def get_config(self) -> dict[str, object]:
        return {**super().get_config(), "bits": self.bits, "mu": self.mu}


def mu_law_net(
    geometry: csi_zoo.Geometry,
    width: int = 128,
    values: int = 14,
    bits: int = 4,
    front_end: str | None = "steering",
) -> models.NeuralCodec:
    """Build a small dense network whose report has `values * bits` bits, and the front end's."""

    def encode(x: keras.KerasTensor) -> keras.KerasTensor:
        x = keras.layers.Dense(width, "relu")(keras.layers.Flatten()(x))
        return keras.layers.Dense(values, "tanh")(x)

    def decode(x: keras.KerasTensor) -> keras.KerasTensor:
        x = keras.layers.Dense(width, "relu")(x)
        return keras.layers.Dense(geometry.subbands * geometry.ports * 2)(x)

    return models.autoencoder(
        geometry, encode, decode, bottleneck=MuLaw(bits), front_end=front_end, name="mu_law"
    )
