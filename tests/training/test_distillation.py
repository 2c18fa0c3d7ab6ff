import shutil

import numpy as np
import onnxruntime
import pytest

from polyvote.common.files import hash_file
from polyvote.common.records import Reference
from polyvote.engines.validation import measure_parity
from polyvote.ensembling.early_exit import fit_after_student
from polyvote.models.fitting import LabelledOutputs, fit_version
from polyvote.models.manifest import Manifest
from tests.support.models import colour_bundle, write_colours
from tests.support.server import REFERENCE

STUDENT = "--student", "test_resnet", "--student-weights", "none", "--student-size", 32
QUICK = *STUDENT, "--no-int8", "--device", "cpu", "--json"


@pytest.fixture(autouse=True)
def _brief(monkeypatch):
    """Not by the clock, which would make the student depend on the machine's load."""
    monkeypatch.setattr("polyvote.training.distillation._MOST_VIEWS", 4)
    monkeypatch.setattr("polyvote.training.distillation._MOST_EPOCHS", 8)


def answers(cli, name, folder, *flags):
    return cli("predict", name, folder, *REFERENCE, *flags, "--json").json()["predictions"]


def test_a_student_answers_easy_images_and_leaves_the_rest_to_the_ensemble(cli, registry, tmp_path):
    registry.add_version(colour_bundle(tmp_path, gains=(6, 8)))
    data, extra = tmp_path / "data", write_colours(tmp_path / "extra", 10, seed=3)
    for seed, (split, count) in enumerate({"train": 15, "val": 60, "test": 30}.items()):
        write_colours(data / split, count, seed)
    for split in ("val", "test"):
        shutil.copy(next((data / split / "red").iterdir()), extra / f"{split}.png")
    write_colours(extra / "Test", 1, seed=4)
    printed = cli("optimize", "colours", "--data", data, "--distill", "--unlabelled", extra, *QUICK)
    made = printed.json()["new_version"]
    assert (made["mode"], made["early_exit"]["order"][0]) == ("adaptive", 0)
    assert made["detector"]["member"] == "student"

    bundle = registry.resolve(Reference("colours", 2)).bundle
    learned = set(bundle.files[bundle.manifest.members[0].learned_from].read_text().split())
    seen = [*(data / "train").rglob("*.png"), *extra.glob("*/*.png")]
    assert {
        hash_file(path) for path in [*data.rglob("*.png"), *extra.rglob("*.png")]
    } & learned == set(map(hash_file, seen))

    before, adaptive = (answers(cli, f"colours@{n}", data / "test") for n in (1, 2))
    full = answers(cli, "colours@2", data / "test", "--mode", "full", "--no-calibrate")
    for old, new in zip(before, full, strict=True):
        assert new["probabilities"] == pytest.approx(old["probabilities"], abs=1e-6)
    assert sum(old["label"] != new["label"] for old, new in zip(before, adaptive, strict=True)) <= 1
    assert 10 < sum(len(each["votes"]) == 1 for each in adaptive) < 90
    again = cli("optimize", "colours@2", "--data", data, "--distill", *QUICK, fails=True)
    assert "start from colours@1" in again.err
    refusal = cli("predict", "colours@2", data / "test", *REFERENCE, "--fusion", "mean", fails=True)
    assert "has a student" in refusal.err
    cli("export", "colours@2", "--single-file", "-o", file := tmp_path / "one.onnx")
    assert [each.shape[1] for each in onnxruntime.InferenceSession(file).get_inputs()] == [16]


def test_a_pretrained_convnext_keeps_its_layers_and_gets_a_head(cli, registry, weights, tmp_path):
    registry.add_version(colour_bundle(tmp_path, gains=(6, 8)))
    for seed, (split, count) in enumerate({"train": 20, "val": 15, "test": 30}.items()):
        write_colours(tmp_path / "data" / split, count, seed)
    student = "--student", "test_convnext", "--student-weights", weights("test_convnext")
    printed = cli(
        "optimize", "colours", "--data", tmp_path / "data", "--student-only", *QUICK, *student
    )
    details = printed.json()["new_version"]["members"][0]["details"]
    assert (details["steps"], details["views"]) == (0, 240)
    pairs = zip(
        *(answers(cli, f"colours@{n}", tmp_path / "data" / "test") for n in (1, 2)), strict=True
    )
    assert sum(old["label"] == new["label"] for old, new in pairs) > 75


def test_a_student_alone_is_held_to_what_its_teachers_learned(cli, train, data, tmp_path):
    train(data)
    made = cli("optimize", "tints", "--data", data, "--student-only", *QUICK).json()["new_version"]
    assert [member["name"] for member in made["members"]] == ["student"]
    reasons = cli("evaluate", "tints@2", data, *REFERENCE, "--json").json()["left_out_by_reason"]
    assert reasons == {"learned": 48, "fitted": 12}


def test_with_nothing_but_held_out_images_there_is_no_student(cli, registry, tmp_path):
    registry.add_version(colour_bundle(tmp_path))
    data = write_colours(tmp_path / "data", 20)
    assert (
        "--unlabelled"
        in cli("optimize", "colours", "--data", data, "--distill", *QUICK, fails=True).err
    )


def outputs(images, seed):
    """A student that is a noisy copy of its two teachers."""
    random = np.random.default_rng(seed)
    truth = random.normal(0, 4, (images, 3))
    logits = np.exp(truth + random.normal(0, [[[1.5]], [[0.3]], [[0.3]]], (3, images, 3)))
    return LabelledOutputs(logits / logits.sum(axis=2, keepdims=True), truth.argmax(axis=1))


@pytest.mark.parametrize("images", [30, 100, 2000])
def test_the_labels_are_kept_on_new_images_however_few_it_was_fitted_on(images):
    kept, alone, new = [], [], outputs(20_000, 99).members
    for seed in range(5):
        rule = fit_after_student(
            *(outputs(images, seed + n).members for n in (0, 9)), (1e-9, 0.5, 0.5)
        )
        voted = rule.replay(new)
        kept.append(
            np.mean(rule.totals(voted).argmax(axis=1) == new[1:].sum(axis=0).argmax(axis=1))
        )
        alone.append(1 - voted[1:].any(axis=(0, 2)).mean())
    assert np.mean(kept) >= 0.995
    assert np.mean(alone) > 0.1


def test_the_gate_sees_a_student_that_has_no_say_in_full_mode(tmp_path):
    student, *teachers = colour_bundle(tmp_path, gains=(1, 2, 3)).manifest.members
    student = student.model_copy(update={"details": {"teachers": "colours@1"}})
    parts = {"tuning": outputs(500, 0), "check": outputs(500, 1)}
    manifest = fit_version(Manifest.of("led", [student, *teachers]), parts, "weighted", "adaptive")
    exact = parts["check"].members
    rounded = exact.copy()
    rounded[0, exact[0].max(axis=1).argmax()] = 1 / 3
    assert measure_parity(manifest, exact, exact).passes
    assert not measure_parity(manifest, exact, rounded).passes
