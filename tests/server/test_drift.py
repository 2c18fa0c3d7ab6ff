"""Drift, from a fitted version's own images to the server's report."""

from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image, ImageFilter

from polyvote import Client
from polyvote.images.inputs import as_png
from polyvote.inference.drift import DriftMonitor
from polyvote.inference.pipeline import Item
from polyvote.models.detector import Detector
from tests.core.test_detector import features
from tests.support.models import (
    GREEN,
    RED,
    bundle_of,
    colour_bundle,
    picture,
    residual_model,
    write_colours,
)
from tests.support.server import serving

CHANGES = {
    "colour": lambda image: image.convert("L"),
    "review_rate": lambda image: image.convert("L"),
    "sharpness": lambda image: image.filter(ImageFilter.GaussianBlur(1)),
    "brightness": lambda image: image.point(lambda level: 255 * (level / 255) ** 0.6),
}


@pytest.fixture
def usual(tmp_path):
    paths = sorted(write_colours(tmp_path / "new", per_class=70, seed=1).glob("*/*"))
    return np.random.default_rng(0).permutation([np.asarray(Image.open(each)) for each in paths])


def test_a_change_raises_the_alarm_and_its_end_clears_it(cli, registry, home, usual, tmp_path):
    registry.add_version(bundle_of("c", [residual_model(tmp_path / "m.onnx", gain=5)]))
    data = write_colours(tmp_path / "data", per_class=70)
    cli("optimize", "c", "--data", data, "--promote", "--no-int8")
    noise = np.random.default_rng(0).integers(256, size=usual.shape, dtype=np.uint8)
    with serving(home) as server, Client(server.url) as client:

        def after(images, **query):
            server.predict(*map(as_png, images), **query).raise_for_status()
            report = client.drift("c")
            return report["drifted"], {k for k, own in report["signals"].items() if own["drifted"]}

        assert after(usual[:49]) == after(noise, track=False) == (None, set())
        assert after(usual) == (False, set())
        assert server.metric("polyvote_drift_signal", version="2", signal="confidence") > 0.5
        assert after([*usual[:180], *noise[:20]]) == (True, {"unfamiliar_rate"})
        assert server.metric("polyvote_drifted", ensemble="c", version="2") == 1
        assert after(usual) == (False, set())
        for signal, change in CHANGES.items():
            assert signal in after([np.asarray(change(Image.fromarray(x))) for x in usual])[1]
        reds = sorted(usual, key=lambda image: -int(image[..., 0].sum() - image[..., 1:].sum() / 2))
        assert after(reds[:50] * 4) == (False, set())
        report = client.drift("c")
        assert (report["images"] in range(191, 201), len(report["labels"])) == (True, 3)

        server.admin("POST", "/ensembles/c/unload")
        assert not [each for each in server.samples() if "drift" in each.name]


def test_with_nothing_to_compare_with_it_gives_no_verdict(registry, home, tmp_path):
    registry.add_version(colour_bundle(tmp_path))
    with serving(home) as server:
        server.predict(*[picture(RED)] * 45, *[picture(GREEN)] * 15, b"no image")
        report = server.http.get("/ensembles/colours/drift").json()
    assert (report["drifted"], report["images"]) == (None, 60)
    assert report["labels"]["red"] == {"recent": 0.75, "expected": None}
    assert "optimize" in report["reasons"][0]


@pytest.mark.parametrize("images", [50, 200])
@pytest.mark.parametrize(("offset", "drifted"), [(0, False), (0.05, False), (0.18, True)])
def test_a_shift_that_no_single_image_shows_is_seen_in_their_mean(
    tmp_path, images, offset, drifted
):
    random = np.random.default_rng(0)
    detector = Detector.fit(features(random, 400), np.arange(400))
    monitor = DriftMonitor(colour_bundle(tmp_path).manifest, detector)
    rows = detector.standardise(features(random, images) + offset * random.normal(size=300))
    for row, score in zip(rows, detector.lengths(rows), strict=True):
        answer = SimpleNamespace(label="red", confidence=1, unfamiliar=score > 1)
        monitor.add(Item("", features=row, score=score), answer)
    assert monitor.report().signals["feature_shift"].drifted == drifted
    assert not monitor.report().signals["unfamiliar_rate"].drifted
