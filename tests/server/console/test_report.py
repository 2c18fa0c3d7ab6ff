"""The HTML report, which shares the console's browser."""

from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

import polyvote
from polyvote.app.reports import write_report
from polyvote.ensembling.fusion import Fusion
from polyvote.evaluation.results import ReportData
from polyvote.images import Reading
from tests.server.console.pages import LONG, cut_off
from tests.support.models import BLUE, GREEN, RED, colour_bundle, picture


def write_large_report(path, classes):
    """Of 12 members and 150 images a class, with the most errors in the second class."""
    random, truth = np.random.default_rng(0), np.arange(classes).repeat(150)
    logits = random.normal(0, 1, (12, len(truth), classes)) + random.normal(
        0, 1, (len(truth), classes)
    )
    logits[:, range(len(truth)), truth] += np.where(truth == 1, 1, 4)
    members = np.exp(logits) / np.exp(logits).sum(axis=2, keepdims=True)
    fused = Fusion().fuse(members)
    data = ReportData(
        title="leaves@1",
        labels=[f"{LONG}_{number}" for number in range(classes)],
        member_names=[f"resnet50.a1_in1k-{number}" for number in range(12)],
        members=members,
        targets=truth,
        paths=[Path(f"{number}.png") for number in range(len(truth))],
        reading=Reading(),
        rule="mean",
        fused=fused,
        rules={"mean": fused},
        costs=np.ones(12),
        cost_unit="ms",
    )
    write_report([data], path)


@pytest.mark.parametrize("classes", [3, 10, 18])
def test_nothing_is_cut_off_and_the_worst_class_is_marked(page, tmp_path, classes):
    write_large_report(path := tmp_path / "report.html", classes)
    page.goto(path.as_uri())
    expect(page.locator(".worst th")).to_have_text([f"{LONG}_1 (lowest recall)"])
    for width in (1280, 390):
        page.set_viewport_size({"width": width, "height": 800})
        assert cut_off(page) == []
        assert f"{LONG}_{classes - 1}" in page.locator(".matrix").first.inner_text()
        expect(page.get_by_text("Precision", exact=True)).to_be_visible()


def test_it_says_what_was_measured_and_tells_files_apart(page, registry, tmp_path):
    registry.add_version(colour_bundle(tmp_path))
    files = {"red/a/x/1.png": GREEN, "red/b/x/1.png": BLUE, "red/2.png": RED}
    files |= {"green/2.png": (0, 200, 0), "blue/2.png": (0, 0, 200)}
    for name, colour in files.items():
        (file := tmp_path / "ward" / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(picture(colour))
    (file.parent / "broken.png").write_bytes(picture(RED)[:60])
    days = [f"{datetime.now(UTC):%Y-%m-%d}"]
    options = {"engine": "onnxruntime", "device": "cpu", "precision": "fp32", "mode": "adaptive"}
    polyvote.evaluate("colours", file.parents[1], report=(path := tmp_path / "r.html"), **options)
    days.append(f"{datetime.now(UTC):%Y-%m-%d}")
    page.goto(path.as_uri())
    text = page.locator("body").inner_text()
    assert "in adaptive mode, on 5 images of ward/photos" in text
    assert "Left out 1 file(s) that could not be read." in text
    assert any(day in text for day in days)
    assert sorted(page.locator("figcaption small").all_inner_texts()) == ["a/x/1.png", "b/x/1.png"]
