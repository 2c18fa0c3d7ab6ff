import io

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from polyvote.images.near_duplicates import find_near_duplicates, thumbnail
from polyvote.images.preprocessing import Preprocessing
from tests.datasets.builders import class_sizes, prepared, saved_again, texture

LARGE = Preprocessing(height=64, width=64)


def small(picture):
    return thumbnail(LARGE.resize(np.asarray(picture)))


OTHERS = [small(texture(n)) for n in range(1000, 1030)]


@given(
    st.integers(0, 99),
    st.tuples(*[st.floats(0, 0.07)] * 4),
    st.floats(0.6, 2),
    st.integers(50, 95),
)
def test_a_cropped_resized_and_compressed_copy_is_found_and_nothing_else(
    number, cuts, zoom, quality
):
    copy = Image.open(io.BytesIO(saved_again(texture(number), cuts, zoom, quality)))
    found = find_near_duplicates([small(texture(number)), *OTHERS, small(copy)])
    assert [own for own in found if len(own) > 1] == [[0, 31]]
    assert len(found) == 31


def test_shapes_on_a_plain_ground_and_a_fixed_scene_are_not_taken_for_copies():
    y, x = np.ogrid[:64, :64]
    assert (
        small(Image.fromarray(np.uint8((y - 30) ** 2 + (x - 30) ** 2 < 300) * 255).convert("RGB"))
        is None
    )
    scene = np.asarray(texture(0), float)
    noise = np.random.default_rng(0).normal(0, 3, (40, *scene.shape))
    shots = [small(np.uint8((scene + each).clip(0, 255))) for each in noise]
    assert find_near_duplicates(shots + OTHERS) == [[n] for n in range(40, 70)]


def write(path, number, *, copy=False):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(saved_again(texture(number), (0.04 * copy,) * 4, quality=90 - 20 * copy))


def test_near_duplicates_share_a_split_and_a_fold(tmp_path):
    for n in range(80):
        write(tmp_path / "data" / "ab"[n // 40] / f"{n // 2}-{n}.jpg", n // 2, copy=n % 2)
    dataset = prepared(tmp_path / "data", preprocessing=LARGE)
    names = [sample.path.name.split("-")[0] for sample in dataset.samples]
    assert len(set(zip(names, dataset.parts, dataset.folds, strict=True))) == 40
    assert dataset.notes[0].startswith("80 images have near-duplicates, with which")


def test_a_near_duplicate_of_a_test_image_is_not_learned_but_its_group_is(tmp_path):
    rows = [(n, "ab"[n % 2], "train", f"p{n // 4}") for n in range(24)]
    for n, *_ in rows:
        write(tmp_path / f"{n}.jpg", n)
    write(tmp_path / "99.jpg", 5, copy=True)
    lines = [f"{n}.jpg,{','.join(rest)}" for n, *rest in [*rows, (99, "b", "test", "new")]]
    (table := tmp_path / "all.csv").write_text("\n".join(["path,label,split,group", *lines]))
    kept = {int(sample.path.stem) for sample in prepared(table, preprocessing=LARGE).samples}
    assert kept == {*range(24), 99} - {5}


def test_classes_that_are_all_near_duplicates_still_train_with_a_warning(tmp_path):
    for n in range(12):
        (path := tmp_path / "data" / "ab"[n % 2] / f"{n}.jpg").parent.mkdir(
            parents=True, exist_ok=True
        )
        path.write_bytes(saved_again(texture(n % 2), quality=60 + n))
    dataset = prepared(tmp_path / "data", preprocessing=LARGE)
    assert "The figures will be too good" in dataset.notes[0]


def test_a_class_with_a_fixed_scene_of_its_own_is_still_learned_and_checked(tmp_path):
    for n in range(150):
        write(tmp_path / "data" / "varied" / f"{n}.jpg", n + 1)
    (rig := tmp_path / "data" / "rig").mkdir()
    for n in range(15):
        (rig / f"{n}.jpg").write_bytes(saved_again(texture(0), quality=60 + n))
    dataset = prepared(tmp_path / "data", preprocessing=LARGE)
    assert all(class_sizes(dataset, "check"))
    assert sum(map(bool, dataset.perceptual_hashes)) == 150
