"""The combinatorial index of a subset (TS 38.214 5.2.2.2.3)."""

from functools import cache
from math import comb

import numpy as np

from csi_zoo.core.bit_fields import BitFields


@cache
def _get_binomials(set_size: int, subset_size: int) -> np.ndarray:
    """Return C(x, y) at `[y, x]`, for x below `set_size` and y up to `subset_size`."""
    rows = [[comb(x, y) for x in range(set_size)] for y in range(subset_size + 1)]
    table = np.array(rows, object)
    max_value = max(table.max(initial=0), comb(set_size, subset_size))
    return table.astype(BitFields.from_ranges([max_value]).dtype)


def encode_subset(members: np.ndarray, set_size: int) -> np.ndarray:
    """Return the sum of C(set_size - 1 - n_i, k - i) over the increasing `members` `(..., k)`."""
    subset_size = members.shape[-1]
    table = _get_binomials(set_size, subset_size)
    return table[np.arange(subset_size, 0, -1), set_size - 1 - members].sum(axis=-1)


def decode_subset(index: np.ndarray, set_size: int, subset_size: int) -> np.ndarray:
    """Invert `encode_subset`: return the increasing members `(..., subset_size)` of `index`."""
    table = _get_binomials(set_size, subset_size)
    members = np.empty((*index.shape, subset_size), np.int64)
    for position in range(subset_size):
        binomials = table[subset_size - position]
        x = np.searchsorted(binomials, index, side="right") - 1
        members[..., position] = set_size - 1 - x
        index = index - binomials[x]
    return members
