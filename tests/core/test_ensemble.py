import json
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
from onnx import helper

import polyvote
from polyvote.common.errors import DamagedFileError, InvalidInputError, NotFoundError
from polyvote.engines.selection import REFERENCE_OPTIONS
from polyvote.exchange.exports import write_export
from polyvote.models.manifest import Bundle, Manifest
from tests.support.models import (
    BLUE,
    GREEN,
    RED,
    bundle_of,
    colour_bundle,
    colour_model,
    expected,
    member_of,
    picture,
    save_graph,
)
from tests.support.server import wait_for

EXACT = {"engine": "onnxruntime", "device": "cpu", "precision": "fp32"}


@pytest.fixture
def exported(tmp_path):
    write_export(colour_bundle(tmp_path), tmp_path / "export")
    return tmp_path / "export"


@pytest.fixture
def ensemble(exported):
    with polyvote.Ensemble.load(exported, **EXACT) as loaded:
        yield loaded


def test_bytes_paths_and_arrays_get_the_answer_worked_out_by_hand(ensemble, tmp_path):
    data, path = picture((200, 150, 20)), tmp_path / "a.png"
    path.write_bytes(data)
    answers = ensemble.predict([data, path, str(path), polyvote.read_image(data)])
    for answer in answers:
        assert answer.probabilities == pytest.approx(expected((200, 150, 20), (1, 2)), abs=1e-5)
        assert (answer.label, answer.agreement) == ("red", 1)
        assert [vote.member for vote in answer.votes] == ["g1.0", "g2.0"]
    assert [answer.filename for answer in answers] == ["0", str(path), str(path), "3"]


def test_a_single_image_needs_no_list(ensemble):
    data = picture(BLUE)
    for image in (data, polyvote.read_image(data)):
        assert [answer.label for answer in ensemble.predict(image)] == ["blue"]


def test_bad_images_keep_their_positions_and_harm_no_other(ensemble, tmp_path):
    images = [b"", picture(RED), tmp_path / "absent.png", np.zeros((4, 4)), picture(GREEN)]
    told = [
        getattr(answer, "label", None) or answer.error.code for answer in ensemble.predict(images)
    ]
    assert told == ["empty", "red", "unreadable", "unsupported", "green"]


@pytest.mark.parametrize(("cores", "members"), [(1, 1), (2, 3), (4, 2), (3, 5)])
def test_every_layout_keeps_a_long_stream_in_order(tmp_path, cores, members):
    gains = range(1, members + 1)
    write_export(colour_bundle(tmp_path, gains=gains), tmp_path / "export")
    colours = np.random.default_rng(0).integers(256, size=(301, 3))
    with polyvote.Ensemble.load(tmp_path / "export", cores=cores, **EXACT) as ensemble:
        answers = ensemble.predict(picture(colour) for colour in colours)
    for colour, answer in zip(colours, answers, strict=True):
        assert answer.probabilities == pytest.approx(expected(colour, gains), abs=1e-4)


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
def test_threads_share_an_ensemble(exported, engine):
    ensemble = polyvote.Ensemble.load(exported, engine=engine, precision="fp32")
    colours = np.random.default_rng(0).integers(256, size=(60, 3))
    with ensemble, ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda colour: ensemble.predict(picture(colour))[0], colours))
    assert ensemble.runtime.engine == engine
    for colour, answer in zip(colours, answers, strict=True):
        assert answer.probabilities == pytest.approx(expected(colour, (1, 2)), abs=1e-4)


def test_members_are_fused_by_label_name_whatever_their_size_and_output(tmp_path):
    free = ("n", 3, "h", "w")
    plain = colour_model(tmp_path / "plain.onnx")
    turned = colour_model(tmp_path / "turned.onnx", order=(2, 0, 1), then=["Softmax"], shape=free)
    members = [
        member_of(plain),
        member_of(turned, labels=("blue", "red", "green"), side=40, output="probabilities"),
    ]
    files = {member.sha256: path for member, path in zip(members, (plain, turned), strict=True)}
    with polyvote.Ensemble(Bundle(Manifest.of("mixed", members), files), REFERENCE_OPTIONS) as both:
        [answer] = both.predict([picture(GREEN)])
    assert answer.probabilities == pytest.approx(expected(GREEN), abs=1e-5)
    assert answer.agreement == 1


def test_members_with_other_labels_are_refused(tmp_path):
    path = colour_model(tmp_path / "a.onnx")
    with pytest.raises(InvalidInputError, match="'blue', 'grey'"):
        Manifest.of("odd", [member_of(path), member_of(path, labels=("red", "green", "grey"))])


def test_top_k_lists_the_likeliest_first(ensemble):
    [answer] = ensemble.predict([picture((10, 120, 250))], top_k=2)
    assert list(answer.probabilities) == ["blue", "green"]


def test_an_output_that_is_not_finite_is_an_error_for_that_image_only(tmp_path):
    path = colour_model(tmp_path / "root.onnx", then=["Sqrt"])
    with polyvote.Ensemble(bundle_of("root", [path]), REFERENCE_OPTIONS) as ensemble:
        dark, bright = ensemble.predict([picture((0, 0, 0)), picture((255, 200, 200))])
    assert (dark.error.code, bright.label) == ("inference_failed", "red")


def test_an_image_that_makes_a_member_fail_takes_no_other_with_it(tmp_path):
    # Looks each channel's mean up in a table that ends below the value of white.
    nodes = [
        helper.make_node("ReduceMean", ["image"], ["mean"], axes=[2, 3], keepdims=0),
        helper.make_node("Cast", ["mean"], ["index"], to=7),
        helper.make_node("Gather", ["table", "index"], ["logits"]),
    ]
    path = save_graph(tmp_path / "table.onnx", nodes, {"table": np.float32([0, 5])})
    with polyvote.Ensemble(bundle_of("table", [path]), REFERENCE_OPTIONS) as ensemble:
        white, reddish = ensemble.predict([picture((255, 255, 255)), picture((200, 120, 120))])
    assert (white.error.code, reddish.label) == ("inference_failed", "red")


def test_a_damaged_member_is_named(exported):
    path = exported / "members" / "g2.0.onnx"
    path.write_bytes(path.read_bytes()[:-1] + b"\xff")
    with pytest.raises(DamagedFileError, match=r"member g2\.0 is damaged"):
        polyvote.Ensemble.load(exported)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda manifest: manifest.update(format_version=2, novelty=1), "newer release"),
        (lambda manifest: manifest["members"][0].update(name="../../x"), r"members\.0\.name"),
        (lambda manifest: manifest["fusion"].update(ranking=[0, 5]), "each member once"),
    ],
)
def test_a_manifest_that_cannot_be_trusted_is_refused(exported, change, complaint):
    manifest = json.loads((exported / "manifest.json").read_text())
    change(manifest)
    (exported / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(InvalidInputError, match=complaint):
        polyvote.Ensemble.load(exported)


def test_a_folder_that_is_no_export_is_refused(tmp_path):
    with pytest.raises(NotFoundError, match=r"manifest\.json"):
        polyvote.Ensemble.load(tmp_path)


def test_results_and_the_ensemble_print_readably_and_users_text_stays_text(tmp_path):
    member = member_of(path := colour_model(tmp_path / "a.onnx"), ("<b>red", "green", "blue"))
    bundle = Bundle(Manifest.of("colours", [member]), {member.sha256: path})
    with polyvote.Ensemble(bundle, REFERENCE_OPTIONS) as ensemble:
        good, bad = results = ensemble.predict([picture(RED), tmp_path / "<b>.png"], preview=True)
    share = expected(RED)["red"]
    assert repr(good) == f"<Prediction '0': '<b>red' at {share:.1%}, 1 of 1 votes, needs review>"
    assert repr(bad).endswith("<b>.png': unreadable: the file is missing>")
    assert "1 member(s), 3 labels, mean fusion, onnxruntime fp32 on cpu" in repr(ensemble)
    for shown in (good, bad, results, ensemble):
        assert "&lt;b&gt;" in shown._repr_html_()
        assert "<b>" not in shown._repr_html_()


def test_no_thread_outlives_an_ensemble_or_a_failed_call(exported):
    before = set(threading.enumerate())
    for _ in range(3):
        polyvote.Ensemble.load(exported, **EXACT).predict([picture(RED)] * 3)
    with polyvote.Ensemble.load(exported, **EXACT) as ensemble:
        images = [picture(RED)] * 300
        # These keep their tracebacks, as a notebook does.
        with pytest.raises(TypeError, match="not int") as _raised:
            ensemble.predict([*images, 1, *images])
        ensemble.explain = Mock(side_effect=KeyboardInterrupt)
        with pytest.raises(KeyboardInterrupt) as _interrupted:
            ensemble.predict(images * 5, explain=True)
    wait_for(lambda: set(threading.enumerate()) <= before, timeout_s=10)
