"""Precoding at the gNB and SINR at the UE, for both the link-level and the system-level rates.

A stream is one layer of one user. Streams share the transmit power equally. A stream's `gain` is
its SNR if it is the only stream and has the total power. A stream of zeros with a gain
of zero is absent, which lets users of different ranks share one array.
"""

import numpy as np

_EPSILON = 1e-30


def compute_zero_forcing_precoders(directions: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """Return regularized zero-forcing precoders: V (V^H V + streams / gains)^-1, in unit columns.

    Args:
        directions: V, the reported unit vectors `(..., ports, streams)`.
        gains: `(..., streams)`.
    """
    inverse_gram, _ = _invert_regularized_gram(directions.conj().mT @ directions, gains)
    precoders = directions @ inverse_gram.astype(directions.dtype)
    return precoders / (np.linalg.norm(precoders, axis=-2, keepdims=True) + _EPSILON)


def compute_zero_forcing_sinr(gram: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """Return each stream's SINR under zero forcing, if its channel equals its reported direction.

    It needs only `gram`, V^H V `(..., streams, streams)`, so a scheduler can test many groups.
    """
    inverse_gram, noise_powers = _invert_regularized_gram(gram, gains)
    identity = np.eye(gram.shape[-1])
    coupling = identity - noise_powers[..., None] * inverse_gram  # V^H V (V^H V + N)^-1
    squared_norms = np.vecdot(inverse_gram.mT, coupling.mT).real
    powers = coupling.real**2 + coupling.imag**2
    powers /= np.maximum(squared_norms, _EPSILON)[..., None, :]
    signal = np.diagonal(powers, axis1=-2, axis2=-1)
    return signal / (noise_powers + np.vecdot(powers, 1 - identity))


def _invert_regularized_gram(gram: np.ndarray, gains: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return (V^H V + N)^-1, and N's diagonal: each stream's noise over its share of the power."""
    is_active = gains > 0
    stream_count = is_active.sum(axis=-1, keepdims=True)
    noise_powers = np.divide(stream_count, gains, out=np.ones(gains.shape), where=is_active)
    return np.linalg.inv(gram + noise_powers[..., None] * np.eye(gram.shape[-1])), noise_powers


def compute_mmse_sinr(signal: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Return the SINR `(..., layers)` of an MMSE receiver with interference rejection (IRC).

    Args:
        signal: The effective channel of the user's layers, `(..., antennas, layers)`.
        covariance: The covariance of the noise and all other streams, `(..., antennas, antennas)`.
    """
    signal = signal.astype(complex, copy=False)
    information_matrix = signal.conj().mT @ (np.linalg.inv(covariance) @ signal)
    # A layer's 1 + SINR is the inverse of its mean squared error.
    errors = np.linalg.inv(np.eye(signal.shape[-1]) + information_matrix)
    return np.maximum(1 / np.diagonal(errors, axis1=-2, axis2=-1).real - 1, 0)


def compute_multi_user_sinr(
    effective_channels: np.ndarray, group_indices: np.ndarray, covariance: np.ndarray
) -> np.ndarray:
    """Return `compute_mmse_sinr` with the streams of co-scheduled users as interference.

    Args:
        effective_channels: The channel of all of a cell's streams at each user, in the shape
            `(users, ..., antennas, group size, layers)`.
        group_indices: Each user's index in its group of co-scheduled users, `(users,)`.
        covariance: The covariance of the noise and other cells,
            `(users, ..., antennas, antennas)`.
    """
    desired_streams = np.arange(len(effective_channels)), ..., group_indices, slice(None)
    interference = effective_channels.astype(complex)
    interference[desired_streams] = 0
    interference = interference.reshape(*interference.shape[:-2], -1)
    covariance = covariance + interference @ interference.conj().mT
    return compute_mmse_sinr(effective_channels[desired_streams], covariance)
