"""Upper limits on the sizes of a network, which reject invalid arguments and recipes."""

from csi_zoo.core.validation import validate_count

SIZE_LIMITS = {
    "codeword_size": 8192,
    "model_dim": 2048,
    "feedforward_dim": 16384,
    "hidden_dim": 16384,
    "num_blocks": 128,
    "kernel_size": 255,
}


def validate_size(name: str, value: object, low: int = 1) -> int:
    """Return `value` as an `int`, or raise unless it is from `low` to `SIZE_LIMITS[name]`."""
    return validate_count(name, value, low, SIZE_LIMITS[name])
