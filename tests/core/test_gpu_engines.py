"""The GPU engines' padding, binding, sharding and failures, with the CPU standing in for a GPU."""

import collections
import contextlib
import dataclasses
import itertools
import os
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper

from polyvote import Ensemble
from polyvote.common.errors import EngineError, LoadError
from polyvote.common.options import EngineOptions
from polyvote.engines import ENGINES, ModelSpec, Plan, validation
from polyvote.engines.gpu import tensorrt
from polyvote.engines.gpu.devices import Gpu
from polyvote.engines.gpu.engine import BATCH_SIZES, ReadWriteLock, _PaddedSession
from polyvote.engines.gpu.onnx_runtime import OnnxRuntimeGpu, OnnxRuntimeSession
from polyvote.engines.gpu.pytorch import CompiledPyTorch
from polyvote.engines.onnx_runtime import open_session
from polyvote.engines.pool import MemberPool
from polyvote.engines.selection import benchmark_engines
from polyvote.engines.validation import predict_members
from polyvote.ensembling.early_exit import EarlyExit
from polyvote.models.manifest import Bundle, Manifest
from tests.support.models import colour_model, member_of, residual_model, save_graph, slow_bundle

PIXELS = np.random.default_rng(0).integers(256, size=(100, 1, 1, 3), dtype=np.uint8)
REFERENCE = Plan.reference(cores=1, members=1)
CPU, CUDA, TENSORRT = (f"{name}ExecutionProvider" for name in ("CPU", "CUDA", "Tensorrt"))
V100, T4 = Gpu("Tesla V100", (7, 0)), Gpu("Tesla T4", (7, 5))
H100, B200 = Gpu("NVIDIA H100", (9, 0)), Gpu("NVIDIA B200", (10, 0))
NO_KERNEL = "no kernel image is available for execution on the device"


class SmallGpus(OnnxRuntimeGpu):
    """Each GPU has room for so many members times images. It records what it is asked to do."""

    def __init__(self, room=np.inf, message="CUDA failure 2: out of memory"):
        super().__init__("cpu")
        self.name, self.automatic = "bound", True
        self.room, self.message, self.opened, self.uploads = room, message, {}, []

    def open_device(self, specs, sizes, plan, device_id):
        if len(specs) * sizes[-1] > self.room:
            raise RuntimeError(self.message)
        self.opened[device_id] = [spec.name.split()[-1] for spec in specs], sizes[-1]
        session = super().open_device(specs, sizes, plan, device_id)
        upload = session.upload

        def recording(buffer_id, size, pixels):
            self.uploads.append((device_id, size, {each.dtype.name for each in pixels.values()}))
            upload(buffer_id, size, pixels)

        session.upload = recording
        return session


@pytest.fixture
def bundle(tmp_path):
    """Three members of two input sizes, one of which orders its labels differently."""
    odd = colour_model(tmp_path / "odd.onnx", 2, order=(2, 1, 0), shape=("n", 3, 8, 8))
    paths = [residual_model(tmp_path / "a.onnx", 0), odd, residual_model(tmp_path / "b.onnx", 1)]
    members = [
        member_of(paths[0]),
        member_of(odd, ("blue", "green", "red"), 8),
        member_of(paths[2]),
    ]
    files = {member.sha256: path for member, path in zip(members, paths, strict=True)}
    return Bundle(Manifest.of("mixed", members), files)


def plan_for(monkeypatch, engine, gpus=1, precision="fp32"):
    monkeypatch.setitem(ENGINES, (engine.name, "cpu"), engine)
    return Plan(engine=engine.name, device="cpu", precision=precision, workers=2 * gpus, threads=1)


@given(st.integers(1, 600), st.integers(1, len(BATCH_SIZES)))
def test_chunks_cover_a_batch_with_little_padding(images, count):
    sizes = BATCH_SIZES[:count]
    chunks = [range(images)[chunk] for chunk in _PaddedSession([], sizes).split_batch(images, 1)]
    assert [index for chunk in chunks for index in chunk] == list(range(images))
    padded = sum(min(size for size in sizes if size >= len(chunk)) for chunk in chunks)
    assert padded <= max(images + 7, images / 0.6)


@pytest.mark.parametrize(("images", "sizes"), [(1, [1]), (5, [8]), (100, [8, 32, 64])])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 3e-3)])
def test_padding_changes_no_answer_and_each_chunk_is_uploaded_once(
    bundle, monkeypatch, images, sizes, precision, tolerance
):
    plan = plan_for(monkeypatch, engine := SmallGpus(), precision=precision)
    found, exact = (predict_members(bundle, each, PIXELS[:images]) for each in (plan, REFERENCE))
    assert found == pytest.approx(exact, abs=tolerance)
    assert (abs(found - exact).max() > 1e-5) == (precision == "fp16")
    assert sorted(engine.uploads) == [(0, size, {"uint8"}) for size in sizes]


@pytest.mark.parametrize(
    ("room", "gpus", "opened"),
    [
        (100, 1, {0: (["a", "odd", "b"], 32)}),
        (200, 2, dict.fromkeys([0, 1], (["a", "odd", "b"], 64))),
        (2, 2, {0: (["a", "b"], 1), 1: (["odd"], 1)}),
    ],
)
def test_short_of_memory_batches_shrink_and_then_members_are_sharded(
    bundle, monkeypatch, room, gpus, opened
):
    plan = plan_for(monkeypatch, engine := SmallGpus(room), gpus)
    exact = predict_members(bundle, REFERENCE, PIXELS)
    with contextlib.closing(MemberPool(bundle, plan)) as pool, ThreadPoolExecutor(6) as callers:
        batches = [[pool.prepare(x) for x in PIXELS[start : start + 10]] for start in range(90)]
        for start, found in enumerate(callers.map(pool.run, batches)):
            assert found.probabilities == pytest.approx(exact[:, start : start + 10], abs=1e-5)
    assert engine.opened == opened
    assert {device_id for device_id, *_ in engine.uploads} == set(opened)


def test_members_that_never_fit_are_refused_and_leave_no_thread(bundle, monkeypatch):
    with pytest.raises(LoadError, match="do not fit in the memory of 2 GPU"):
        MemberPool(bundle, plan_for(monkeypatch, SmallGpus(room=1), gpus=2))
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("gpu")]


def test_undecided_images_go_on_in_smaller_batches(bundle, monkeypatch):
    early_exit = EarlyExit(order=(1, 0, 2), leads=(0.2, 0.2))
    manifest = bundle.manifest.model_copy(update={"early_exit": early_exit})
    bundle = dataclasses.replace(bundle, manifest=manifest)
    plan = plan_for(monkeypatch, engine := SmallGpus())
    with contextlib.closing(MemberPool(bundle, plan)) as pool:
        found = pool.run([pool.prepare(x) for x in PIXELS[:64]], "adaptive").probabilities
    assert found == pytest.approx(
        early_exit.replay(predict_members(bundle, REFERENCE, PIXELS[:64])), abs=1e-5
    )
    first, *later = (size for _, size, _ in engine.uploads)
    assert max(later) < first == 64


def test_auto_passes_over_an_engine_that_cannot_load(tmp_path, monkeypatch):
    plan_for(monkeypatch, SmallGpus(room=0))
    selection = benchmark_engines(slow_bundle(tmp_path), EngineOptions(device="cpu"), cores=1)
    assert (selection.plan.engine != "bound", selection.cacheable) == (True, False)
    assert "do not fit" in selection.reason


@pytest.mark.parametrize(
    "message",
    [
        "CUBLAS failure 3: the resource allocation failed ; GPU=0",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "Failed to allocate memory for requested buffer of size 205520896",
    ],
)
def test_each_library_is_understood_when_memory_runs_out(bundle, monkeypatch, message):
    plan = plan_for(monkeypatch, engine := SmallGpus(room=24, message=message))
    MemberPool(bundle, plan).close()
    assert engine.opened == {0: (["a", "odd", "b"], 8)}


@pytest.fixture
def sensitive_stem(tmp_path):
    """A member whose stem finds the small difference of two large numbers, which fp16 loses."""
    weights = {
        "stem": np.eye(3, dtype="f")[..., None, None],
        "up": np.float32([4000.9, 4000, 3999.1]),
        "down": np.float32(4000),
        "mix": 0.9 * np.eye(3, dtype="f"),
    }
    nodes = [
        helper.make_node("Conv", ["image", "stem", "up"], ["raised"]),
        helper.make_node("MaxPool", ["raised"], ["largest"], kernel_shape=[2, 2]),
        helper.make_node("Sub", ["largest", "down"], ["features"]),
        helper.make_node("GlobalAveragePool", ["features"], ["pooled"]),
        helper.make_node("Flatten", ["pooled"], ["flat"]),
        helper.make_node("MatMul", ["flat", "mix"], ["logits"]),
    ]
    member = member_of(path := save_graph(tmp_path / "sensitive.onnx", nodes, weights))
    return Bundle(Manifest.of("sensitive", [member]), {member.sha256: path})


@pytest.mark.parametrize("name", ["onnxruntime", "torch"])
def test_fp16_leaves_the_stem_in_float32(sensitive_stem, monkeypatch, name):
    engine = SmallGpus()
    if name == "torch":
        torch = pytest.importorskip("torch")
        monkeypatch.setattr(torch, "compile", lambda function, **_: function)  # it takes long
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
        engine = ENGINES["torch", "cpu"]
    found = predict_members(
        sensitive_stem, plan_for(monkeypatch, engine, precision="fp16"), PIXELS[:8]
    )
    assert 1e-6 < abs(found - predict_members(sensitive_stem, REFERENCE, PIXELS[:8])).max() < 2e-3
    assert name != "torch" or not torch.backends.cudnn.allow_tf32


def test_no_member_runs_on_a_stream_for_uploads(monkeypatch):
    torch = pytest.importorskip("torch")
    from polyvote.engines.torch_backend import session

    drawn = collections.defaultdict(itertools.count)

    @dataclasses.dataclass(unsafe_hash=True)
    class Stream:
        """As c10/cuda/CUDAStream.h describes: 32 for each priority, handed out round-robin."""

        priority: int = 0
        index: int = 0

        def __post_init__(self):
            self.index = next(drawn[self.priority]) % 32

    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    versions = [
        (session._reserve_member_streams(), session._io_streams(torch.cuda)) for _ in range(8)
    ]
    streams = [stream for members, others in versions for stream in (*members, *others)]
    assert len(set(streams)) == len(streams) == 8 * 6
    with pytest.raises(EngineError, match="too many versions"):
        session._reserve_member_streams()


class FakeCuda:
    """Records each model and the providers that are asked for, and then opens it on the CPU."""

    def __init__(self, monkeypatch):
        self.gpus, self.failures, self.opened = [T4, H100], {}, []
        self.allows_graphs, self.tensorrt_version = True, 101601
        place, module = onnxruntime.OrtValue.ortvalue_from_numpy, "polyvote.engines.gpu"
        bind = onnxruntime.IOBinding.bind_output
        monkeypatch.setattr(onnxruntime.OrtValue, "ortvalue_from_numpy", lambda x, *_: place(x))
        monkeypatch.setattr(onnxruntime.IOBinding, "bind_output", lambda io, x, *_: bind(io, x))
        monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
        monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])
        for user in ("engine", "tensorrt"):
            monkeypatch.setattr(f"{module}.{user}.visible_gpus", lambda: self.gpus)
        monkeypatch.setattr(f"{module}.onnx_runtime.open_session", self.open_session)
        monkeypatch.setattr(f"{module}.tensorrt.load_tensorrt", lambda: self.tensorrt_version)
        monkeypatch.delitem(ENGINES, ("torch", "cuda"))
        for engine in (OnnxRuntimeGpu("cuda"), tensorrt.TensorRt("cuda")):
            monkeypatch.setitem(ENGINES, (engine.name, "cuda"), engine)

    def open_session(self, model, providers, threads):
        self.opened.append((model, providers))
        options = providers[0][1]
        if options.get("enable_cuda_graph") and not self.allows_graphs:
            raise RuntimeError("This session cannot use the graph capture feature")
        session = open_session(model, [CPU])
        session.get_providers = lambda: [name for name, _ in providers]
        if failure := self.failures.get(self.gpus[options["device_id"]]):
            session.run = session.run_with_iobinding = Mock(side_effect=RuntimeError(failure))
        return session

    def open_member(self, spec, name, precision, device_id=0, sizes=(1,)):
        """The model and the providers of each of the member's sessions."""
        engine = ENGINES[name, "cuda"]
        (plan,) = engine.plans(precision, cores=1, members=1)
        self.opened.clear()
        engine.open_device([spec], sizes, plan, device_id)
        return self.opened[1:]  # after the one that normalises


@pytest.fixture
def cuda(monkeypatch):
    return FakeCuda(monkeypatch)


@pytest.fixture
def spec(bundle, tmp_path):
    member = bundle.manifest.members[0]
    return ModelSpec(
        "member a", bundle.files[member.sha256], member.preprocessing, 3, cache=tmp_path / "cache"
    )


@pytest.mark.parametrize(
    ("gpu", "failure", "named"),
    [
        (B200, NO_KERNEL, "NVIDIA B200 (compute capability 10.0)"),
        (V100, "CUBLAS failure 1", "Tesla V100 (compute capability 7.0)"),
    ],
)
def test_a_gpu_without_kernels_is_named_and_auto_uses_the_cpu(
    bundle, cuda, monkeypatch, gpu, failure, named
):
    cuda.gpus, cuda.failures = [gpu], {gpu: failure}
    cause = f"the installed ONNX Runtime has no kernels for {named}"
    selection = benchmark_engines(bundle, EngineOptions(engine="onnxruntime"), cores=1)
    assert (selection.plan.device, selection.cacheable) == ("cpu", True)
    assert cause in selection.reason
    with pytest.raises(EngineError, match=re.escape(cause)):
        benchmark_engines(bundle, EngineOptions(device="cuda"), cores=1)
    monkeypatch.setattr(validation, "run_isolated", lambda call, **_: call())
    assert [finding.problem for finding in validation.diagnose("cuda")] == [cause, cause]


def test_a_gpu_that_is_only_busy_is_tried_again(bundle, cuda):
    cuda.gpus, cuda.failures = [T4], {T4: "CUDA failure 46: devices are busy or unavailable"}
    selection = benchmark_engines(bundle, EngineOptions(engine="onnxruntime"), cores=1)
    assert (selection.plan.device, selection.cacheable) == ("cpu", False)
    assert "busy" in selection.reason


def test_an_unsupported_gpu_is_left_out_and_the_others_serve(bundle, cuda):
    cuda.gpus, cuda.failures = [V100, H100], {V100: NO_KERNEL}
    (plan,) = ENGINES["onnxruntime", "cuda"].plans("fp32", cores=1, members=3)
    found, exact = (predict_members(bundle, each, PIXELS[:9]) for each in (plan, REFERENCE))
    assert (plan.workers, found) == (2, pytest.approx(exact, abs=1e-5))


def test_each_gpu_runs_one_member_at_a_time_however_many_workers_upload(cuda):
    (plan,) = ENGINES["onnxruntime", "cuda"].plans("fp32", cores=8, members=6)
    restored = Plan.model_validate_json(plan.model_dump_json())
    assert restored.workers > restored.concurrent_members == len(cuda.gpus)


def test_the_gate_checks_every_batch_size_of_a_gpu(bundle, cuda, monkeypatch):
    upload, sizes = OnnxRuntimeSession.upload, set()

    def recording(session, buffer_id, size, pixels):
        sizes.add(size)
        upload(session, buffer_id, size, pixels)

    monkeypatch.setattr(OnnxRuntimeSession, "upload", recording)
    benchmark_engines(bundle, EngineOptions("cuda", "fp32", "onnxruntime"), cores=1)
    assert sizes == set(BATCH_SIZES)


def test_pytorch_says_why_it_cannot_use_a_gpu(monkeypatch):
    torch = pytest.importorskip("torch")
    for user in ("engine", "pytorch"):
        monkeypatch.setattr(f"polyvote.engines.gpu.{user}.visible_gpus", lambda: [V100])
    monkeypatch.setattr(torch, "ones", Mock(side_effect=RuntimeError(NO_KERNEL)))
    for build, cause in [("13.0", "has no kernels for Tesla V100"), (None, "was built without")]:
        monkeypatch.setattr(torch.version, "cuda", build)
        with pytest.raises(EngineError, match=f"the installed PyTorch {cause}"):
            CompiledPyTorch("cuda").precisions()


@pytest.mark.parametrize(
    ("name", "precision", "sessions"),
    [
        ("onnxruntime", "fp32", [(CUDA, 0)]),
        ("onnxruntime", "fp16", [(CUDA, 0), (CUDA, 1)]),
        ("tensorrt", "fp32", [(TENSORRT, 0)]),
        ("tensorrt", "fp16", [(CUDA, 0), (TENSORRT, 0)]),
    ],
)
def test_tf32_is_off_wherever_float32_is_promised(cuda, spec, name, precision, sessions):
    opened = [providers for _, providers in cuda.open_member(spec, name, precision)]
    assert [(each[0][0], dict(each)[CUDA]["use_tf32"]) for each in opened] == sessions


def test_tensorrt_gets_the_body_with_its_shape_and_no_explicit_profile(cuda, spec):
    _, (body, providers) = cuda.open_member(spec, "tensorrt", "fp16", device_id=1)
    assert open_session(body, [CPU]).get_inputs()[0].shape[1:] == [16, 16, 16]
    (_, options), (second, _), _ = providers
    assert (second, options["device_id"], options["trt_fp16_enable"]) == (CUDA, 1, True)
    assert not [option for option in options if "profile" in option]


def test_warm_up_starts_with_both_ends_of_tensorrts_range(spec):
    device, session = Mock(), _PaddedSession([spec], BATCH_SIZES)
    session.load(Mock(return_value=device), [0], shards=1)
    session.close()
    largest, smallest, *others = (call.args[1] for call in device.warm_up.call_args_list)
    assert [smallest, *sorted(others), largest] == sorted(BATCH_SIZES)


def test_tensorrt_keeps_an_engine_for_all_that_it_depends_on(cuda, spec):
    def engines_after(*arguments):
        cuda.open_member(spec, "tensorrt", *arguments)
        return len(list(spec.cache.iterdir()))

    loads = ("fp16", 0), ("fp16", 0), ("fp16", 1), ("fp32", 1), ("fp32", 1, (1, 8))
    assert [engines_after(*each) for each in loads] == [1, 1, 2, 3, 4]
    cuda.tensorrt_version += 1
    assert engines_after("fp16", 0) == 5


def test_tensorrt_10_is_required_and_is_loaded_without_tf32(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    library = Mock(getInferLibVersion=lambda: 101601)
    monkeypatch.setattr(tensorrt, "ctypes", Mock(CDLL=Mock(side_effect=[OSError, library])))
    with pytest.raises(EngineError, match="tensorrt<11"):
        tensorrt.load_tensorrt()
    assert (tensorrt.load_tensorrt(), os.environ["NVIDIA_TF32_OVERRIDE"]) == (101601, "0")


def test_a_member_that_allows_no_cuda_graph_loads_with_a_warning(cuda, spec, caplog):
    cuda.allows_graphs = False
    opened = cuda.open_member(spec, "onnxruntime", "fp32")
    assert [providers[0][1]["enable_cuda_graph"] for _, providers in opened] == [1, 0]
    assert "some nodes of member a run on the CPU" in caplog.text


def test_a_capture_waits_for_those_at_work_and_holds_the_next_back():
    lock, events = ReadWriteLock(), []

    def take(acquire, name):
        with acquire():
            events.append(name)

    with ThreadPoolExecutor(2) as threads, lock.shared():
        capture = threads.submit(take, lock.exclusive, "capture")
        with pytest.raises(TimeoutError):
            capture.result(timeout=0.2)
        with pytest.raises(TimeoutError):
            threads.submit(take, lock.shared, "next").result(timeout=0.1)
    assert events == ["capture", "next"]


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["onnxruntime", "tensorrt", "torch"])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_each_engine_matches_float32_on_a_gpu(bundle, engine, precision):
    try:
        ENGINES[engine, "cuda"].precisions()
    except EngineError as error:
        pytest.skip(str(error))
    with Ensemble(bundle, EngineOptions("cuda", precision, engine)) as ensemble:
        found = predict_members(bundle, ensemble.selection.plan, PIXELS)
    tolerance = 5e-3 if precision == "fp16" else 2e-5  # TF32 would not meet the second
    assert found == pytest.approx(predict_members(bundle, REFERENCE, PIXELS), abs=tolerance)
