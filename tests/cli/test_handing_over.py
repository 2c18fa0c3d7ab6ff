"""Reports, model cards and single files: what leaves Polyvote for other people and programs."""

import json
import re
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest

from polyvote import read_image
from polyvote.common.records import Reference
from polyvote.ensembling.fusion import Fusion
from polyvote.models.manifest import Bundle, Manifest
from tests.support.models import (
    LABELS,
    bundle_of,
    colour_model,
    member_of,
    residual_model,
    write_colours,
)
from tests.support.server import REFERENCE


def test_a_single_file_gives_the_calibrated_answers(cli, registry, tmp_path):
    data = write_colours(tmp_path / "data", 10)
    odd = colour_model(tmp_path / "b.onnx", 2, (2, 1, 0), ["Softmax"], shape=("n", 3, 8, 8))
    paths = [residual_model(tmp_path / "a.onnx"), odd, residual_model(tmp_path / "c.onnx", 1)]
    members = [member_of(path) for path in paths]
    members[1] = member_of(odd, ("blue", "green", "red"), 8, output="probabilities")
    files = {member.sha256: path for member, path in zip(members, paths, strict=True)}
    registry.add_version(Bundle(Manifest.of("c", members), files))
    cli("optimize", "c", "--data", data, "--promote")
    assert registry.resolve(Reference("c")).bundle.manifest.calibration.temperature < 0.9

    cli("export", "c", "-o", path := tmp_path / "one.onnx", "--single-file")
    onnx.checker.check_model(path, full_check=True)
    photos = sorted(data.glob("*/*"))
    inputs = {
        name: np.stack([member.preprocessing.decode(photo.read_bytes()) for photo in photos])
        for name, member in zip(("pixels", "pixels2"), members, strict=False)
    }
    session = onnxruntime.InferenceSession(path)
    labels = json.loads(session.get_modelmeta().custom_metadata_map["labels"])
    served = cli("predict", "c", *photos, *REFERENCE, "--json").json()["predictions"]
    for row, answer in zip(session.run(["probabilities"], inputs)[0], served, strict=True):
        assert dict(zip(labels, row, strict=True)) == pytest.approx(
            answer["probabilities"], abs=1e-5
        )
    assert "exists already" in cli("export", "c", "-o", path, "--single-file", fails=True).err


@pytest.mark.parametrize(
    ("rule", "classes"), [("weighted", 3), ("majority", 3), ("ridge", 3), ("ridge", 1)]
)
def test_a_single_file_keeps_the_versions_own_rule(cli, registry, tmp_path, rule, classes):
    orders = (0, 1, 2), (1, 2, 0), (2, 0, 1), (0, 2, 1)
    bundle = bundle_of(
        "c", [colour_model(tmp_path / f"{n}.onnx", n + 1, o) for n, o in enumerate(orders)]
    )
    ridge = {"coefficients": np.random.default_rng(0).normal(0, 0.4, 4 * 3 * classes).tolist()}
    fusion = Fusion(rule=rule, ranking=(2, 0, 3, 1), weights=(0.6, 0.1, 0.1, 0.2), ridge=ridge)
    registry.add_version(
        Bundle(bundle.manifest.model_copy(update={"fusion": fusion}), bundle.files)
    )
    cli("export", "c", "-o", path := tmp_path / "one.onnx", "--single-file")
    onnx.checker.check_model(path, full_check=True)
    photos = sorted(write_colours(tmp_path / "data", 10).glob("*/*"))
    pixels = np.stack([read_image(photo.read_bytes()) for photo in photos])
    found, labels = onnxruntime.InferenceSession(path).run(None, {"pixels": pixels})
    served = cli("predict", "c", *photos, *REFERENCE, "--json").json()["predictions"]
    assert [LABELS[index] for index in labels] == [answer["label"] for answer in served]
    wanted = [list(answer["probabilities"].values()) for answer in served]
    assert found == pytest.approx(np.array(wanted), abs=1e-5)


def test_a_single_file_refuses_a_rule_that_it_cannot_hold(cli, tmp_path):
    model = colour_model(tmp_path / "m.onnx")
    cli("import", "c", model, "--labels", ",".join(LABELS), "--fusion", "irv")
    printed = cli("export", "c", "-o", tmp_path / "one.onnx", "--single-file", fails=True)
    assert "cannot hold the fusion rule irv" in printed.err


def test_users_words_stay_text_in_a_card_and_a_report(cli, tmp_path):
    hostile = "<img src=x>[a](b)"
    data = write_colours(tmp_path / "data", 10)
    (data / "red").rename(data / hostile)
    shutil.move(data / "blue" / "0-0.png", data / "green" / "<b>stray.png")
    cli("import", "c", colour_model(tmp_path / "m.onnx", 9), "--labels", f"{hostile},green,blue")
    cli("export", "c", "-o", tmp_path / "export")
    card = (tmp_path / "export" / "README.md").read_text()
    assert r"\<img src=x\>\[a\](b), green, blue" in card
    assert "Nothing has been measured" in card

    found = cli(
        "evaluate", "c", data, *REFERENCE, "--report", path := tmp_path / "r.html", "--json"
    )
    page = path.read_text()
    assert "<img src=x>" not in page
    assert f"<dd>{found.json()['accuracy']:.1%}" in page
    assert re.search(r"Given <b>green</b>.*<b>blue</b>.*green/&lt;b&gt;stray.png", page)
    assert not re.search(r'(src|href)="(?!data:)', page)
    counts = re.findall(r'\)">(\d+)\n', page[page.index("Confusion") : page.index("<h3>Classes")])
    assert (len(counts), sum(map(int, counts))) == (9, 30)
    photo = data / "blue" / "0-1.png"
    assert "no HTML file" in cli("evaluate", "c", data, "--report", photo, fails=True).err
