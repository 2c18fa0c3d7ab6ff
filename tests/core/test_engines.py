import functools
import json
import math
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import polyvote
from polyvote import Ensemble
from polyvote.common import machine
from polyvote.common.concurrency import CrashError, run_isolated
from polyvote.common.errors import EngineError, InvalidInputError
from polyvote.common.options import EngineOptions
from polyvote.engines import ENGINES, Plan
from polyvote.engines.cpu import CpuEngine
from polyvote.engines.gpu.devices import visible_gpus
from polyvote.engines.pool import MemberPool
from polyvote.engines.selection import benchmark_engines, select_plan
from polyvote.exchange.exports import write_export
from tests.support.models import (
    RED,
    SIDE,
    colour_bundle,
    colour_model,
    expected,
    picture,
    slow_bundle,
    spec_of,
)

needs_no_gpu = pytest.mark.skipif(
    bool(visible_gpus()) or "CUDAExecutionProvider" in onnxruntime.get_available_providers(),
    reason="CUDA may work here",
)

ON_A_GPU = Plan(engine="onnxruntime", device="cuda", precision="fp32", workers=2, threads=1)


class Shortcut(CpuEngine):
    """An engine that is far faster than the real ones, because it skips the convolutions."""

    name = "shortcut"

    def __init__(self, error):
        self.error = error

    def precisions(self):
        return ("fp32",)

    def load(self, spec, plan, **_):
        return lambda inputs: [inputs[0].mean(axis=(2, 3)) + np.float32([self.error, 0, 0])]


@pytest.mark.parametrize(("error", "wins"), [(0, True), (0.5, False), (math.nan, False)])
def test_the_fastest_engine_serves_only_if_it_matches_float32(tmp_path, monkeypatch, error, wins):
    monkeypatch.setitem(ENGINES, ("shortcut", "cpu"), Shortcut(error))
    selection = benchmark_engines(slow_bundle(tmp_path, gains=[1.0]), EngineOptions(), cores=1)
    assert (selection.plan.engine == "shortcut") == wins
    assert ("shortcut fp32 on cpu was rejected" in selection.reason) != wins


NEW_ENGINE = """
from onnx.reference import ReferenceEvaluator

from polyvote.engines.cpu import CpuEngine


class Evaluator(CpuEngine):
    name, packages = "evaluator", ("onnx",)

    def precisions(self):
        return ("fp32",)

    def load(self, spec, plan, **_):
        model = ReferenceEvaluator(spec.load())
        return lambda inputs: model.run(None, dict(zip(model.input_names, inputs)))
"""
PREDICT = """
import json, sys, polyvote
with polyvote.Ensemble.load("export", engine="evaluator") as ensemble:
    [prediction] = ensemble.predict(sys.stdin.buffer.read())
    print(json.dumps([ensemble.runtime.engine, prediction.probabilities]))
"""


def test_a_new_engine_takes_its_own_file_and_an_entry_in_the_table(tmp_path):
    """In a copy of the core, since the process that selects an engine imports the table anew."""
    others = shutil.ignore_patterns("app", "registry", "training")
    core = shutil.copytree(Path(polyvote.__file__).parent, tmp_path / "polyvote", ignore=others)
    (core / "engines" / "evaluator.py").write_text(NEW_ENGINE)
    table = core / "engines" / "__init__.py"
    imported = "from polyvote.engines.evaluator import Evaluator\n"
    table.write_text(imported + table.read_text().replace(" INT8,\n", " INT8, Evaluator(),\n"))
    write_export(colour_bundle(tmp_path, gains=(1, 2)), tmp_path / "export")
    command = sys.executable, "-c", PREDICT
    printed = subprocess.check_output(command, input=picture(RED), cwd=tmp_path)
    assert json.loads(printed) == ["evaluator", pytest.approx(expected(RED, (1, 2)), abs=1e-5)]


def test_an_unknown_engine_is_refused_with_the_names_in_the_table(tmp_path, monkeypatch):
    monkeypatch.setitem(ENGINES, ("shortcut", "cpu"), Shortcut(0))
    with pytest.raises(InvalidInputError, match=r"no engine 'shortkut'; choose .*, shortcut, "):
        Ensemble(colour_bundle(tmp_path), EngineOptions(engine="shortkut"))


def test_a_selection_is_cached_for_the_same_members_only(tmp_path, home):
    bundle, options = colour_bundle(tmp_path), EngineOptions(device="cpu")
    first = select_plan(bundle, options, home)
    [cached] = (home / "cache" / "plans").iterdir()
    cached.write_text(first.model_copy(update={"reason": "cached"}).model_dump_json())
    assert select_plan(bundle, options, home).reason == "cached"
    assert select_plan(colour_bundle(tmp_path, gains=[3]), options, home).reason != "cached"


@needs_no_gpu
def test_cuda_fails_loudly_and_auto_says_why_it_took_the_cpu(tmp_path, home):
    with pytest.raises(EngineError, match="no CUDA support"):
        select_plan(colour_bundle(tmp_path), EngineOptions(device="cuda"), home)
    selection = select_plan(colour_bundle(tmp_path), EngineOptions(), home)
    assert selection.plan.device == "cpu"
    assert "no NVIDIA GPU" in selection.reason


@needs_no_gpu
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_onnx_runtimes_silent_fallback_to_the_cpu_is_caught(tmp_path, monkeypatch):
    monkeypatch.setattr(ENGINES["onnxruntime", "cuda"], "supported_gpus", lambda: [0])
    with pytest.raises(EngineError, match="CUDA did not start"):
        MemberPool(colour_bundle(tmp_path), ON_A_GPU)


@pytest.mark.parametrize(
    ("cores", "members", "workers", "threads"),
    [(2, 6, 2, 1), (2, 1, 1, 2), (8, 6, 8, 1), (16, 3, 4, 4), (7, 2, 7, 1)],
)
def test_a_plan_uses_every_core_and_no_more(cores, members, workers, threads):
    plan = Plan.reference(cores=cores, members=members)
    assert (plan.workers, plan.threads) == (workers, threads)
    assert plan.concurrent_members * plan.threads == cores


@pytest.mark.parametrize(
    ("files", "cores", "memory"),
    [
        ({}, math.inf, math.inf),
        ({"cpu.max": "max 100000", "memory.max": "max"}, math.inf, math.inf),
        ({"cpu.max": "250000 100000", "memory.max": "1024"}, 2.5, 1024),
        ({"pod/cpu.max": "200000 100000", "pod/app/cpu.max": "400000 100000"}, 2, math.inf),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3, math.inf),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf, math.inf),
    ],
)
def test_container_quotas_are_read(tmp_path, files, cores, memory):
    for name, text in (files | {"own": "0::/pod/app"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert machine.cpu_quota(tmp_path, tmp_path / "own") == cores
    assert machine.memory_quota(tmp_path, tmp_path / "own") == memory


@pytest.mark.parametrize(
    ("call", "timeout_s", "complaint"),
    [
        (functools.partial(os._exit, 3), 60, "status 3"),
        (functools.partial(time.sleep, 60), 0.5, "longer than 0.5 s"),
        (functools.partial(bytearray, 2 << 30), 60, "MemoryError"),
    ],
)
def test_isolation_outlives_a_crash_a_hang_and_running_out_of_memory(call, timeout_s, complaint):
    with pytest.raises(CrashError, match=complaint):
        run_isolated(call, timeout_s=timeout_s, max_memory_bytes=1 << 30)


@needs_no_gpu
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_cached_plan_that_no_longer_works_is_replaced(tmp_path, home):
    bundle = colour_bundle(tmp_path)
    selection = select_plan(bundle, EngineOptions(), home)
    [cached] = (home / "cache" / "plans").iterdir()
    cached.write_text(selection.model_copy(update={"plan": ON_A_GPU}).model_dump_json())
    with Ensemble(bundle, EngineOptions(), home) as ensemble:
        assert ensemble.runtime.device == "cpu"


def first_runs_at_once(path):
    sys.setswitchinterval(1e-6)
    plan = Plan.for_cores("openvino", "cpu", "fp32", cores=8, members=8)
    spec, barrier = spec_of(path), threading.Barrier(8)

    def load_and_run(_):
        run = ENGINES["openvino", "cpu"].load(spec, plan, max_images=1, streams=1)
        barrier.wait()
        return run([np.ones((1, 3, SIDE, SIDE), np.float32)])[0].tolist()

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(load_and_run, range(8)))


def test_openvino_does_not_deadlock_when_threads_make_its_first_runs_together(tmp_path):
    call = functools.partial(first_runs_at_once, colour_model(tmp_path / "a.onnx"))
    assert run_isolated(call, timeout_s=20) == [[[1, 1, 1]]] * 8
