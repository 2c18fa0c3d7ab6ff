"""`optimize --sensitivity`: an operating point that every interface keeps."""

import numpy as np
import onnxruntime
import pytest

from polyvote.common.files import hash_file
from polyvote.common.records import Reference
from polyvote.ensembling.fusion import Fused
from polyvote.ensembling.operating_point import OperatingPoint, Sensitivity
from polyvote.images.preprocessing import Preprocessing
from tests.support.models import LABELS, SIDE, colour_bundle, write_colours
from tests.support.server import REFERENCE


@pytest.mark.parametrize("share", [0.5, 0.8, 0.95])
def test_a_new_image_is_found_as_often_as_was_asked(share):
    """Each of 60 images in turn is the new one, so the guarantee holds exactly."""
    beliefs, found = np.random.default_rng(0).uniform(0, 0.5, 60), 0
    for new in np.eye(60, dtype=bool):
        point = OperatingPoint.fit(Sensitivity("b", share), beliefs[~new])
        fused = Fused(np.column_stack([1 - beliefs[new], beliefs[new]]), np.array([0]))
        found += point.apply(fused, 1).winners[0]
    assert found == round(60 * share)


@pytest.fixture
def data(registry, tmp_path):
    registry.add_version(colour_bundle(tmp_path))
    return write_colours(tmp_path / "data", per_class=200)


def optimize(cli, name, data, *flags, **how):
    return cli("optimize", name, "--data", data, "--no-int8", *flags, **how)


def test_it_finds_more_of_the_class_wherever_the_version_runs(cli, registry, data, tmp_path):
    assert (
        "aims to find 99.0% of 'red'"
        in optimize(cli, "colours", data, "--sensitivity", "Red = 99%").out
    )
    new = write_colours(tmp_path / "new", per_class=300, seed=1)
    found = cli("evaluate", "colours@2", new, "--against", "colours@1", "--json", *REFERENCE).json()
    ours, plain = found["classes"]["red"], found["against"]["classes"]["red"]
    assert plain["recall"] < 0.97 < ours["recall"]
    assert ours["specificity"] < plain["specificity"]

    cli("export", "colours@2", "-o", tmp_path / "out")
    cli("import", "copy", tmp_path / "out")
    answers = cli("predict", "copy", new, "--json", *REFERENCE).json()["predictions"]
    assert sum(answer["label"] == "red" for answer in answers) == ours["predicted"]
    overruled = [a for a in answers if a["confidence"] < max(a["probabilities"].values())]
    assert {"operating point" in " ".join(a["review_reasons"]) for a in overruled} == {True}

    cli("export", "colours@2", "--single-file", "-o", single := tmp_path / "one.onnx")
    decode = Preprocessing(height=SIDE, width=SIDE).decode
    pixels = np.stack([decode((tmp_path / a["filename"]).read_bytes()) for a in answers])
    [labels] = onnxruntime.InferenceSession(single).run(["label"], {"pixels": pixels})
    assert [LABELS[label] for label in labels] == [answer["label"] for answer in answers]

    for flags in (("--mode", "adaptive"), ("--fusion", "majority")):
        assert "operating point" in cli("predict", "copy", new, *flags, fails=True).err
    assert (
        "operating point" in cli("import", "x", tmp_path / "out", "--fusion", "irv", fails=True).err
    )
    assert "needs no new version" in optimize(cli, "colours@2", data).out
    assert "colours@3" in optimize(cli, "colours@2", data, "--sensitivity", "red=0.99").out
    optimize(cli, "colours@2", data, "--max-members", 1)
    assert registry.look_up(Reference("colours", 4)).bundle.manifest.operating_point.label == "red"


def test_a_point_that_the_check_split_refutes_is_not_promoted(cli, registry, data, tmp_path):
    """Its tuning images are red, and those that it is checked on are not."""
    for number, path in enumerate(sorted((data / "green").iterdir())[:30]):
        path.rename(data / "red" / f"odd{number}.png")
    parts = {
        hash_file(p): "check" if "odd" in p.name else "tuning" for p in (data / "red").iterdir()
    }
    registry.add_version(colour_bundle(tmp_path), placements=parts)
    failed = optimize(cli, "colours", data, "--sensitivity", "red=0.9", "--promote", fails=True)
    assert "falls clearly short" in failed.out
    assert registry.describe("colours").aliases == {"live": 1}
    cli("export", "colours@3", "-o", tmp_path / "out")
    cli("import", "copy", tmp_path / "out")
    assert registry.describe("copy").aliases == {}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["red"], "as in malignant=0.95"),
        (["red=95"], "below 1"),
        (["pink=0.9"], "does not know"),
        (["red=0.9", "--default-mode", "adaptive"], "every member"),
    ],
)
def test_what_cannot_be_done_is_refused_before_any_work(cli, registry, tmp_path, flags, cause):
    registry.add_version(colour_bundle(tmp_path))
    assert cause in optimize(cli, "colours", "nowhere", "--sensitivity", *flags, fails=True).err
