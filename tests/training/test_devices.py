import keras
import pytest


@pytest.mark.jax
@pytest.mark.slow
@pytest.mark.skipif(keras.backend.backend() != "jax", reason="keras.distribution is for JAX.")
def test_data_parallel_training_matches_single_device_and_pads_last_batch(cdlc, tmp_path, python):
    cdlc[:64].save(tmp_path / "data.h5")
    python(
        f"""
import csi_zoo, keras, numpy as np
from csi_zoo.training import Schedule, train
data = csi_zoo.load({str(tmp_path / "data.h5")!r})

def fit_model():
    keras.utils.set_random_seed(0)
    model = csi_zoo.models.evcsinet(data.geometry, 8, 2, 1, 8, quantization_bits=None)
    return model, model.fit(data, epochs=2, batch_size=32, verbose=0).history["loss"]

_, expected_loss = fit_model()
keras.distribution.set_distribution(keras.distribution.DataParallel())
model, actual_loss = fit_model()
assert len(model.weights[0].value.devices()) == 2
np.testing.assert_allclose(actual_loss, expected_loss, atol=1e-3)
model = model.with_quantization(4)
initial_score = csi_zoo.evaluate(model, data[:1]).sgcs
train(model, data[:45], data[45:], Schedule(epochs=3, batch_size=32))
assert csi_zoo.evaluate(model, data[:1]).sgcs > initial_score
assert len(csi_zoo.Stream("cdlc", 3, pool_size=4)[0][0]) == 4
""",
        XLA_FLAGS="--xla_force_host_platform_device_count=2",
        JAX_PLATFORMS="cpu",
    )
