import h5py
import numpy as np
import pytest

import csi_zoo
from csi_zoo.channels import simulator, sionna_runtime


def test_save_and_load_preserve_arrays_and_origin(cdlc, tmp_path):
    cdlc.save(tmp_path / "a.h5")
    loaded_data = csi_zoo.load(tmp_path / "a.h5")
    np.testing.assert_array_equal(loaded_data.eigenvectors, cdlc.eigenvectors)
    np.testing.assert_array_equal(loaded_data.channels, cdlc.channels)
    assert (loaded_data.scenario, loaded_data.seed) == (csi_zoo.Scenario.named("cdlc"), 5)
    assert loaded_data.sionna_version == sionna_runtime.get_sionna_version()


def test_generate_file_matches_generate(tmp_path):
    scenario = csi_zoo.Mixture(["cdlc", "cdld"]).replace(estimation_snr_db=5)
    csi_zoo.generate_file(scenario, 150, tmp_path / "a.h5", seed=3, progress=False)
    actual, expected = csi_zoo.load(tmp_path / "a.h5"), csi_zoo.generate(scenario, 150, seed=3)
    np.testing.assert_array_equal(actual.eigenvectors, expected.eigenvectors)
    np.testing.assert_array_equal(actual.targets, expected.targets)
    assert actual.scenario == scenario


def test_file_backed_subset_matches_in_memory_subset(noise, tmp_path):
    geometry = csi_zoo.Geometry(2, 2, 3)
    expected = csi_zoo.Dataset(noise(200, 3, 8), geometry, kept=2 * np.arange(200))
    expected.save(tmp_path / "a.h5")
    indices = [150, 3, 3, 199]
    subset = csi_zoo.load(tmp_path / "a.h5", in_memory=False)[indices]
    assert type(subset) is csi_zoo.Dataset
    assert subset.is_file_backed
    assert subset.channels is None
    np.testing.assert_array_equal(subset.kept, expected.kept[indices])
    np.testing.assert_array_equal(subset.samples, expected.samples[indices])


def test_split_partitions_samples(cdlc):
    parts = cdlc.split(0.8, 0.1, 0.1)
    assert [len(part) for part in parts] == [307, 39, 38]
    np.testing.assert_array_equal(np.concatenate([part.channels for part in parts]), cdlc.channels)
    with pytest.raises(ValueError, match="sum to 1"):
        cdlc.split(0.8, 0.1)
    with pytest.raises(ValueError, match="empty"):
        cdlc[:2].split(0.8, 0.1, 0.1)


@pytest.mark.parametrize(
    "corrupt_content",
    [
        lambda content: content[: len(content) // 2],
        lambda content: content[:-500] + bytes([content[-500] ^ 1]) + content[-499:],
        lambda content: content.replace(b"CDL-C", b"CDL-A"),
        lambda content: b"a text file",
    ],
    ids=["truncated", "flipped bit", "altered header", "text file"],
)
def test_load_rejects_damaged_file(cdlc, tmp_path, corrupt_content):
    path = tmp_path / "a.h5"
    cdlc[:8].save(path)
    path.write_bytes(corrupt_content(path.read_bytes()))
    with pytest.raises(ValueError, match="damaged"):
        csi_zoo.load(path)


def test_load_rejects_newer_version_and_external_link(cdlc, tmp_path):
    for name in ("newer", "link", "link_target"):
        cdlc[:4].save(tmp_path / name)
    with h5py.File(tmp_path / "newer", "a") as file:
        file.attrs["format_version"] = "99"
    with h5py.File(tmp_path / "link", "a") as file:
        del file["eigenvectors"]
        file["eigenvectors"] = h5py.ExternalLink(tmp_path / "link_target", "eigenvectors")
    with pytest.raises(ValueError, match="format version 99"):
        csi_zoo.load(tmp_path / "newer")
    with pytest.raises(ValueError, match="link to another file"):
        csi_zoo.load(tmp_path / "link")


def test_interrupted_generate_file_preserves_existing_file(cdlc, tmp_path, monkeypatch):
    cdlc[:4].save(tmp_path / "a.h5")
    draw_paths = simulator.draw_paths

    def draw_and_interrupt(*arguments):
        yield next(draw_paths(*arguments))
        raise KeyboardInterrupt

    monkeypatch.setattr(simulator, "draw_paths", draw_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        csi_zoo.generate_file("cdlc", 500, tmp_path / "a.h5", overwrite=True, progress=False)
    assert len(csi_zoo.load(tmp_path / "a.h5")) == 4
    assert [path.name for path in tmp_path.iterdir()] == ["a.h5"]
