"""`VariableSampler` reuses the samples of unchanged buffers, and must still detect each change."""

import keras
import numpy as np
import pytest

from csi_zoo.core.weight_snapshot import VariableSampler

pytestmark = [pytest.mark.jax, pytest.mark.torch]


@pytest.mark.parametrize("method", ["assign", "assign_add"])
def test_sampler_detects_each_update_before_and_after_tracing(method):
    variables = [keras.Variable(np.zeros(shape, "float32")) for shape in ((), (3,), (200, 100))]
    sampler = VariableSampler(variables)
    for step in range(1, 13):
        previous_sample = sampler.sample_values()
        assert sampler.sample_values() == previous_sample
        variable = variables[step % 3]
        getattr(variable, method)(np.full(variable.shape, step, "float32"))
        assert sampler.sample_values() != previous_sample


def test_sampler_accepts_decoder_without_weights():
    sampler = VariableSampler([])
    assert {sampler.sample_values() for _ in range(20)} == {b""}
