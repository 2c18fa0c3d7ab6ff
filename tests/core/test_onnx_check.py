import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from polyvote.common.errors import ModelError
from polyvote.exchange.description import Stated
from polyvote.exchange.onnx_check import adopt_model
from tests.support.models import LABELS, SIDE, colour_model, save_graph

STATED = Stated(labels=LABELS)
POOL = helper.make_node("ReduceMean", ["image"], ["mean"], axes=[2, 3], keepdims=0)


def describe_model(path, stated):
    return adopt_model(path, stated, path.parent, uploaded_as=path.name).member


def test_size_comes_from_the_file_or_from_the_user(tmp_path):
    fixed = describe_model(
        colour_model(tmp_path / "my net (1).onnx", shape=("n", 3, 12, 20)), STATED
    )
    assert (fixed.preprocessing.height, fixed.preprocessing.width) == (12, 20)
    assert (fixed.name, fixed.output) == ("my-net-1", "logits")
    free = colour_model(tmp_path / "free.onnx", shape=("n", 3, "h", "w"))
    assert describe_model(free, Stated(labels=LABELS, size=40)).preprocessing.width == 40


@pytest.mark.parametrize(
    ("ending", "output"), [(["Softmax", "Identity"], "probabilities"), (["LogSoftmax"], "logits")]
)
def test_a_final_softmax_is_recognised(tmp_path, ending, output):
    assert describe_model(colour_model(tmp_path / "a.onnx", then=ending), STATED).output == output


def not_onnx(path):
    path.write_bytes(b"\x80\x04a pickle, say")


def external_weights(path):
    model = onnx.load(colour_model(path))
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)


def external_data_in_a_subgraph(path):
    tensor = numpy_helper.from_array(np.zeros(3, np.float32), "hidden")
    onnx.external_data_helper.set_external_data(tensor, "weights")
    tensor.ClearField("raw_data")
    result = helper.make_tensor_value_info("value", onnx.TensorProto.FLOAT, [3])
    constant = helper.make_node("Constant", [], ["value"], value=tensor)
    branch = helper.make_graph([constant], "branch", [], [result])
    choice = helper.make_node("If", ["yes"], ["bias"], then_branch=branch, else_branch=branch)
    save_graph(
        path, [POOL, choice, helper.make_node("Add", ["mean", "bias"], ["y"])], {"yes": True}
    )


def mixes_the_batch(path):
    save_graph(path, [POOL, helper.make_node("Softmax", ["mean"], ["y"], axis=0)], {})


def wants_a_terabyte(path):
    nodes = [
        POOL,
        helper.make_node("ReduceMean", ["mean"], ["one"]),
        helper.make_node("Expand", ["one", "shape"], ["vast"]),
        helper.make_node("ReduceMax", ["vast"], ["most"]),
        helper.make_node("Add", ["mean", "most"], ["y"]),
    ]
    save_graph(path, nodes, {"shape": np.int64([500_000, 500_000])})


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (not_onnx, "not an ONNX model"),
        (lambda path: path.write_bytes(b""), "not an ONNX model"),
        (external_weights, "external data"),
        (external_data_in_a_subgraph, "external data"),
        (lambda path: colour_model(path, shape=("n", 4, SIDE, SIDE)), "1 or 3 channels"),
        (lambda path: colour_model(path, order=(0, 1)), "has 3 labels"),
        (lambda path: colour_model(path, gain=np.nan), "not finite"),
        (lambda path: colour_model(path, then=["NoSuchOperator"]), "cannot run"),
        (mixes_the_batch, "differently in a batch"),
        (wants_a_terabyte, "cannot run"),
    ],
)
def test_a_model_that_cannot_serve_is_refused_with_the_reason(tmp_path, make, complaint):
    make(tmp_path / "bad.onnx")
    with pytest.raises(ModelError, match=rf"^bad\.onnx .*{complaint}"):
        describe_model(tmp_path / "bad.onnx", STATED)


@pytest.mark.parametrize(
    ("stated", "complaint"),
    [(Stated(), "does not name its classes"), (Stated(labels=LABELS, size=99), "16, not 99")],
)
def test_what_the_user_states_must_fit_the_file(tmp_path, stated, complaint):
    with pytest.raises(ModelError, match=complaint):
        describe_model(colour_model(tmp_path / "a.onnx"), stated)
