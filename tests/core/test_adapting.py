"""Classifiers as exporters write them. Each names the strongest of red, green and blue."""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from polyvote import Ensemble
from polyvote.common.errors import ModelError
from polyvote.common.options import EngineOptions
from polyvote.engines.selection import REFERENCE_OPTIONS
from polyvote.exchange import onnx_check
from polyvote.exchange.description import Stated
from polyvote.exchange.importing import gather
from tests.support.models import BLUE, GREEN, LABELS, RED, expected, picture

DULL_RED = 130, 120, 120  # blue, once ImageNet's mean and deviation have been applied
STATED = Stated(labels=LABELS)
ULTRALYTICS = {"author": "Ultralytics", "imgsz": "[8, 8]", "names": str(dict(enumerate(LABELS)))}
BGR = {"Image.BitmapPixelFormat": "Bgr8", "Image.NominalPixelRange": "NominalRange_0_255"}


@pytest.fixture(autouse=True)
def _in_this_process(monkeypatch):
    monkeypatch.setattr(onnx_check, "run_isolated", lambda call, **_: call())


def exported(
    folder,
    shape=("n", 3, 8, 8),
    *,
    kind=TensorProto.FLOAT,
    weights=np.eye(3),  # noqa: B008
    bias=0,
    flat=None,
    then=(),
    outputs=("scores",),
    notes=None,
    source="image",
):
    steps = [("Cast", [], {"to": TensorProto.FLOAT})]
    steps += [("Transpose", [], {"perm": [0, 3, 1, 2]})] * (shape[-1] == 3)
    steps += [("GlobalAveragePool", [], {})]
    steps += [("Reshape", ["flat"], {})] * bool(flat) + [
        ("Flatten", [], {"axis": -1 if flat else 1})
    ]
    steps += [("Gemm", ["weights", "bias"], {}), *((op, [], {}) for op in then)]
    names = [source, *(f"t{n}" for n in range(len(steps) - 1)), "scores"]
    names[len(steps) - len(then) - 1] = "features"
    nodes = [
        helper.make_node(op, [names[n], *more], [names[n + 1]], **options)
        for n, (op, more, options) in enumerate(steps)
    ]
    nodes.append(helper.make_node("ArgMax", ["scores"], ["label"], axis=1))
    constants = {"weights": np.float32(weights), "bias": np.float32([bias]).ravel()}
    constants |= {"flat": np.int64(flat)} if flat else {}
    graph = helper.make_graph(
        nodes,
        "exported",
        [helper.make_tensor_value_info(source, kind, shape)],
        list(map(helper.make_empty_tensor_value_info, outputs)),
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    helper.set_model_props(model, notes or {})
    onnx.save(model, path := folder / "model.onnx")
    return path


def imported(path, stated=STATED, labelled=(), notes=None):
    note = (notes if notes is not None else []).append
    return gather("brought", [path], stated, None, path.parent, note, labelled)


def answers(bundle, colours=(RED, GREEN, BLUE), options=REFERENCE_OPTIONS):
    with Ensemble(bundle, options) as ensemble:
        return ensemble.predict([picture(colour) for colour in colours])


def softmax_of(values):
    return dict(zip(LABELS, np.exp(values) / np.exp(values).sum(), strict=True))


@pytest.mark.parametrize(
    "form",
    [
        {"kind": TensorProto.FLOAT16},
        {"kind": TensorProto.DOUBLE},
        {"shape": (1, 3, 8, 8), "flat": [1, -1]},
        {"shape": (4, 3, 8, 8), "flat": [4, 3]},
        {"shape": (1, 3, 8, 8), "flat": [3], "then": ["Softmax"]},
        {"shape": (2, 3, 8, 8), "flat": [1, 2, 3]},
        {"outputs": ("label", "scores"), "then": ["Softmax"]},
        {"outputs": ("features", "scores"), "weights": np.eye(3), "bias": 5},
        {"then": ["Sigmoid", "Identity"]},
    ],
    ids=str,
)
def test_an_adapted_model_answers_as_the_plain_one(tmp_path, form):
    notes = []
    bundle = imported(exported(tmp_path, **form), notes=notes)
    for answer, colour in zip(answers(bundle), (RED, GREEN, BLUE), strict=True):
        assert answer.probabilities == pytest.approx(expected(colour), abs=1e-3)
    assert "Assumed pixels with ImageNet's" in notes[0]
    assert "checked against the original" in notes[1]


def test_a_model_in_the_members_own_form_is_stored_as_it_came(tmp_path):
    assert list(imported(path := exported(tmp_path)).files.values()) == [path]


@pytest.mark.parametrize(
    ("form", "stated", "gain"),
    [
        ({"shape": ("n", "h", "w", 3), "weights": np.eye(3) / 20}, STATED, 1 / 20),
        (
            {"shape": (1, 8, 8, 3), "kind": TensorProto.UINT8, "weights": np.eye(3) / 9},
            STATED,
            1 / 9,
        ),
        ({"weights": np.eye(3)[::-1] / 20, "notes": BGR}, STATED, 1 / 20),
        ({"weights": np.eye(3)[::-1]}, Stated(labels=LABELS, mean=[0], std=[1], bgr=True), 1 / 255),
        ({"shape": ("n", 3, "h", "w"), "notes": ULTRALYTICS}, Stated(), 1 / 255),
    ],
)
@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
def test_pixels_arrive_as_the_model_wants_them(tmp_path, monkeypatch, form, stated, gain, engine):
    monkeypatch.setattr("polyvote.engines.selection.run_isolated", lambda call, **_: call())
    bundle = imported(exported(tmp_path, **form), stated)
    [answer] = answers(bundle, [DULL_RED], EngineOptions("cpu", "fp32", engine, cores=1))
    assert answer.probabilities == pytest.approx(softmax_of(gain * np.array(DULL_RED)), abs=1e-4)


def test_a_grey_model_gets_the_luminance(tmp_path):
    path = exported(tmp_path, ("n", 1, 8, 8), weights=[[1, 0, -1]])
    [answer] = answers(imported(path, Stated(labels=LABELS, mean=[0], std=[1])), [RED])
    grey = np.dot(RED, [0.299, 0.587, 0.114]) / 255
    assert answer.probabilities == pytest.approx(softmax_of([grey, 0, -grey]), abs=1e-4)


@pytest.mark.parametrize("then", [["Sigmoid"], ["Sigmoid", "Clip"], []])
def test_one_output_is_the_chance_of_the_second_label(tmp_path, then):
    path = exported(tmp_path, weights=[[-1], [1], [0]], then=then)
    [answer] = answers(imported(path, Stated(labels=("no", "yes"), mean=[0], std=[1])), [GREEN])
    assert answer.probabilities["yes"] == pytest.approx(1 / (1 + np.exp(-190 / 255)), abs=1e-4)


def test_optimums_files_beside_the_model_are_obeyed(tmp_path):
    processor = {"do_normalize": True, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    processor |= {"size": {"shortest_edge": 16}, "do_center_crop": True, "crop_size": 12}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    (tmp_path / "config.json").write_text('{"id2label": {"2": "blue", "0": "red", "1": "green"}}')
    bundle = imported(exported(tmp_path, ("n", 3, "h", "w"), source="pixel_values"), Stated())
    preprocessing = bundle.manifest.members[0].preprocessing
    assert (preprocessing.height, preprocessing.crop_share) == (12, 0.75)
    assert answers(bundle, [DULL_RED])[0].label == "red"


@pytest.mark.parametrize(
    ("notes", "stated", "complaint"),
    [
        (ULTRALYTICS, Stated(labels=LABELS[::-1]), r"has the labels \['red', 'green', 'blue'\]"),
        (ULTRALYTICS, Stated(mean=[0.5]), "its mean is 0,0,0"),
        (ULTRALYTICS, Stated(bgr=True), "takes RGB"),
        (ULTRALYTICS | {"task": "detect"}, Stated(), "only classifiers"),
        (ULTRALYTICS | {"imgsz": "["}, Stated(), "cannot be read"),
    ],
)
def test_a_conflict_with_the_metadata_is_refused(tmp_path, notes, stated, complaint):
    with pytest.raises(ModelError, match=complaint):
        imported(exported(tmp_path, notes=notes), stated)


@pytest.mark.parametrize("location", ["weights", "../weights", "link", "missing", "{outside}"])
def test_external_data_is_read_only_from_the_models_own_folder(tmp_path, location):
    (folder := tmp_path / "own").mkdir()
    model = onnx.load(path := exported(folder))
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    (folder / "weights").copy(tmp_path / "weights")
    (folder / "link").symlink_to(tmp_path / "weights")
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location.format(outside=tmp_path / "weights")
    path.write_bytes(model.SerializeToString())
    if location != "weights":
        with pytest.raises(ModelError, match="in its own folder"):
            imported(path)
        return
    bundle = imported(path)
    (folder / "weights").unlink()
    assert answers(bundle)[0].probabilities == pytest.approx(expected(RED), abs=1e-4)


def test_labelled_images_find_the_scaling_and_the_order(tmp_path):
    # Its bias undoes Caffe's mean, so no other scaling gets dull colours right.
    path = exported(tmp_path, weights=np.eye(3)[::-1], bias=[123.68, 116.779, 103.939])
    colours = [np.roll([124, 120, 120], shift) for shift in range(3)]
    for label, colour in zip(LABELS, colours, strict=True):
        (tmp_path / f"{label}.png").write_bytes(picture(colour))
    labelled, notes = [(tmp_path / f"{label}.png", label) for label in LABELS], []
    bundle = imported(path, labelled=labelled, notes=notes)
    assert "BGR pixels from 0 to 255, less Caffe's mean: 3 of 3" in notes[0]
    assert [answer.label for answer in answers(bundle, colours)] == list(LABELS)


def test_labels_come_from_a_file_and_the_assumptions_are_printed(cli, tmp_path):
    (labels := tmp_path / "labels.txt").write_text("\ufeff0 red\r\n1 green\r\n2 blue\r\n\r\n")
    printed = cli("import", "k", exported(tmp_path, ("n", 8, 8, 3)), "--labels", labels, "--json")
    assert printed.json()["labels"] == list(LABELS)
    assert "model.onnx: Assumed pixels from 0 to 255" in printed.err
