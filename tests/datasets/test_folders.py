import os
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pydicom
import pytest

from polyvote.common.errors import DataError, NotFoundError
from polyvote.training.datasets import find_images, list_samples
from tests.datasets.builders import prepared, write_folders, write_image


def listed(root: Path) -> list[tuple[str, str, str | None]]:
    samples = list_samples(root).samples
    return [(s.path.relative_to(root).as_posix(), s.label, s.split) for s in samples]


def write_dicom(path: Path) -> None:
    dicom = pydicom.Dataset()
    dicom.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dicom.set_pixel_data(np.arange(64, dtype=np.uint16).reshape(8, 8), "MONOCHROME2", 12)
    dicom.save_as(path, enforce_file_format=True)


def test_class_folders_are_listed_in_order_with_their_nested_folders(tmp_path: Path) -> None:
    write_folders(tmp_path, {"2": [2, 1], "010/day 1/am": [3], "empty": []})
    assert listed(tmp_path) == [
        ("010/day 1/am/3.png", "010", None),
        ("2/1.png", "2", None),
        ("2/2.png", "2", None),
    ]
    assert list_samples(tmp_path).empty_classes == ("empty",)


@pytest.mark.parametrize("val", ["val", "Valid", "VALIDATION"])
def test_split_folders_are_recognised(tmp_path: Path, val: str) -> None:
    write_folders(tmp_path, {"Train/a": [1], f"{val}/a": [2], "test/a": [3], "test/b": []})
    splits = {sample.path.name: sample.split for sample in list_samples(tmp_path).samples}
    assert splits == {"1.png": "train", "2.png": "val", "3.png": "test"}


def test_one_split_is_enough(tmp_path: Path) -> None:
    write_folders(tmp_path, {"test/a": [1], "docs": []})
    assert listed(tmp_path) == [("test/a/1.png", "a", "test")]


def test_a_class_may_be_named_like_a_split(tmp_path: Path) -> None:
    write_folders(tmp_path, {"invalid": [1], "valid": [2]})
    assert listed(tmp_path) == [("invalid/1.png", "invalid", None), ("valid/2.png", "valid", None)]


def test_a_split_beside_a_class_is_not_guessed_at(tmp_path: Path) -> None:
    write_folders(tmp_path, {"train/steam": [1], "car": [2]})
    with pytest.raises(DataError, match="looks like a split"):
        list_samples(tmp_path)


@pytest.mark.parametrize("folders", [{}, {".": [1]}, {"train": [1], "test": [2]}])
def test_a_folder_without_classes_is_refused(tmp_path: Path, folders: dict[str, list[int]]) -> None:
    with pytest.raises(DataError, match="no images in class folders"):
        list_samples(write_folders(tmp_path, folders))


def test_images_outside_the_classes_are_counted(tmp_path: Path) -> None:
    write_folders(tmp_path, {"train/a": [1], "val/a": [2], "test": [3, 4], "unsorted": [5]})
    listing = list_samples(tmp_path)
    assert len(listing.samples) == 2
    assert listing.notes[0].startswith("Ignored 3 images outside the class folders")


def test_hidden_and_system_files_are_neither_images_nor_classes(tmp_path: Path) -> None:
    junk = ["__MACOSX/a", ".git", "$RECYCLE.BIN", "a/@eaDir", "a/.ipynb_checkpoints"]
    write_folders(tmp_path, {"a": [1]} | {folder: [2] for folder in junk})
    for name in ("._1.png", ".DS_Store", "Thumbs.db", "desktop.ini", "DICOMDIR"):
        write_image(tmp_path / "a" / name, 3)
    assert listed(tmp_path) == [("a/1.png", "a", None)]
    assert list_samples(tmp_path).empty_classes == ()
    assert list_samples(tmp_path).notes == []


def test_content_decides_what_an_image_is(tmp_path: Path) -> None:
    write_image(tmp_path / "a/photo.dat", 1, "JPEG")
    write_dicom(tmp_path / "a/IM0001")
    (tmp_path / "a/broken.PNG").write_text("must be reported, not passed over")
    (tmp_path / "a/notes.txt").write_text("BMI of each patient")
    (tmp_path / "a/boxes.xml").touch()
    listing = list_samples(tmp_path)
    assert [sample.path.name for sample in listing.samples] == ["IM0001", "broken.PNG", "photo.dat"]
    assert [path.name for path in listing.ignored] == ["boxes.xml", "notes.txt"]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_not_waited_for(tmp_path: Path) -> None:
    write_folders(tmp_path, {"a": [1]})
    os.mkfifo(tmp_path / "a/pipe")
    assert list_samples(tmp_path).ignored == (tmp_path / "a/pipe",)


def test_links_are_followed_but_loops_are_not(tmp_path: Path) -> None:
    write_folders(tmp_path, {"data/a": [1], "elsewhere": [2]})
    root = tmp_path / "data"
    (root / "b").symlink_to(tmp_path / "elsewhere")
    (root / "a/3.png").symlink_to(write_image(tmp_path / "3.png", 3))
    for link, target in [("a/up", root), ("all", root), ("b/back", root), ("a/self", "self")]:
        (root / link).symlink_to(target)
    assert listed(root) == [("a/1.png", "a", None), ("a/3.png", "a", None), ("b/2.png", "b", None)]


def test_labels_are_normalised_and_trimmed(tmp_path: Path) -> None:
    on_a_mac = unicodedata.normalize("NFD", "sévère")
    write_folders(tmp_path, {f"train/{on_a_mac}": [1], "test/ sévère": [2]})
    assert {sample.label for sample in list_samples(tmp_path).samples} == {"sévère"}


def test_labels_that_differ_only_in_case_are_refused(tmp_path: Path) -> None:
    write_folders(tmp_path, {"train/cat": [1], "test/Cat": [2]})
    with pytest.raises(DataError, match=r"'Cat' .* and 'cat'"):
        list_samples(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow no such name")
def test_a_class_name_that_is_not_text_is_refused(tmp_path: Path) -> None:
    write_folders(tmp_path, {os.fsdecode("sévère".encode("cp1252")): [1]})
    with pytest.raises(DataError, match="not UTF-8"):
        list_samples(tmp_path)


def test_missing_data_is_not_found(tmp_path: Path) -> None:
    with pytest.raises(NotFoundError, match="nowhere"):
        list_samples(tmp_path / "nowhere")


def test_find_images_takes_named_files_as_they_are_and_walks_folders(tmp_path: Path) -> None:
    write_folders(tmp_path, {"b": [2, 1], "a": [3], ".hidden": [4]})
    notes = tmp_path / "notes.txt"
    notes.write_text("no image")
    found = [path.relative_to(tmp_path).as_posix() for path in find_images([notes, tmp_path])]
    assert found == ["notes.txt", "a/3.png", "b/1.png", "b/2.png"]


def test_find_images_walks_lazily(tmp_path: Path) -> None:
    found = find_images([write_folders(tmp_path, {"a": [1], "b": []})])
    next(found)
    late = write_image(tmp_path / "b/2.png", 2)
    assert list(found) == [late]


def test_find_images_refuses_a_missing_path_up_front(tmp_path: Path) -> None:
    with pytest.raises(NotFoundError, match="nowhere"):
        find_images([tmp_path, tmp_path / "nowhere"])


def patients(folders, each=4):
    return {folder: range(n * each, (n + 1) * each) for n, folder in enumerate(folders)}


def test_a_patients_folders_stay_in_one_split_and_one_fold(tmp_path: Path) -> None:
    folders = [f"{label}/P{n}" for label in "ab" for n in range(8)] + ["a/p0/second visit"]
    dataset = prepared(write_folders(tmp_path / "data", patients(folders)))
    placed = zip(dataset.samples, dataset.parts, dataset.folds, strict=True)
    found = {(s.path.relative_to(tmp_path).parts[2].lower(), *rest) for s, *rest in placed}
    assert len(found) == 8
    assert {"train", "tuning", "check"} == set(dataset.parts)
    assert "Each name is taken as a group" in dataset.notes[0]


@pytest.mark.parametrize(
    ("folders", "cause"),
    [
        (patients(["colon/tumour", "colon/normal", "lung/tumour"]), "'colon' has fewer than 5"),
        (patients(f"a/{n}" for n in range(5)) | {"a/big": range(50, 80)}, "holds most of 'a'"),
        (patients([*(f"train/a/{n}" for n in range(6)), "test/a/5"]), "more than one split"),
    ],
)
def test_folders_that_leave_no_usable_split_are_pooled_with_a_note(tmp_path, folders, cause):
    listing = list_samples(write_folders(tmp_path, folders), labels=["a"])
    assert not any(sample.group for sample in listing.samples)
    [note] = listing.notes
    assert cause in note
