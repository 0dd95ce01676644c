"""The values that `load` computes and validates, and the validation of its arguments."""

import keras
import numpy as np
import pytest

from csi_zoo import Geometry, load

GEOMETRY = Geometry(4, 4, 12)


def test_load_accepts_tensors_integers_and_offsets(noise, sgcs):
    w = noise(5, 12, 32)
    pairs = np.stack([w.real, w.imag], axis=-1)
    sources = [keras.ops.convert_to_tensor(x) for x in (w, pairs)]
    sources += [keras.ops.cast(pairs, "bfloat16"), pairs.astype("f2"), np.int16(pairs * 3e4)]
    for source in sources:
        assert sgcs(load(source, GEOMETRY).eigenvectors, w).min() > 0.9999
    with pytest.raises(ValueError, match=r"pass offset=0\.5"):
        load(pairs / 2 + 0.5, GEOMETRY)
    with pytest.raises(ValueError, match=r"pass offset=0\.5"):
        load(np.concatenate([np.zeros((9, 12, 32, 2)), 2 * pairs + 0.5]), GEOMETRY)
    assert sgcs(load(pairs / 2 + 0.5, GEOMETRY, offset=0.5).eigenvectors, w).min() > 0.9999


@pytest.mark.parametrize(
    "transpose_channels",
    [
        lambda h: h.transpose(0, 2, 3, 1)[:, None, :, None, :, None],
        lambda h: 1e-30 * h.transpose(0, 2, 3, 1),
        lambda h: np.stack([h] * 14).transpose(2, 0, 3, 4, 1),
    ],
    ids=["Sionna", "DeepMIMO", "MATLAB"],
)
def test_load_computes_subband_eigenvectors(transpose_channels, cdlc, sgcs):
    h = cdlc.channels[:17]
    subband_rows = h.reshape(17, 12, -1, 32).astype(complex)
    expected = np.linalg.eigh(subband_rows.conj().mT @ subband_rows)[1][..., :-3:-1].transpose(
        0, 3, 1, 2
    )
    source = transpose_channels(h.reshape(17, 48, 4, 32))
    data = load(source, GEOMETRY, kind="channels", layers=2, keep_channels=True)
    assert sgcs(data.eigenvectors, expected).min() > 0.999
    assert sgcs(data.channels, h).min() > 0.9999


def test_load_inverts_angle_delay_transform(cdlc, sgcs):
    h, geometry = cdlc.channels[:3, :, :, 0].reshape(3, 48, 32), Geometry(32, 1, 12, 1)
    taps = np.fft.fft(np.fft.ifft(h[:, ::4], axis=1), axis=2)
    flat_rows = np.stack([taps.real, taps.imag], axis=1).swapaxes(2, 3).reshape(3, -1) + 0.5
    options = {"kind": "channels", "offset": 0.5, "keep_channels": True}
    data = load(flat_rows, geometry, axes="samples,reim*angles*delays", **options)
    assert sgcs(data.channels[:, :, 0, 0], h[:, ::4]).min() > 0.9999


def test_load_drops_zero_samples_and_rejects_invalid_values(noise, tmp_path):
    w = noise(6, 12, 32)
    w[[0, 4]] = 0
    with pytest.warns(UserWarning, match="Dropped 2 all-zero samples of 6"):
        data = load(w, GEOMETRY)
    for name in ("a.h5", "a.mat"):
        data[1:].save(tmp_path / name)
        loaded_data = load(tmp_path / name)
        assert (loaded_data.kept.tolist(), loaded_data.dropped) == ([2, 3, 5], 2)
        np.testing.assert_array_equal(loaded_data.eigenvectors, w[loaded_data.kept])
    w[5, 7] = 0
    with pytest.raises(ValueError, match="sample 5 has an all-zero vector on subband 7"):
        load(w, GEOMETRY)
    w[3, 2, 9] = np.inf
    with pytest.raises(ValueError, match=r"sample 3, at index \(9, 2, 3\)"):
        load(w.T, GEOMETRY)
    with pytest.raises(ValueError, match="only all-zero"):
        load(np.zeros_like(w), GEOMETRY)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"geometry": None}, "Pass a `geometry`"),
        ({"geometry": Geometry(4, 4, 13)}, r"no eigenvectors .* complex64 \(5, 12, 32\)"),
        ({"kind": "channel"}, "Did you mean 'channels'"),
        ({"variable": "W"}, "Unknown variable"),
        (
            {"axes": "samples,ports,subbands"},
            "ports in `axes` requires 32 values, and its axis has 12",
        ),
        ({"axes": "sample,subbands,ports"}, "Did you mean 'samples'"),
        ({"axes": "samples,subbands"}, "`axes` names 2 axes, expected 3"),
        ({"port_order": "rows"}, "`port_order`"),
        ({"geometry": (4, 4, 12)}, "`geometry` must be a Geometry"),
        ({"offset": "0.5"}, "`offset`.*'0.5'"),
        ({"offset": np.nan}, "`offset`.*nan"),
        ({"guard_tones": (1,)}, "`guard_tones` has too few"),
        ({"guard_tones": (1, -1)}, "`guard_tones` must be"),
        ({"guard_tones": np.array([1, 1]), "offset": np.float32(0)}, "`guard_tones` requires kind"),
        ({"subband_size": "odd"}, "^`subband_size` must be"),
        ({"subband_size": "even", "first_resource_block": 1}, "does not apply"),
        ({"variable": 3}, "`variable"),
    ],
)
def test_load_names_invalid_argument(options, message, noise):
    with pytest.raises(ValueError, match=message):
        load(noise(5, 12, 32), **{"geometry": GEOMETRY} | options)
