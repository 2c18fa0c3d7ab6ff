"""Data sets as they are distributed. In each, image 1 is a cat and image 2 is a dog."""

import json
import shutil
import zipfile

import openpyxl
import pytest

from polyvote.common.errors import DataError
from polyvote.training.datasets import ListOptions, list_samples
from tests.datasets.builders import write_folders


def task(name, *choices):
    result = [{"value": {"choices": list(choices)}}]
    return {
        "id": 7,
        "data": {"image": f"/data/upload/3/{name}"},
        "annotations": [{"result": result}],
    }


def write(root, folders, tables):
    write_folders(root, folders)
    for name, text in tables.items():
        (root / name).write_text(text)
    return root


def listed(data, *arguments):
    samples = list_samples(data, *arguments).samples
    return [(f"{s.path.parent.name}/{s.path.name}", s.label, s.split) for s in samples]


IDS, BOTH = "id,label\n1,cat\n2,dog\n", {"img": [1, 2]}
TABLES = {
    "ids with no suffix": ("labels.csv", IDS),
    "usual names": ("labels.csv", "ID;File Name;Diagnosis\n9;1.png;cat\n8;2.png;dog\n"),
    "one-hot": ("labels.csv", "image,age,cat,dog\n1.png,3,1.0,0.0\n2.png,1,0.0,1.0\n"),
    "a drive's path": (
        "labels.csv",
        "path,label\nC:\\set\\img\\1.png,cat\nC:\\set\\img\\2.png,dog",
    ),
    "Label Studio's CSV": (
        "export.csv",
        "annotator,choice,id,image\n1,cat,2,/data/upload/3/0a1b2c3d-1.png\n1,dog,1,/data/upload/3/2.png",
    ),
    "Label Studio's JSON": (
        "export.json",
        json.dumps([task("1.png", "cat"), task("2.png", "dog")]),
    ),
    "JSON Lines": (
        "metadata.jsonl",
        '{"file_name": "img/1.png", "label": "cat"}\n{"file_name": "img/2.png", "label": "dog"}\n',
    ),
}


@pytest.mark.parametrize("form", TABLES)
def test_a_table_its_folder_and_a_zip_of_that_all_read_the_same(tmp_path, form):
    name, text = TABLES[form]
    root = write(tmp_path / "outer" / "set", BOTH, {name: text})
    archive = shutil.make_archive(tmp_path / "set", "zip", root.parent)
    for data in (root / name, root, root.parent, tmp_path / archive):
        assert listed(data) == [("img/1.png", "cat", None), ("img/2.png", "dog", None)]


def test_a_workbook_is_read_from_the_sheet_that_has_the_list(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    for row in (["Study 4"], [], ["Image ID", "Class", "Patient"], [1, "cat", 17], [2, 7, None]):
        (book["list"] if "list" in book else book.create_sheet("list")).append(row)
    book.save(write_folders(tmp_path, BOTH) / "labels.xlsx")
    samples = list_samples(tmp_path / "labels.xlsx").samples
    assert [(s.path.name, s.label, s.group) for s in samples] == [
        ("1.png", "cat", "17"),
        ("2.png", "7", None),
    ]


def test_kaggles_ids_mean_the_folder_that_is_named_like_the_table(tmp_path):
    folders = {"train_images": [1], "test_images": [1, 2]}
    write(
        tmp_path, folders, {"train.csv": IDS, "test.csv": "id\n1\n", "sample_submission.csv": IDS}
    )
    found, missing = list_samples(tmp_path).samples
    assert (found.path, missing.path.exists()) == (tmp_path / "train_images/1.png", False)
    with pytest.raises(DataError, match="may mean the images in any of"):
        list_samples(
            write(tmp_path / "other", {"a": [1, 2], "b": [1, 2]}, {"x.csv": IDS}) / "x.csv"
        )


def test_ids_may_be_spread_over_folders(tmp_path):
    write(tmp_path, {"part_1": [1], "part_2": [2]}, {"x.csv": IDS})
    assert [name for name, *_ in listed(tmp_path / "x.csv")] == ["part_1/1.png", "part_2/2.png"]


@pytest.mark.parametrize("start", ["", "/elsewhere/"])
def test_a_missing_file_is_not_taken_for_its_namesake(tmp_path, start):
    rows = "".join(f"{start}{name}.png,{name[:3]}\n" for name in ("cat/1", "cat/2", "dog/2"))
    write(tmp_path, {"cat": [1], "dog": [2]}, {"x.csv": f"path,label\n{rows}"})
    samples = list_samples(tmp_path / "x.csv").samples
    assert [sample.path.exists() for sample in samples] == [True, False, True]


def test_roboflows_tables_give_the_labels_and_its_folders_the_splits(tmp_path):
    header = "filename, cat, dog\n"
    tables = {
        "train/_classes.csv": f"{header}1.png, 1, 0",
        "test/_classes.csv": f"{header}2.png, 0, 1",
    }
    write(tmp_path, {"train": [1], "test": [2]}, tables)
    assert listed(tmp_path) == [("test/2.png", "dog", "test"), ("train/1.png", "cat", "train")]


@pytest.mark.parametrize(
    ("name", "column", "labels"),
    [
        ("metadata.csv", "label", ["cat", "dog"]),
        ("metadata.csv", "caption", ["day1", "day2"]),
        ("notes.csv", "label", ["day1", "day2"]),
    ],
)
def test_only_a_standard_table_of_labels_overrules_the_folders(tmp_path, name, column, labels):
    table = f"file_name,{column}\nday1/1.png,cat\nday2/2.png,dog"
    write(tmp_path, {"day1": [1], "day2": [2]}, {name: table})
    assert [label for _, label, _ in listed(tmp_path)] == labels


def test_the_flags_name_the_columns(tmp_path):
    write(tmp_path, BOTH, {"x.csv": "Photo,label,Kind,Ward\n1,no,cat,A\n2,no,dog,B"})
    samples = list_samples(tmp_path, ListOptions((), "photo", "KIND", "ward")).samples
    assert [(s.path.name, s.label, s.group) for s in samples][1] == ("2.png", "dog", "B")
    with pytest.raises(DataError, match="no column 'sort', only 'Photo', 'label'"):
        list_samples(tmp_path, ListOptions((), "photo", "sort"))


def test_a_task_with_two_labels_is_refused_by_name(tmp_path):
    write(tmp_path, BOTH, {"x.json": json.dumps([task("1.png", "cat", "dog")])})
    with pytest.raises(DataError, match=r"1\.png' has the labels \[\"cat\", \"dog\"\]"):
        list_samples(tmp_path)


def test_splits_inside_the_classes_are_splits(tmp_path):
    write_folders(tmp_path, {"cat/Train": [1], "cat/test": [3], "dog/train": [2]})
    assert [split for *_, split in listed(tmp_path)] == ["train", "test", "train"]


def test_a_lone_folder_is_a_wrapper_unless_it_is_a_known_class(tmp_path):
    write_folders(tmp_path, {"pets/cat": [1], "pets/dog": [2]})
    assert [label for _, label, _ in listed(tmp_path)] == ["cat", "dog"]
    assert [label for _, label, _ in listed(tmp_path, ListOptions(), ["Pets"])] == ["pets"] * 2


@pytest.mark.parametrize(
    ("name", "small_bytes", "complaint"),
    [("../out.png", 1 << 30, "outside its own folder"), ("a/1.png", 1000, "would grow to")],
)
def test_an_archive_that_escapes_or_swells_is_refused(
    tmp_path, monkeypatch, name, small_bytes, complaint
):
    monkeypatch.setattr("polyvote.training.datasets.archives._SMALL_BYTES", small_bytes)
    with zipfile.ZipFile(path := tmp_path / "x.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, bytes(1_000_000))
    with pytest.raises(DataError, match=complaint):
        list_samples(path)


@pytest.mark.parametrize("name", ["x.zip", "x.xlsx", "x.json"])
def test_a_damaged_file_is_named(tmp_path, name):
    (tmp_path / name).write_text("[damaged")
    with pytest.raises(DataError, match=name):
        list_samples(tmp_path / name)


def test_a_faulty_table_is_not_passed_over_for_the_test_splits(tmp_path):
    write(tmp_path, {"train": [1, 2], "test": [1, 2]}, {"train.csv": f"{IDS}3,\n", "test.csv": IDS})
    with pytest.raises(DataError, match=r"train\.csv has 1 row to fix"):
        list_samples(tmp_path)


def test_a_table_that_was_found_takes_its_splits_from_the_folders(tmp_path):
    write(
        tmp_path, {"train": [1], "test": [2]}, {"x.csv": "file,class\ntrain/1.png,a\ntest/2.png,b"}
    )
    assert [split for *_, split in listed(tmp_path)] == ["train", "test"]


def test_neither_masks_nor_another_split_stand_in_for_the_images(tmp_path):
    write(tmp_path / "a", {"labels": [1, 2], "images": [1, 2]}, {"labels.csv": IDS})
    assert listed(tmp_path / "a/labels.csv")[0] == ("images/1.png", "cat", None)
    write(tmp_path / "b", {"test": [1]}, {"x.csv": "path,label\ntrain/1.png,cat"})
    assert listed(tmp_path / "b/x.csv") == [("train/1.png", "cat", None)]


def test_a_zips_table_overrules_its_folders(tmp_path):
    write(tmp_path / "set", {"north": [1], "south": [2]}, {"x.csv": IDS})
    archive = tmp_path / shutil.make_archive(tmp_path / "set", "zip", tmp_path / "set")
    assert [label for _, label, _ in listed(archive)] == ["cat", "dog"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("about.json", b'{"title": [1'),
        ("metadata.csv", "filename,place\n1.png,é".encode("cp1252")),
        ("metadata.csv", b"filename,blurry,ruler\n1.png,1,1"),
    ],
)
def test_other_files_leave_class_folders_as_they_are(tmp_path, name, content):
    (write_folders(tmp_path, {"cat_images": [1], "dog_images": [2]}) / name).write_bytes(content)
    assert [label for _, label, _ in listed(tmp_path)] == ["cat_images", "dog_images"]
