import numpy as np

from csi_zoo.link.precoding import (
    compute_mmse_sinr,
    compute_multi_user_sinr,
    compute_zero_forcing_precoders,
    compute_zero_forcing_sinr,
)


def test_zero_forcing_sinr_matches_precoders(noise):
    gains = np.array([30.0, 0, 0.01, 500, 4])
    directions = noise(5, 8).T.astype(complex) * (gains > 0)
    precoders = compute_zero_forcing_precoders(directions, gains)
    active_streams = np.flatnonzero(gains)
    active_precoders = compute_zero_forcing_precoders(
        directions[:, active_streams], gains[active_streams]
    )
    np.testing.assert_allclose(precoders[:, active_streams], active_precoders, atol=1e-12)
    np.testing.assert_allclose(np.linalg.norm(precoders, axis=0), gains > 0)
    powers = gains[:, None] / 4 * np.abs(directions.conj().T @ precoders) ** 2
    expected = powers.diagonal() / (1 + powers.sum(axis=1) - powers.diagonal())
    actual = compute_zero_forcing_sinr(directions.conj().T @ directions, gains)
    np.testing.assert_allclose(actual, expected, rtol=1e-8)


def test_mmse_receiver_rejects_interferer():
    signal, interferer = np.array([[3.0], [4.0]]), np.array([[1e4], [0.0]])
    np.testing.assert_allclose(compute_mmse_sinr(signal, np.eye(2)), 25)
    np.testing.assert_allclose(
        compute_mmse_sinr(signal, np.eye(2) + interferer @ interferer.T), 16, 1e-6
    )


def test_multi_user_sinr_matches_explicit_receivers(noise):
    effective_channels, interferers = 3 * noise(3, 4, 3, 2), noise(3, 4, 5, seed=1)
    covariance, group_indices = np.eye(4) + interferers @ interferers.conj().mT, np.array([2, 0, 2])
    actual = compute_multi_user_sinr(effective_channels, group_indices, covariance)
    for user, layer in np.ndindex(3, 2):
        streams, stream_index = (
            effective_channels[user].reshape(4, 6),
            2 * group_indices[user] + layer,
        )
        other_streams = np.delete(streams, stream_index, axis=1)
        weights = np.linalg.solve(
            covariance[user] + other_streams @ other_streams.conj().T, streams[:, stream_index]
        )
        np.testing.assert_allclose(
            actual[user, layer], np.vdot(streams[:, stream_index], weights).real, 1e-4
        )
