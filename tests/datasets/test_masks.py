"""Masks and excluded files are left out and counted, and nothing else is."""

import numpy as np
import pytest
from PIL import Image

from polyvote.common.errors import DataError
from polyvote.training.datasets import ListOptions, list_samples
from tests.datasets.builders import write_folders, write_image

CLASSES, EACH = ("benign", "malignant"), 4


def disc(number, side=96):
    y, x = np.ogrid[:side, :side]
    return (y - 40 - number) ** 2 + (x - 50) ** 2 < 25**2


KINDS = {
    "black and white.png": lambda n: np.uint8(disc(n)) * 255,
    "zeros and ones.png": lambda n: np.uint8(disc(n)),
    "empty.png": lambda n: np.zeros((96, 96), np.uint8),
    "coloured.png": lambda n: np.uint8(disc(n)[..., None] * (200, 0, 40)),
    "compressed.jpg": lambda n: np.uint8(disc(n)) * 255,
    "objects.tif": lambda n: np.uint16(
        np.kron(np.arange(144).reshape(12, 12), np.ones((16, 16)))
        * disc(n, 96).repeat(2, 0).repeat(2, 1)
    ),
}


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def write_pairs(root, image, mask, draw=KINDS["black and white.png"]):
    """Returns each image's path and label."""
    written = {}
    for label in CLASSES:
        for n in range(EACH):
            written[write_image(root / image.format(label, n), n)] = label
            save(root / mask.format(label, n), draw(n))
    return written


def labels_by_path(listing):
    return {sample.path: sample.label for sample in listing.samples}


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{0}/{0} ({1}).png", "{0}/{0} ({1})_mask.png"),
        ("{}/{}.png", "{}/{}_Segmentation.png"),
        ("{}/{}.png", "{}/{}-lesion.png"),
        ("{}/{}.png", "{}/gt_{}.png"),
        ("{}/images/{}.png", "{}/masks/{}.png"),
        ("{}/{}.png", "Masks/{}{}.png"),
        ("images/{}/{}.png", "masks/{}/{}.png"),
        ("train/img/{}/{}.png", "train/Ground Truth/{}/{}.png"),
        ("images/train/{}/{}.png", "labels/train/{}/{}.png"),
    ],
)
def test_masks_are_left_out_wherever_they_lie(tmp_path, image, mask):
    wanted = write_pairs(tmp_path, image, mask)
    listing = list_samples(tmp_path)
    assert labels_by_path(listing) == wanted
    assert not listing.empty_classes
    assert not any(sample.group for sample in listing.samples)
    assert listing.notes[0].startswith("Left out 8 segmentation masks")


@pytest.mark.parametrize("kind", KINDS)
def test_masks_are_found_however_they_were_saved(tmp_path, kind):
    wanted = write_pairs(tmp_path, "{}/{}.png", "{}/{}_mask" + kind[-4:], KINDS[kind])
    assert labels_by_path(list_samples(tmp_path)) == wanted
    rows = [f"{path},{path.parent.name}" for path in tmp_path.glob("*/*")]
    (table := tmp_path / "all.csv").write_text("\n".join(["path,label", *rows]))
    assert labels_by_path(list_samples(table)) == wanted


def sparse_cells(number):
    """Fluorescence: nearly all black, and dim."""
    glow = np.random.default_rng(number).integers(200, 900, (96, 96)) * disc(number)
    return np.uint16(glow * (np.arange(96) < 34))


@pytest.mark.parametrize(
    ("second", "draw"),
    [
        ("{}/{}_mask.png", lambda n: np.random.default_rng(n).integers(0, 256, (9, 9), np.uint8)),
        ("{}/{}_dapi.tif", sparse_cells),
        ("{}/drawing{}.png", KINDS["black and white.png"]),
    ],
)
def test_a_name_or_a_look_alone_makes_no_mask(tmp_path, second, draw):
    write_pairs(tmp_path, "{}/{}.png", second, draw)
    assert len(list_samples(tmp_path).samples) == 16


@pytest.mark.parametrize("names", [("a/{}_mask", "b/{}_mask"), ("mask/{}", "moon/{}")])
def test_a_data_set_of_shapes_keeps_them_all(tmp_path, names):
    for name in names:
        for n in range(EACH):
            save(tmp_path / f"{name.format(n)}.png", np.uint8(disc(n)) * 255)
    listing = list_samples(tmp_path)
    assert (len(listing.samples), listing.notes) == (8, [])


@pytest.mark.parametrize(
    ("patterns", "kept"),
    [
        (["1.png"], [11, 2, 3, 4]),
        (["*1.PNG"], [2, 3, 4]),
        (["old"], [1, 11, 2, 4]),
        (["b\\old\\", "**/2.*"], [1, 11, 4]),
        (["./unsure"], [1, 11, 2, 3]),
        (["a*.png"], [1, 11, 2, 3, 4]),
        (["", "b/*.png"], [1, 11, 3, 4]),
        (["nothing*"], [1, 11, 2, 3, 4]),
    ],
)
def test_excluded_files_and_folders_count_as_absent(tmp_path, patterns, kept):
    write_folders(tmp_path, {"a": [1, 11], "b": [2], "b/old": [3], "unsure": [4]})
    listing = list_samples(tmp_path, ListOptions(patterns))
    assert [int(sample.path.stem) for sample in listing.samples] == kept
    assert not listing.empty_classes
    counted = [int(note.split()[2]) for note in listing.notes if note.startswith("Left out")]
    assert (len(counted), sum(counted)) == (len(patterns), 5 - len(kept))


def test_excluding_everything_is_refused(tmp_path):
    with pytest.raises(DataError, match="leaves no image"):
        list_samples(write_folders(tmp_path, {"a": [1]}), ListOptions(["*.png"]))


def test_a_few_noisy_shapes_do_not_turn_the_others_into_masks(tmp_path):
    for n in range(8):
        save(tmp_path / "ab"[n % 2] / f"roi_{n}.png", np.uint8(disc(n)) * 255)
    write_image(tmp_path / "a" / "roi_9.png", 9)
    assert len(list_samples(tmp_path).samples) == 9


def test_excluding_a_class_leaves_the_other_a_class(tmp_path):
    write_folders(tmp_path, {"tumour/p1": [1], "normal/p1": [2]})
    assert [sample.label for sample in list_samples(tmp_path, ListOptions(["normal"])).samples] == [
        "tumour"
    ]
