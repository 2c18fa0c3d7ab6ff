"""How much arithmetic the processor can do."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from benchmarks.work import count_operations
from polyvote.engines import ENGINES, ModelSpec
from polyvote.images.preprocessing import Preprocessing
from polyvote.models.graph import Graph
from polyvote.training.quantising.qdq import candidates, observe, quantise
from polyvote.training.quantising.variant import METHODS
from tests.support.models import save_graph

SIDE, WIDTH, LAYERS = 28, 256, 12


def best_rate(plan):
    """Operations a second on the easiest work: wide convolutions that fit the cache."""
    random, nodes, weights, last = np.random.default_rng(0), [], {}, "image"
    for layer in range(LAYERS):
        shape = WIDTH, WIDTH if layer else 3, 3, 3
        weights[f"w{layer}"] = random.normal(0, 0.03, shape).astype(np.float32)
        nodes.append(helper.make_node("Conv", [last, f"w{layer}"], [f"c{layer}"], pads=[1] * 4))
        nodes.append(helper.make_node("Relu", [f"c{layer}"], [last := f"r{layer}"]))
    nodes.append(helper.make_node("Flatten", [last], ["flat"]))
    image = random.normal(size=(1, 3, SIDE, SIDE)).astype(np.float32)
    with tempfile.TemporaryDirectory() as folder:
        path = save_graph(Path(folder, "wide.onnx"), nodes, weights, ("n", 3, SIDE, SIDE))
        work = count_operations(onnx.load(path))
        if plan.precision == "int8":
            graph = Graph(onnx.load(path))
            seen = observe(graph, [node.input[0] for node in candidates(graph)], image)
            onnx.save(quantise(graph, seen, METHODS[0]), path)
        spec = ModelSpec("wide", path, Preprocessing(height=SIDE, width=SIDE))
        run = ENGINES[plan.engine, plan.device].load(spec, plan, max_images=1, streams=plan.workers)
    rates, calls = [], 4 * plan.workers
    with ThreadPoolExecutor(plan.workers) as workers:
        for _ in range(4):
            started = time.perf_counter()
            list(workers.map(run, [[image]] * calls))
            rates.append(calls * work / (time.perf_counter() - started))
    return max(rates)
