"""Wall-clock timing, and a description of the hardware."""

import os
import platform
import re
import statistics
import timeit
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np

from csi_zoo.core.codec import Codec, decode_all_layers


def measure_median_seconds(function: Callable[[], object], repeats: int = 5) -> float:
    """Return the median time of `repeats` calls of `function`, after one warm-up call."""
    function()
    return statistics.median(timeit.repeat(function, number=1, repeat=repeats))


def latency(codec: Codec, eigenvectors: np.ndarray, repeats: int = 15) -> dict[str, float]:
    """Return `encode_ms` and `decode_ms`, the median milliseconds for the batch `eigenvectors`."""
    bits = codec.encode(eigenvectors)
    shape = np.shape(eigenvectors)
    return {
        "encode_ms": 1e3 * measure_median_seconds(lambda: codec.encode(eigenvectors), repeats),
        "decode_ms": 1e3
        * measure_median_seconds(lambda: decode_all_layers(codec, bits, shape), repeats),
    }


def describe_hardware() -> str:
    """Describe the processor, the cores that this process may use, and the backend's device."""
    cpu_info = Path("/proc/cpuinfo")
    cpu_text = cpu_info.read_text("utf-8") if cpu_info.exists() else ""
    name_match = re.search(r"model name\s*: (.+)", cpu_text)
    processor = name_match[1] if name_match else platform.machine()
    core_count = os.process_cpu_count()
    core_text = "1 core" if core_count == 1 else f"{core_count} cores"
    device = "CPU" if "cpu" in str(keras.ops.zeros(1).device).lower() else "accelerator"
    return f"{processor}, {core_text}, {keras.backend.backend()} on the {device}"
