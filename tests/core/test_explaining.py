import numpy as np
import pytest

from polyvote import Ensemble
from polyvote.engines.choice import REFERENCE_OPTIONS
from tests.support.models import RED, SIDE, bundle_of, colour_model, residual_model


def explained(paths, **chosen):
    image = np.full((SIDE, SIDE, 3), (124, 116, 104), np.uint8)
    image[2:6, 10:14] = RED
    with Ensemble(bundle_of("e", paths), REFERENCE_OPTIONS) as ensemble:
        return ensemble.predict(image, **chosen)[0]


def test_the_map_lights_up_what_decided_the_label(tmp_path):
    paths = [residual_model(tmp_path / "a.onnx"), colour_model(tmp_path / "b.onnx", layers=1)]
    answer = explained(paths, explain=True)
    assert (answer.label, answer.explanation.members) == ("red", ["a", "b"])
    patch = np.zeros((SIDE, SIDE))
    patch[2:6, 10:14] = 1
    assert np.array(answer.explanation.map) == pytest.approx(patch, abs=0.3)
    assert "explanation" not in explained(paths).model_dump()


def test_a_member_with_no_pooled_linear_head_is_named(tmp_path):
    found = explained(
        [colour_model(tmp_path / "odd.onnx", then=["Tanh"])], explain=True
    ).explanation
    assert (found.map, found.members, found.note) == (None, [], "odd: no pooled linear head")
