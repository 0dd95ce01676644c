"""Tests of the exported stateful graphs before any report has arrived."""

import keras
import numpy as np
import pytest

import csi_zoo
from csi_zoo.core.arrays import from_real_pairs, to_real_pairs
from csi_zoo.exporting import FORMATS
from csi_zoo.exporting.stateful import build_stateful_graphs


@pytest.mark.slow
def test_onnx_no_report_gives_fixed_beam_for_empty_state(tmp_path, noise):
    write_graph, modules = FORMATS["onnx"].writers[keras.backend.backend()]
    for module in modules:
        pytest.importorskip(module)
    geometry, path = csi_zoo.Geometry(2, 1, 4), tmp_path / "no_report.onnx"
    model = csi_zoo.from_preset("beamnet_temporal", geometry=geometry, feedback_bits=13)
    w = noise(2, 2, *geometry.shape)
    graphs = build_stateful_graphs(model._build_state_graphs(2), to_real_pairs(w), model.encode(w))
    write_graph(graphs["no_report"], model.variables, path)
    precoders, state = FORMATS["onnx"].load(path, 1)(graphs["no_report"].examples["state"])
    assert np.isfinite(state).all()
    np.testing.assert_allclose(
        from_real_pairs(precoders), np.full((1, 2, 4, 4), (1 + 1j) / 8**0.5), 1e-5
    )
