from collections.abc import Sequence
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from polyvote.common.errors import DataError
from polyvote.training.datasets import Dataset
from tests.datasets.builders import class_sizes, parts_by_hash, prepared, write_table

Row = tuple[int, str, str, str]


@pytest.fixture(scope="module")
def pool(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """One folder for all tables, so that each image is written once."""
    return tmp_path_factory.mktemp("pool")


def plain_rows(*sizes: int, split: str = "", first: int = 0) -> list[Row]:
    return [
        (1000 * target + first + number, f"c{target}", split, "")
        for target, size in enumerate(sizes)
        for number in range(size)
    ]


def grouped_rows(groups: int, size: int) -> list[Row]:
    """Groups that each span two classes."""
    return [(n, f"c{n % 2}", "", f"g{n // size}") for n in range(groups * size)]


def parts_of_groups(dataset: Dataset) -> set[tuple[str | None, str]]:
    return {(s.group, part) for s, part in zip(dataset.samples, dataset.parts, strict=True)}


def count_moved(before: Dataset, after: Dataset) -> int:
    return len(parts_by_hash(before).items() - parts_by_hash(after).items())


@st.composite
def tangled_rows(draw: st.DrawFn) -> list[Row]:
    """A plain data set, with duplicates, groups across classes and given splits mixed in."""
    numbers = st.integers(100, 130)
    splits = st.sampled_from(["", "", "train", "train", *draw(st.sets(st.just("val"))), "test"])
    groups = st.sampled_from(["", "", *"ABCDEFGH"])
    extras = draw(st.lists(st.tuples(numbers, splits, groups), min_size=10, max_size=50))
    return plain_rows(3, 3, 3) + [(n, f"c{n % 3}", split, group) for n, split, group in extras]


sizes = st.lists(st.integers(3, 40), min_size=2, max_size=4)


@given(sizes=sizes)
def test_a_tenth_of_each_class_goes_to_each_part(pool: Path, sizes: list[int]) -> None:
    dataset = prepared(write_table(pool, plain_rows(*sizes)))
    tenths = [max(1, round(size / 10)) for size in sizes]
    assert class_sizes(dataset, "tuning") == class_sizes(dataset, "check") == tenths


@given(rows=tangled_rows())
def test_nothing_straddles_and_given_splits_hold(pool: Path, rows: list[Row]) -> None:
    dataset = prepared(write_table(pool, rows), skip_bad=True)
    assert len(set(zip(dataset.pixel_hashes, dataset.parts, strict=True))) == len(
        set(dataset.pixel_hashes)
    )
    groups = [group for group, _ in parts_of_groups(dataset) if group]
    assert len(groups) == len(set(groups))

    assert all(class_sizes(dataset, "train"))
    assert {"tuning", "check"} <= set(dataset.parts)
    for sample, part in zip(dataset.samples, dataset.parts, strict=True):
        assert sample.split is None or (sample.split == "test") == (part == "test")
    learned = [dataset.samples[index] for index in dataset.indices("train")]
    for number, _, split, group in rows:
        if split == "test":
            assert all(sample.path.stem != str(number) for sample in learned)
            assert all(sample.group != group for sample in learned)
        assert split != "val" or all(sample.split != "val" for sample in learned)


@given(rows=tangled_rows(), data=st.data())
def test_order_has_no_say(pool: Path, rows: list[Row], data: st.DataObject) -> None:
    shuffled: Sequence[Row] = data.draw(st.permutations(rows))
    first = prepared(write_table(pool, rows), skip_bad=True)
    assert prepared(write_table(pool, shuffled), skip_bad=True).fingerprint == first.fingerprint


@given(rows=tangled_rows())
def test_training_again_changes_nothing(pool: Path, rows: list[Row]) -> None:
    table = write_table(pool, rows)
    first = prepared(table, skip_bad=True)
    assert prepared(table, skip_bad=True, known=parts_by_hash(first)).parts == first.parts


@given(sizes=sizes, growth=st.integers(1, 30))
def test_known_images_stay_and_new_ones_fill_the_quotas(
    pool: Path, sizes: list[int], growth: int
) -> None:
    before = prepared(write_table(pool, plain_rows(*sizes)))
    grown = [size + growth for size in sizes]
    after = prepared(write_table(pool, plain_rows(*grown)), known=parts_by_hash(before))
    assert count_moved(before, after) == 0
    for part in ("tuning", "check"):
        assert class_sizes(after, part) == pytest.approx([size / 10 for size in grown], abs=1.5)


@given(size=st.integers(3, 60))
def test_one_more_image_moves_at_most_two_without_known(pool: Path, size: int) -> None:
    before = prepared(write_table(pool, plain_rows(size, 5)))
    assert count_moved(before, prepared(write_table(pool, plain_rows(size + 1, 5)))) <= 2


def test_a_given_val_is_halved_and_all_of_train_is_learned_from(pool: Path) -> None:
    rows = plain_rows(10, 10, split="train") + plain_rows(6, 4, split="val", first=10)
    dataset = prepared(write_table(pool, rows))
    assert class_sizes(dataset, "train") == [10, 10]
    assert class_sizes(dataset, "tuning") == class_sizes(dataset, "check") == [3, 2]


def test_a_val_of_one_image_a_class_still_fills_both_parts(pool: Path) -> None:
    rows = plain_rows(5, 5, 5, 5, split="train") + plain_rows(1, 1, 1, 1, split="val", first=5)
    dataset = prepared(write_table(pool, rows))
    assert [dataset.parts.count(part) for part in ("train", "tuning", "check")] == [20, 2, 2]
    assert dataset.notes[0].startswith("The tuning part has no images of")


def test_a_val_of_one_group_is_the_check_and_tuning_comes_from_train(pool: Path) -> None:
    val = [(n, label, "val", "p") for n, label, _, _ in plain_rows(3, 3, first=10)]
    dataset = prepared(write_table(pool, plain_rows(10, 10, split="train") + val))
    assert class_sizes(dataset, "check") == [3, 3]
    assert class_sizes(dataset, "tuning") == [1, 1]
    assert dataset.notes[0].startswith("The given val cannot be halved")


@pytest.mark.parametrize(("groups", "learned"), [(30, 24), (10, 8), (5, 3)])
def test_most_groups_are_learned_from(pool: Path, groups: int, learned: int) -> None:
    dataset = prepared(write_table(pool, grouped_rows(groups, size=6)))
    assert dataset.parts.count("train") == 6 * learned
    assert dataset.notes == []


def test_large_groups_of_one_class_each_still_cover_every_class(pool: Path) -> None:
    rows = [(n, label, "", f"{label}-{n % 4}") for n, label, _, _ in plain_rows(20, 20, 20)]
    dataset = prepared(write_table(pool, rows))
    assert class_sizes(dataset, "tuning") == class_sizes(dataset, "check") == [5, 5, 5]


def test_three_groups_work_with_a_note(pool: Path) -> None:
    dataset = prepared(write_table(pool, grouped_rows(3, size=6)))
    assert dataset.notes[0].startswith("Only 6 of 18 images are learned from")


def test_two_groups_cannot_be_split(pool: Path) -> None:
    with pytest.raises(DataError, match="Add images from more groups"):
        prepared(write_table(pool, grouped_rows(2, size=6)))


def test_a_new_image_follows_its_known_group(pool: Path) -> None:
    before = prepared(write_table(pool, grouped_rows(10, size=4)))
    added = [(100 + n, "c0", "", f"g{n}") for n in range(10)]
    after = prepared(write_table(pool, grouped_rows(10, 4) + added), known=parts_by_hash(before))
    assert parts_of_groups(after) == parts_of_groups(before)


def test_a_given_split_overrules_known_parts(pool: Path) -> None:
    before = prepared(write_table(pool, plain_rows(10, 10)))
    rows = plain_rows(10, 10, split="train") + plain_rows(2, 2, split="val", first=10)
    after = prepared(write_table(pool, rows), known=parts_by_hash(before))
    assert class_sizes(after, "train") == [10, 10]
    assert after.notes[0].startswith("Moved 4 images")


def test_a_known_test_image_stays_one_when_no_split_is_given(pool: Path) -> None:
    rows = plain_rows(10, 10) + plain_rows(2, 2, split="test", first=10)
    before = prepared(write_table(pool, rows))
    after = prepared(write_table(pool, plain_rows(12, 12)), known=parts_by_hash(before))
    assert class_sizes(after, "test") == [2, 2]


def test_parts_are_drawn_afresh_when_all_that_was_set_aside_is_gone(pool: Path) -> None:
    table = write_table(pool, plain_rows(20, 20))
    dataset = prepared(table, known=dict.fromkeys(prepared(table).file_hashes, "train"))
    assert class_sizes(dataset, "tuning") == class_sizes(dataset, "check") == [2, 2]
    assert dataset.notes[0].startswith("Moved 8 images")
