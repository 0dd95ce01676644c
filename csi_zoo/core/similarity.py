"""The cosine similarity and the SGCS of complex NumPy vectors. `metrics` has those of tensors."""

import numpy as np


def compute_cosines(a: np.ndarray, b: np.ndarray, norms: np.ndarray | None = None) -> np.ndarray:
    """Return `|a^H b| / (|a| |b|)` along the last axis, or 0 where a vector is zero.

    A caller that already has `|a| |b|` passes it as `norms`, which saves two passes.
    """
    if norms is None:
        norms = np.sqrt(np.vecdot(a, a).real) * np.sqrt(np.vecdot(b, b).real)
    return np.minimum(np.abs(np.vecdot(a, b)) / np.where(norms > 0, norms, 1), 1)


def compute_sgcs(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the squared generalized cosine similarity of `a` and `b` along the last axis.

    >>> compute_sgcs(np.array([[2j, 0], [0, 1], [0, 0]]), np.array([1, 0])).tolist()
    [1.0, 0.0, 0.0]
    """
    return compute_cosines(a, b) ** 2
