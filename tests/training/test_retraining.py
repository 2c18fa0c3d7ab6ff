"""Feedback goes into the next version, which may start from the live one."""

import shutil

import numpy as np
import pytest
from PIL import Image

from polyvote import load
from polyvote.common.files import hash_file
from polyvote.common.records import Reference
from polyvote.images.preprocessing import Preprocessing
from polyvote.models.gate import synthetic_probes
from polyvote.models.provenance import Provenance
from polyvote.registry import Answer, Submission
from polyvote.training.datasets import Sample, list_samples, prepare
from polyvote.training.datasets.corrections import with_feedback
from tests.support.models import colour_bundle
from tests.training.conftest import write_tinted

SENT = Submission(filename="a.png", answer=Answer(version=1, label="2", confidence=0.5))


def send(registry, path, label):
    registry.feedback.add("t", path.read_bytes(), label, SENT, max_bytes=10**9)


def joined(data, sent, scratch, confirmed=()):
    listing = with_feedback(list_samples(data), [Sample(*each) for each in sent], confirmed)
    with prepare(listing, Preprocessing(height=16, width=16), scratch=scratch) as dataset:
        pairs = zip(dataset.samples, dataset.parts, strict=True)
        return {s.path: (s.label, part) for s, part in pairs}, " ".join(dataset.notes)


def test_a_correction_overrides_the_label_of_the_same_picture(data, tmp_path):
    original = data / "2" / "0-0.png"
    Image.open(original).save(again := tmp_path / "again.bmp")
    new = write_tinted(tmp_path / "new", per_class=1, seed=1) / "2" / "1-0.png"
    (broken := tmp_path / "broken").write_text("no image")
    sent = [(original, "10"), (again, "É"), (new, "2"), (broken, "2")]
    found, notes = joined(data, sent, tmp_path)
    assert (len(found), found[original][0], found[new][0]) == (61, "é", "2")
    assert "Took in 2 feedback images: 1 new, and 1 label corrected" in notes
    assert "Left out 1 feedback image: " in notes


def test_a_new_class_needs_confirming_and_enough_images(data, tmp_path):
    paths = sorted(write_tinted(tmp_path / "new", per_class=2, seed=1).glob("*/*"))
    sent = list(zip(paths, ["rust"] * 4 + ["mould"] * 2, strict=True))
    found, notes = joined(data, sent, tmp_path)
    assert (len(found), notes.count("--new-label")) == (60, 2)
    found, notes = joined(data, sent, tmp_path, confirmed=["Rust", "mould"])
    assert {found[path][0] for path in paths if path in found} == {"Rust"}
    assert "'mould' would be a class of fewer than 3" in notes
    assert {found[path][1] for path in paths if path in found} == {"train"}


def test_feedback_that_would_leave_a_class_too_small_is_left_out(tmp_path):
    data = write_tinted(tmp_path / "data", per_class=12)
    for path in sorted(data.glob("2/*"))[3:]:
        path.unlink()
    kept, moved = next(data.glob("2/*")), next(data.glob("10/*"))
    found, notes = joined(data, [(kept, "10"), (moved, "é")], tmp_path)
    assert (found[kept][0], found[moved][0]) == ("2", "é")
    assert "'2' would be a class of fewer than 3" in notes


def test_feedback_never_joins_the_test_nor_teaches_its_images(tmp_path):
    write_tinted(tmp_path / "data" / "train")
    tested = write_tinted(tmp_path / "data" / "test", 2, seed=1) / "2" / "1-0.png"
    found, _ = joined(tmp_path / "data", [(shutil.copy(tested, tmp_path / "copy"), "10")], tmp_path)
    assert (len(found), found[tested]) == (66, ("10", "test"))


def test_a_warm_start_runs_only_the_new_images(mixed, cli, data, registry, pooled, tmp_path):
    first = mixed(data, "--mix", "frozen,tuned").json()
    before, _ = registry.placements("t"), pooled.clear()
    for number in range(4):
        pixels = Image.open(data / "2" / f"0-{number}.png").point(lambda level: 255 - level)
        pixels.save(path := tmp_path / f"{number}.png")
        send(registry, path, "violet")
    send(registry, corrected := data / "10" / "0-0.png", "2")

    def again(*flags, **options):
        return cli("train", data, "--name", "t", "--warm-start", "--json", *flags, **options)

    printed = again("--new-label", "violet", "--promote")
    second = printed.json()
    assert "Took in 5 feedback images: 4 new, and 1 label corrected" in printed.err
    assert len(pooled) == 2 * 4
    assert second["training"]["settings"]["warm_start"] == "t@1"
    steps = ([m["details"]["steps"] for m in each["members"]] for each in (first, second))
    assert next(steps) == next(steps)
    assert before.items() <= registry.placements("t").items()
    assert (
        hash_file(corrected)
        in Provenance.of(registry.resolve(Reference("t")).bundle).learned.hashes
    )
    with load("t", engine="onnxruntime") as ensemble:
        answers = ensemble.predict([path, data / "é" / "0-0.png"], explain=True)
    assert [(each.label, len(each.explanation.members)) for each in answers] == [
        ("violet", 2),
        ("é", 2),
    ]

    # The new class is remembered, and the features with it.
    assert (again().json()["labels"], len(pooled)) == (second["labels"], 2 * 4)
    assert again("--no-feedback").json()["labels"] == first["labels"]
    cli("optimize", "t@1", "--data", data, "--sensitivity", "é=0.6", "--no-int8", "--promote")
    assert again().json()["operating_point"]["label"] == "é"
    assert "takes no --size" in again("--size", 64, fails=True).err


def test_images_that_were_fine_tuned_on_cannot_come_to_be_held_out(
    train, cli, data, registry, tmp_path
):
    train(data, name="t")
    assert cli("train", data, "--name", "t", "--warm-start", "--json").json()["version"] == 2
    parts = registry.placements("t")
    learned = next(path for path in data.glob("2/*") if parts[hash_file(path)] == "train")
    shutil.copytree(data, (split := tmp_path / "split") / "train")
    (split / "test" / "2").mkdir(parents=True)
    shutil.move(split / "train" / "2" / learned.name, split / "test" / "2")
    for version in (1, 2):
        registry.move_alias("t", "live", version)
        refusal = cli("train", split, "--name", "t", "--warm-start", fails=True).err
        assert f"{learned.name} would be held out" in refusal


@pytest.mark.parametrize(("size", "cause"), [(64, "on a copy"), (32, "may be a copy")])
def test_nor_can_copies_of_them(train, cli, tmp_path, size, cause):
    for number, pixels in enumerate(synthetic_probes(40, 64)):
        for suffix in ("png", "jpg"):
            (folder := tmp_path / suffix / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
            tinted = np.uint8(pixels * [0.5, 0.5 + number % 2 / 2, 0.5])
            Image.fromarray(tinted).save(folder / f"{number}.{suffix}", quality=95)
    train(tmp_path / "png", "--size", size, name="t")
    refusal = cli("train", tmp_path / "jpg", "--name", "t", "--warm-start", fails=True)
    assert cause in refusal.err


def test_a_perturbed_copy_is_not_frozen_though_it_takes_no_step(tmp_path):
    member = colour_bundle(tmp_path).manifest.members[0]
    details = [{"steps": 0}, {"steps": 0, "parent": "m1"}, {"steps": 9}]
    assert [member.model_copy(update={"details": d}).is_frozen for d in details] == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize(("name", "cause"), [("colours", "not made by"), ("other", "no ensemble")])
def test_a_warm_start_needs_a_trained_version(cli, data, registry, tmp_path, name, cause):
    registry.add_version(colour_bundle(tmp_path))
    assert cause in cli("train", data, "--name", name, "--warm-start", fails=True).err
