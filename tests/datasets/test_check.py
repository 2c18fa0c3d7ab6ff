from pathlib import Path

import numpy as np
import pytest
import tifffile

from polyvote.common.errors import DataError
from polyvote.images import Reading
from polyvote.images.preprocessing import Preprocessing
from tests.datasets.builders import class_sizes, prepared, write_folders, write_image, write_table

GOOD = {"train/a": range(10), "train/b": range(10, 20)}


def report_on(data: Path, **options: object) -> str:
    with pytest.raises(DataError) as caught:
        prepared(data, **options)
    return str(caught.value)


@pytest.fixture
def faulty(tmp_path: Path) -> Path:
    faults = {"train/empty": [], "train/tiny": [20, 21], "test/unseen": [22]}
    write_folders(tmp_path, GOOD | faults)
    (tmp_path / "train/a/text.png").write_text("no image")
    (tmp_path / "train/a/gone.png").symlink_to("nowhere")
    write_image(tmp_path / "train/b/copy.png", 0)
    write_image(tmp_path / "train/b/saved again.bmp", 1, "BMP")
    return tmp_path


def test_one_report_holds_every_problem_and_the_way_on(faulty: Path) -> None:
    report = report_on(faulty)
    for expected in (
        "text.png: the file is not an image",
        "gone.png: the file is missing",
        "copy.png (b)",
        "saved again.bmp (b)",
        "'empty' has no usable images",
        "'tiny' has 2 distinct images",
        "'unseen' is in val or test, but not in train",
        "--skip-bad to leave them out and go on with 18 images in 2 classes",
    ):
        assert expected in report


def test_skip_bad_leaves_the_problems_out_and_says_so(faulty: Path) -> None:
    dataset = prepared(faulty, skip_bad=True)
    assert dataset.labels == ("a", "b")
    assert {sample.path.stem for sample in dataset.samples} == {str(n) for n in range(2, 20)}
    for name in ("text.png", "gone.png", "copy.png", "'empty'", "'tiny'", "'unseen'"):
        assert name in "".join(dataset.notes)


def test_copies_do_not_make_a_class_large_enough(tmp_path: Path) -> None:
    write_folders(tmp_path, GOOD | {f"train/c/{copy}": [20] for copy in range(5)})
    assert "'c' has 1 distinct image;" in report_on(tmp_path)


def test_one_class_is_too_few_even_with_skip_bad(tmp_path: Path) -> None:
    report = report_on(write_folders(tmp_path, {"a": range(5), "b": [5]}), skip_bad=True)
    assert "at least 2 classes, and only 'a' is usable" in report
    assert "'b' has 1 distinct image" in report
    assert "--skip-bad" not in report


def test_thousands_of_bad_files_hide_neither_each_other_nor_the_advice(tmp_path: Path) -> None:
    table = write_table(tmp_path, [(n, "ab"[n % 2], "", "") for n in range(10)])
    (tmp_path / "empty.png").touch()
    with table.open("a") as file:
        file.writelines(f"missing{n}.png,a\n" for n in range(2000))
        file.write("empty.png,a\n")
    report = report_on(table)
    assert "and 1,990 more" in report
    assert "empty.png" in report
    assert len(report.splitlines()) < 25


def test_the_report_names_the_flag_that_reads_a_stack(tmp_path: Path) -> None:
    write_folders(tmp_path, {"a": [], "b": []})
    for number in range(6):
        stack = np.random.default_rng(number).integers(0, 4096, (5, 8, 8), np.uint16)
        path = tmp_path / "ab"[number % 2] / f"{number}.tif"
        tifffile.imwrite(path, stack, imagej=True, metadata={"axes": "ZYX"})
    assert "--stack" in report_on(tmp_path)
    projected = Preprocessing(height=8, width=8, reading=Reading(stack="max"))
    assert len(prepared(tmp_path, preprocessing=projected)) == 6


def test_a_test_set_may_lack_a_class(tmp_path: Path) -> None:
    dataset = prepared(write_folders(tmp_path, GOOD | {"test/a": [], "test/b": [20]}))
    assert class_sizes(dataset, "test") == [0, 1]


@pytest.mark.parametrize("split", ["val", "test"])
def test_a_copy_of_a_held_out_image_is_not_learned_from(tmp_path: Path, split: str) -> None:
    write_folders(tmp_path, GOOD | {f"{split}/b": [20, 21]})
    write_image(tmp_path / split / "a/copy.bmp", 0, "BMP")
    dataset = prepared(tmp_path)
    names = {sample.path.name for sample in dataset.samples}
    assert "copy.bmp" in names
    assert "0.png" not in names
    assert dataset.notes[0].startswith("Left out 1 image")


def test_a_split_that_parts_a_group_is_a_problem(tmp_path: Path) -> None:
    rows = [(n, "ab"[n % 2], "train", f"p{n}") for n in range(10)]
    table = write_table(tmp_path, [*rows, (10, "a", "test", "P0")])
    assert "group 'p0' is in test and train" in report_on(table)
    dataset = prepared(table, skip_bad=True)
    assert "0.png" not in {sample.path.name for sample in dataset.samples}
    assert class_sizes(dataset, "test") == [1, 0]
