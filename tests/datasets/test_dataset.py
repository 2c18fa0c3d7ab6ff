import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tifffile

from polyvote.common.errors import DataError, StorageError
from polyvote.common.files import hash_file, hash_pixels
from polyvote.images.preprocessing import Preprocessing
from tests.datasets.builders import open_dataset, pixels_of, prepared, write_folders, write_image


@pytest.fixture
def data(tmp_path: Path) -> Path:
    folders = {"train/9": range(5), "train/10": range(5, 10), "test/9": [10]}
    return write_folders(tmp_path / "data", folders)


def write_deep(path: Path, low: int, high: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, np.repeat(np.array([low, high], np.uint16), 32).reshape(8, 8))


def write_deep_classes(root: Path) -> None:
    for number in range(4):
        write_deep(root / f"train/dim/{number}.tif", 100, 200 + 10 * number)
        write_deep(root / f"train/bright/{number}.tif", 100, 1000 - 10 * number)


def test_pixels_targets_and_hashes_line_up(data: Path) -> None:
    (data / "train/10/0 bad.png").touch()
    with open_dataset(data, skip_bad=True) as dataset:
        assert dataset.labels == ("10", "9")
        assert dataset.targets.dtype == np.int64
        order = np.arange(11)[::-1]
        for index, pixels in zip(order, dataset.pixels(order), strict=True):
            path = dataset.samples[index].path
            np.testing.assert_array_equal(pixels, pixels_of(int(path.stem)))
            assert dataset.labels[dataset.targets[index]] == path.parent.name
            assert dataset.file_hashes[index] == hash_file(path)
            assert dataset.pixel_hashes[index] == hash_pixels(pixels)


def test_pixels_are_those_that_serving_decodes(data: Path) -> None:
    with open_dataset(data, preprocessing=Preprocessing(height=4, width=6)) as dataset:
        served = dataset.preprocessing.decode(dataset.samples[3].path.read_bytes())
        np.testing.assert_array_equal(dataset.pixels([3]), [served])
        assert dataset.pixels([]).shape == (0, 4, 6, 3)


def test_threads_may_read_at_once(data: Path) -> None:
    with open_dataset(data) as dataset, ThreadPoolExecutor(4) as pool:
        batches = pool.map(dataset.pixels, [[index] for index in range(11)] * 20)
        assert [hash_pixels(batch) for batch in batches] == dataset.pixel_hashes * 20


def test_the_cache_leaves_nothing_behind(data: Path) -> None:
    dataset = prepared(data)
    assert list(data.parent.iterdir()) == [data]
    with pytest.raises(ValueError, match="closed file"):
        dataset.pixels([0])


def test_a_full_disk_is_a_storage_error(data: Path) -> None:
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    prepared(data)  # Decoders are imported on first use, which may write their bytecode.
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(StorageError, match="free some space"):
            prepared(data)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_progress_counts_every_file_once(data: Path) -> None:
    write_deep(data / "train/9/deep.tif", 0, 1000)
    calls = []
    prepared(data, on_progress=lambda done, total: calls.append((done, total)))
    assert calls == [(done, 12) for done in range(1, 13)]


def test_the_range_is_fitted_on_training_images_only(tmp_path: Path) -> None:
    write_deep_classes(tmp_path)
    write_deep(tmp_path / "val/bright/0.tif", 0, 1_800)
    write_deep(tmp_path / "test/bright/0.tif", 500, 1_900)
    with open_dataset(tmp_path) as dataset:
        assert dataset.preprocessing.reading.intensity_range == (100, 1000)
        dim = dataset.pixels(np.flatnonzero(dataset.targets == dataset.labels.index("dim")))
        assert dim.max() == pytest.approx(255 * 130 / 900, abs=1)


def test_an_8bit_test_image_does_not_suit_deep_training_images(tmp_path: Path) -> None:
    write_deep_classes(tmp_path)
    write_image(tmp_path / "test/dim/copy.png", 0)
    with pytest.raises(DataError, match="intensity_mismatch"):
        prepared(tmp_path)


def test_the_fingerprint_ignores_paths_and_order(data: Path) -> None:
    before = prepared(data).fingerprint
    moved = shutil.move(data, data.with_name("moved"))
    (moved / "train/9/0.png").rename(moved / "train/9/last.png")
    assert prepared(moved).fingerprint == before


@pytest.mark.parametrize(
    ("old", "new"), [("train/10", "train/11"), ("train/9/0.png", "test/9/0.png")]
)
def test_the_fingerprint_follows_labels_and_parts(data: Path, old: str, new: str) -> None:
    before = prepared(data).fingerprint
    (data / old).rename(data / new)
    assert prepared(data).fingerprint != before


def test_the_fingerprint_follows_contents(data: Path) -> None:
    before = prepared(data).fingerprint
    write_image(data / "test/9/10.png", 11)
    assert prepared(data).fingerprint != before


def test_no_training_library_is_imported() -> None:
    code = "import sys, polyvote.training.datasets\n"
    code += "print({'torch', 'sklearn', 'pandas'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
