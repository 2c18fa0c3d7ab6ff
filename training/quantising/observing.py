"""The values that a network's tensors take on real images."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from polyvote.common.arrays import Floats
from polyvote.common.errors import EngineError
from polyvote.common.machine import usable_cores
from polyvote.engines.onnx_runtime import library
from polyvote.models.graph import Graph


@dataclass(frozen=True)
class Seen:
    """Each has an entry for each channel."""

    low: Floats
    high: Floats
    mean: Floats

    @property
    def reach(self) -> Floats:
        return np.maximum(self.high, -self.low)

    def scaled(self, factors: Floats) -> Self:
        return type(self)(self.low * factors, self.high * factors, self.mean * factors)


def observe(graph: Graph, tensors: Iterable[str], inputs: Sequence[Floats]) -> dict[str, Seen]:
    """Run each of `inputs`, [3, height, width], and watch those tensors that are feature maps."""
    onnxruntime = library()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = usable_cores(), 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    names = sorted(set(tensors) - {graph.inputs[0].name, *graph.outputs})
    model = graph.to_model(shown=names).SerializeToString()
    try:
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise EngineError(f"a member cannot be taken apart ({str(error)[:200]})") from error
    rows: dict[str, list[tuple[Floats, ...]]] = {}
    for image in inputs if names else ():
        values = session.run(names, {graph.inputs[0].name: image[None]})
        for name, value in zip(names, values, strict=True):
            if value.ndim == 4 and value.dtype == np.float32:
                flat = value.reshape(value.shape[1], -1)
                rows.setdefault(name, []).append((flat.min(1), flat.max(1), flat.mean(1)))
    stacks = {name: np.stack(found, axis=1) for name, found in rows.items()}
    return {
        n: Seen(s[0].min(axis=0), s[1].max(axis=0), s[2].mean(axis=0)) for n, s in stacks.items()
    }
