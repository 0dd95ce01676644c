"""Confidence intervals by the percentile bootstrap."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike


def compute_bootstrap_interval(
    statistic: Callable[[np.ndarray], ArrayLike], sample_count: int, resample_count: int
) -> np.ndarray:
    """Return the 95 % confidence interval of each value of `statistic`, on a last axis of size 2.

    The resamples are seeded. An interval is NaN if its value is NaN in any of them.

    Args:
        statistic: Maps the sample indices of one resample to an array of values.
        sample_count: The number of independent samples.
        resample_count: The number of resamples to draw.

    >>> compute_bootstrap_interval(np.mean, 101, 1000).round()
    array([44., 56.])
    """
    rng = np.random.default_rng(0)
    resamples = (rng.integers(sample_count, size=sample_count) for _ in range(resample_count))
    values = np.array([statistic(indices) for indices in resamples])
    return np.moveaxis(np.percentile(values, [2.5, 97.5], axis=0), 0, -1)
