import numpy as np
import pytest

from polyvote import Ensemble
from polyvote.engines.selection import REFERENCE_OPTIONS
from tests.support.models import BLUE, RED, SIDE, bundle_of, colour_model, picture, residual_model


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


@pytest.mark.parametrize("damage", ["junk", "another model"])
def test_a_file_that_changed_after_loading_gives_no_map(tmp_path, damage):
    paths = [colour_model(tmp_path / f"{name}.onnx", gain) for name, gain in (("a", 1), ("b", 2))]
    with Ensemble(bundle_of("e", paths), REFERENCE_OPTIONS) as ensemble:
        paths[1].write_bytes(b"junk" if damage == "junk" else paths[0].read_bytes())
        found = ensemble.predict(picture(RED), explain=True)[0].explanation
    assert (found.members, found.note) == (["a"], "b: its file is damaged: the hash has changed")


def test_each_image_of_a_batch_gets_its_own_map(tmp_path):
    images = np.full((2, SIDE, SIDE, 3), 110, np.uint8)
    images[0, :4], images[1, -4:] = RED, BLUE
    with Ensemble(bundle_of("e", [colour_model(tmp_path / "a.onnx")]), REFERENCE_OPTIONS) as one:
        red, _, blue = one.predict([images[0], b"junk", images[1]], explain=True)
    assert [(m[0][0], m[-1][0]) for m in (red.explanation.map, blue.explanation.map)] == [
        (1, 0),
        (0, 1),
    ]


def test_members_are_read_for_the_first_explanation_only(tmp_path):
    path = colour_model(tmp_path / "a.onnx")
    with Ensemble(bundle_of("e", [path]), REFERENCE_OPTIONS) as ensemble:
        [first] = ensemble.predict(picture(RED), explain=True)
        path.unlink()
        [second] = ensemble.predict(picture(RED), explain=True)
    assert (second.explanation, second.explanation.members) == (first.explanation, ["a"])
