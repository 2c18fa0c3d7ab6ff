"""Unfamiliar images are told on every engine, in both modes, by imported and trained versions."""

import io

import numpy as np
import pytest
from PIL import Image

from polyvote import Ensemble
from polyvote.common.errors import DamagedFileError
from polyvote.common.options import EngineOptions
from polyvote.common.records import Reference
from polyvote.models.detector import Detector
from tests.support.models import bundle_of, picture, residual_model, write_colours
from tests.support.server import REFERENCE, serving, stored_files


def features(random, images, shift=0, sign=1):
    """They vary most along a few directions, as real ones do."""
    mixing = np.random.default_rng(0).normal(size=(6, 300))
    own = random.normal(size=(images, 6)) @ mixing + 0.3 * random.normal(size=(images, 300))
    return np.float32(np.resize([20, sign * 20], 300) + own + shift * random.normal(size=300))


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("images", [15, 60, 400])
def test_new_images_of_the_same_kind_pass_and_others_do_not(images, sign, tmp_path):
    random = np.random.default_rng(images)
    (path := tmp_path / "d").write_bytes(
        Detector.fit(features(random, images, 0, sign), np.arange(images)).to_bytes()
    )
    detector = Detector.read(path)
    assert (detector.scores(features(random, 2000, 0, sign)) > 1).mean() <= 0.03
    assert (
        detector.scores(features(random, 2000, 6 if images < 100 else 1, sign)) > 1
    ).mean() >= 0.99
    assert 12 * len(detector.directions) <= images


def test_too_few_or_identical_images_give_no_detector():
    assert Detector.fit(features(np.random.default_rng(0), 14), np.arange(14)) is None
    assert Detector.fit(np.ones((50, 9), np.float32), np.arange(50)) is None


@pytest.mark.parametrize("content", [b"", b"\x80\x04junk", b"\x93NUMPY\x01\x00\x04\x00{}  "])
def test_another_kind_of_file_is_refused(content, tmp_path):
    (path := tmp_path / "d").write_bytes(content)
    with pytest.raises(DamagedFileError):
        Detector.read(path)


def stripes(colour=(255, 255, 255)):
    pixels = np.uint8((np.indices((16, 16))[0] % 4 < 3)[..., None] * colour)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_optimize_gives_an_imported_version_a_detector_that_stays_with_it(
    cli, registry, home, tmp_path
):
    registry.add_version(
        bundle_of("c", [residual_model(tmp_path / f"m{n}.onnx", n, 3) for n in (0, 1)])
    )
    data, new = write_colours(tmp_path / "data", 40), write_colours(tmp_path / "new", 30, seed=1)
    assert cli("evaluate", "c", new, "--json", *REFERENCE).json()["unfamiliar"] is None
    cli("optimize", "c", "--data", data, "--promote")
    assert cli("evaluate", "c", new, "--json", *REFERENCE).json()["unfamiliar"] <= 2

    images = [
        stripes(),
        stripes((255, 0, 0)),
        *(f.read_bytes() for f in sorted(new.glob("*/1-1.*"))),
    ]
    bundle, plain = (registry.resolve(Reference("c", n)).bundle for n in (2, 1))
    with Ensemble(plain, EngineOptions("cpu", "fp32", "onnxruntime")) as ensemble:
        wanted = [vote.confidence for each in ensemble.predict(images) for vote in each.votes]
    for precision, engine in [("fp32", "onnxruntime"), ("fp32", "openvino"), ("int8", "openvino")]:
        with Ensemble(bundle, EngineOptions("cpu", precision, engine), home) as ensemble:
            for mode in ("adaptive", "full"):
                answers = ensemble.predict(images, mode=mode)
                assert [each.unfamiliar for each in answers] == [True, True, False, False, False]
        votes = [vote.confidence for each in answers[2:] for vote in each.votes]
        assert votes == pytest.approx(wanted[4:], abs=0.05 if precision == "int8" else 1e-5)
    with Ensemble(bundle, EngineOptions("cpu", "fp32", "onnxruntime")) as ensemble:
        assert ensemble.predict(picture((150, 110, 100)))[0].unfamiliar  # blank, in a usual colour
    assert answers[1].confidence > 0.95
    assert answers[1].needs_review
    assert "unlike the training images" in answers[1].review_reasons[0]

    cli("optimize", "c", "--data", data, "--max-members", 1, "--no-int8")
    cli("ensembles", "delete", "c@2", "--force")
    cli("export", "c@3", "-o", tmp_path / "out")
    cli("ensembles", "delete", "c", "--force")
    assert not stored_files(home)
    cli("import", "copy", tmp_path / "out")
    with serving(home) as server:
        assert [p["unfamiliar"] for p in server.predict(*images[1:3]).json()["predictions"]] == [
            True,
            False,
        ]
    (odd := tmp_path / "odd.png").write_bytes(stripes())
    assert "1 of 1 images are unlike" in cli("predict", "copy", odd, *REFERENCE).err
