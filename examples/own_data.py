"""From a MATLAB file of 1,000 samples to a fine-tuned preset, and the results back to MATLAB."""

import tempfile
from pathlib import Path

import numpy as np
from scipy.io import savemat

import csi_zoo
from csi_zoo.baselines import WidebandEigenvector
from csi_zoo.training import Schedule, train

with tempfile.TemporaryDirectory() as directory:
    # Example input: CDL-A, which the preset never saw, as a real 64 x 12 x N array.
    w = csi_zoo.generate("cdla", 1000, seed=0).eigenvectors
    savemat(Path(directory, "mine.mat"), {"W": np.concatenate([w.real, w.imag], axis=-1).T})

    # Without `axes`, `load` raises, because the parts could be stacked or interleaved.
    geometry = csi_zoo.Geometry(columns=4, rows=4, subbands=12)
    data = csi_zoo.load(Path(directory, "mine.mat"), geometry, axes="reim*ports,subbands,samples")
    training, validation, test = data.split(0.8, 0.1, 0.1)

    model = csi_zoo.from_preset("evcsinet_cdlc_60", quantization_bits=2)
    print("Before fine-tuning:", csi_zoo.evaluate(model, test))
    schedule = Schedule(epochs=15, batch_size=64, learning_rate=2e-3)
    train(model, training, validation, schedule, augment=True, progress=False)
    print("After fine-tuning:", csi_zoo.evaluate(model, test))
    print("Baseline:", csi_zoo.evaluate(WidebandEigenvector(geometry), test))

    bits = model.encode(test)
    csi_zoo.save_mat(Path(directory, "results.mat"), bits=bits, reconstruction=model.decode(bits))
