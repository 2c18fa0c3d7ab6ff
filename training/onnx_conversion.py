"""From a traced network to an optimised ONNX model, by a short way for the common networks.

Most of the exporter's time goes on tracing a network again, to decompose its operators, and on
trying every rewrite rule at every node. ResNets, ConvNeXts and vision transformers need neither.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import onnx
import onnxscript.optimizer
import torch
from onnx_ir import Model, tensor, to_proto
from onnx_ir.passes import Sequential
from onnx_ir.passes import common as passes
from onnxscript import opset18, rewriter
from onnxscript.rewriter.rules import common as rules
from torch import fx
from torch.export import ExportedProgram

aten = torch.ops.aten
op: Any = opset18

_MOST_CONVERSIONS = 32
_conversions: dict[str, Model] = {}  # without their weights


def _attention(query: Any, key: Any, value: Any) -> Any:
    """The exporter's own works out shapes as it runs, which hides the pattern from the engines."""
    scores = op.MatMul(query, op.Transpose(key, perm=[0, 1, 3, 2]))
    return op.MatMul(op.Softmax(op.Mul(scores, query.shape[-1] ** -0.5), axis=-1), value)


def _batch_norm(
    x: Any,
    scale: Any,
    shift: Any,
    mean: Any,
    variance: Any,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Any:
    return op.BatchNormalization(x, scale, shift, mean, variance, epsilon=eps)


def _global_pool(x: Any, output_size: Sequence[int]) -> Any:
    return op.ReduceMean(x, [-1, -2])


_TRANSLATIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    aten.scaled_dot_product_attention.default: _attention,
    aten.batch_norm.default: _batch_norm,
    aten.adaptive_avg_pool2d.default: _global_pool,
}
_OUT_OF_PLACE = {
    aten.relu_.default: aten.relu.default,
    aten.add_.Tensor: aten.add.Tensor,
    aten.detach_.default: aten.detach.default,
}
# These return a new tensor, and never a view of another.
_MAKES_A_TENSOR = {
    *(aten.conv2d.default, aten.batch_norm.default, aten.lift_fresh_copy.default),
    *_OUT_OF_PLACE,
}
# The exporter has a translation of each.
_BUILT_IN = {
    *(aten.conv2d.default, aten.linear.default, aten.layer_norm.default, aten.dropout.default),
    *(aten.relu.default, aten.gelu.default, aten.max_pool2d.default, aten.mean.dim),
    *(aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.pow.Tensor_Scalar, aten.sqrt.default),
    *(aten.reshape.default, aten.view.default, aten.flatten.using_ints, aten.unflatten.int),
    *(aten.permute.default, aten.transpose.int, aten.expand.default, aten.cat.default),
    *(aten.slice.Tensor, aten.select.int, aten.unbind.int, operator.getitem),
    *(aten.sym_size.int, aten.lift_fresh_copy.default),
}
_RULES = (
    rules.dropout_zero_rule,
    rules.dropout_inference_rule,
    rules.collapse_slice_rule,
    rules.flatten_to_reshape_rule,
    rules.squeeze_reshape_1d_rule,
    rules.materialize_reshape_shape_rule,
    rules.fuse_batchnorm_into_conv_rule,
)


def convert(program: ExportedProgram) -> onnx.ModelProto:
    """Its input is `image`, and its output `logits`. This uses up the program."""
    direct = all(map(_needs_no_decomposition, program.graph.nodes))
    weights: dict[str, Any] = {**program.state_dict, **program.constants}
    # Converting takes seconds, so members that differ only in their weights share it.
    shapes = [str(getattr(node.meta.get("val"), "shape", "")) for node in program.graph.nodes]
    key = repr((program.graph_module.code, shapes, list(weights)))
    shared = _conversions.pop(key) if key in _conversions else _translate(program, direct=direct)
    _conversions[key], model = shared, shared.clone()
    if len(_conversions) > _MOST_CONVERSIONS:
        del _conversions[next(iter(_conversions))]
    for name in weights.keys() & model.graph.initializers.keys():
        model.graph.initializers[name].const_value = tensor(weights[name].numpy(force=True))
    if direct:
        _optimise_briefly(model)
    else:
        onnxscript.optimizer.optimize(model)
    return to_proto(model)


def _needs_no_decomposition(node: fx.Node) -> bool:
    if node.op != "call_function":
        return True
    first: Any = node.args[0] if node.args else None
    if node.target in _OUT_OF_PLACE:  # where nothing else can see the change
        return first.target in _MAKES_A_TENSOR and len(first.users) == 1 and not node.kwargs
    if node.target is aten.scaled_dot_product_attention.default:
        return len(node.args) == 3 and not node.kwargs and first.meta["val"].dim() == 4
    if node.target is aten.batch_norm.default:
        return None not in node.args and not node.args[5]  # by its running statistics
    if node.target is aten.adaptive_avg_pool2d.default:
        return bool(node.args[1] == [1, 1])
    return node.target in _BUILT_IN


def _translate(program: ExportedProgram, *, direct: bool) -> Model:
    if direct:
        for node in program.graph.nodes:
            node.target = _OUT_OF_PLACE.get(node.target, node.target)
        # The exporter has no option for this.
        program.run_decompositions = lambda *_: program
    converted = torch.onnx.export(
        program,
        input_names=["image"],
        output_names=["logits"],
        opset_version=op.version,
        custom_translation_table=_TRANSLATIONS if direct else None,
        optimize=False,  # that folds the weights together
        verbose=False,
    )
    assert converted is not None
    for name, value in converted.model.graph.initializers.items():
        if name in program.state_dict or name in program.constants:
            value.const_value = None
    return converted.model


def _optimise_briefly(model: Model) -> None:
    """What `onnxscript.optimizer.optimize` does, with only the rules that these networks need."""
    onnxscript.optimizer.inline(model)
    onnxscript.optimizer.fold_constants(model, onnx_shape_inference=True)
    onnxscript.optimizer.remove_unused_nodes(model)
    rewriter.rewrite(model, _RULES)
    onnxscript.optimizer.fold_constants(model)
    Sequential(
        passes.RemoveUnusedNodesPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.DeduplicateInitializersPass(),
        passes.OutputFixPass(),
        passes.NameFixPass(),
    )(model)
