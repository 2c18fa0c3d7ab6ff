"""All that follows training, for transformers, ConvNeXts and networks that pool several stages."""

import math
from unittest.mock import Mock

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
from torch import nn

from polyvote import Ensemble
from polyvote.common.errors import EngineError
from polyvote.engines import ENGINES, INT8, Plan
from polyvote.engines.gpu.onnx_runtime import OnnxRuntimeGpu
from polyvote.engines.selection import REFERENCE_OPTIONS, benchmark_engines
from polyvote.engines.torch_backend.translating import translate
from polyvote.engines.validation import predict_members
from polyvote.exchange.single_file import merge
from polyvote.images.preprocessing import Preprocessing
from polyvote.models.graph import load_graph
from polyvote.models.manifest import Bundle, Manifest
from polyvote.training.export import to_onnx
from polyvote.training.networks.pooling import PooledNetwork, Pooling, find_stages
from polyvote.training.quantising.variant import build_int8
from tests.support.models import BLUE, GREEN, LABELS, RED, member_of, residual_model, spec_of

VIT = {"depth": 2, "patch_size": 8, "img_size": 32, "dynamic_img_size": False}
CONVNEXT = {"depths": (1, 1, 1, 1), "dims": (8, 8, 16, 32), "conv_mlp": False}
NETWORKS = {
    "pooled-vit": ("test_vit", VIT, 32),
    "pooled-convnext": ("test_convnext", CONVNEXT, 64),
    "class-token": ("test_vit", VIT | {"reg_tokens": 2}, 32),
    "average-token": ("test_vit", VIT | {"depth": 1, "global_pool": "avg"}, 32),
    "convnext": ("test_convnext", CONVNEXT, 128),
}
REFERENCE = Plan.reference(cores=1, members=1)
CELLS = 4  # along a side of a scene


def scenes(cells, seed):
    """Each is grey but for one cell, whose colour is its label."""
    images = np.random.default_rng(seed).normal(170, 2, (len(cells), 128, 128, 3))
    for number, (row, column) in enumerate(cells):
        images[number, 32 * row :, 32 * column :][:32, :32] = (RED, GREEN, BLUE)[number % 3]
    return images.astype(np.uint8)


OFF_CENTRE = [(0, 3), (3, 1), (1, 0), (2, 3), (0, 1), (3, 0)]
SCENES = scenes(OFF_CENTRE, seed=0)


def normalised(images, side):
    way = Preprocessing(height=side, width=side)
    return torch.from_numpy(way.normalise(np.stack([way.resize(image) for image in images])))


def fitted_head(features):
    """The difference of each class's mean from all, with every feature standardised."""
    mean, spread = features.mean(0), features.std(0) + 0.01
    weights = ((features - mean) / spread).unflatten(0, (-1, 3)).mean(0)
    weights = 2 * weights / weights.square().sum(1).mean() / spread
    return weights, -weights @ mean


@torch.no_grad()
def trained(name):
    architecture, options, side = NETWORKS[name]
    torch.manual_seed(0)
    network = timm.create_model(architecture, num_classes=3, **options).eval()
    images = normalised(scenes(np.repeat([*np.ndindex(CELLS, CELLS)], 3, axis=0), seed=1), side)
    if name == "pooled-convnext":
        network.stem[1].weight *= 500  # as in pretrained ones, squares then overflow fp16
    if name.startswith("pooled"):
        stages = find_stages(network)
        return PooledNetwork(stages, *fitted_head(torch.cat(Pooling(stages)(images)[1], 1)))
    head = fitted_head(network.forward_head(network.forward_features(images), pre_logits=True))
    network.get_classifier().load_state_dict(dict(zip(("weight", "bias"), head, strict=True)))
    return network


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """Each network's member, its file, and PyTorch's probabilities on the scenes."""
    folder, found = tmp_path_factory.mktemp("exports"), {}
    for name, (*_, side) in NETWORKS.items():
        network, images = trained(name), normalised(SCENES, side)
        onnx.save(to_onnx(network, images[:2]), path := folder / f"{name}.onnx")
        found[name] = member_of(path, side=side), path, network(images).softmax(1).detach().numpy()
    return found


def bundle_of(exports):
    members, paths, _ = zip(*exports, strict=True)
    files = {member.sha256: path for member, path in zip(members, paths, strict=True)}
    return Bundle(Manifest.of("mixed", members), files)


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino", "torch"])
def test_each_engine_matches_pytorch_on_members_of_mixed_sizes(exports, monkeypatch, engine):
    monkeypatch.setattr("polyvote.engines.gpu.engine.BATCH_SIZES", (4,))
    [plan, *_] = ENGINES[engine, "cpu"].plans("fp32", cores=1, members=len(exports))
    with torch.compiler.set_stance("force_eager"):
        found = predict_members(bundle_of(exports.values()), plan, SCENES)
    assert found == pytest.approx(np.stack([each[2] for each in exports.values()]), abs=1e-4)


@pytest.mark.parametrize("name", NETWORKS)
def test_the_stem_is_cut_off_with_its_shape(exports, name):
    stem, body = load_graph(exports[name][1]).split_at_stem()
    kinds = [node.op_type for node in stem.graph.node]
    assert (kinds.count("Conv"), kinds.count("MatMul")) == (1, 0)
    batch, *others = body.graph.input[0].type.tensor_type.shape.dim
    assert (batch.dim_param, all(axis.dim_value for axis in others)) == ("batch", True)


@pytest.mark.parametrize("name", ["pooled-vit", "pooled-convnext"])
def test_fp16_survives_a_wide_spread(exports, monkeypatch, name):
    member, path, exact = exports[name]
    monkeypatch.setattr("polyvote.engines.gpu.engine.BATCH_SIZES", (2,))
    monkeypatch.setitem(ENGINES, ("bound", "cpu"), OnnxRuntimeGpu("cpu"))
    plan = Plan(engine="bound", device="cpu", precision="fp16", workers=2, threads=1)
    [bound] = predict_members(bundle_of([exports[name]]), plan, SCENES[:2])
    with torch.compiler.set_stance("force_eager"):
        network = translate(spec_of(path), torch.device("cpu"), torch.float16)
        translated = network(normalised(SCENES[:2], member.preprocessing.height))[0].softmax(1)
    for found in (bound, translated.numpy()):
        assert 1e-6 < abs(found - exact[:2]).max() < 0.02


@pytest.mark.parametrize("name", NETWORKS)
def test_the_map_peaks_on_the_object(exports, name):
    with Ensemble(bundle_of([exports[name]]), REFERENCE_OPTIONS) as ensemble:
        answers = ensemble.predict(list(SCENES), explain=True)
    assert [answer.label for answer in answers] == [*LABELS, *LABELS]
    maps = [np.array(answer.explanation.map) for answer in answers]
    peaks = [np.unravel_index(each.argmax(), each.shape) for each in maps]
    assert [(y * CELLS // len(maps[0]), x * CELLS // len(maps[0])) for y, x in peaks] == OFF_CENTRE


def test_one_file_holds_members_of_mixed_sizes(exports):
    session = onnxruntime.InferenceSession(merge(bundle_of(exports.values())).SerializeToString())
    ways = {
        each.name: Preprocessing(height=each.shape[1], width=each.shape[2])
        for each in session.get_inputs()
    }
    inputs = {name: np.stack([way.resize(x) for x in SCENES]) for name, way in ways.items()}
    [found] = session.run(["probabilities"], inputs)
    assert found == pytest.approx(np.mean([each[2] for each in exports.values()], 0), abs=1e-4)


def test_int8_is_for_the_convolutional_members_alone(exports, tmp_path, monkeypatch):
    floats = [exports["pooled-vit"], exports["pooled-convnext"]]
    images = np.random.default_rng(0).integers(256, size=(50, 8, 8, 3), dtype=np.uint8)
    arguments = images[:4], images, tmp_path, Mock(), math.inf
    with pytest.raises(EngineError, match="no member is made mostly of convolutions"):
        build_int8(bundle_of(floats), *arguments)

    loaded, load = [], INT8.load
    monkeypatch.setattr(INT8, "precisions", lambda: ("fp32", "int8"))
    monkeypatch.setattr(
        INT8, "load", lambda c, plan, **k: loaded.append(c.path) or load(c, plan, **k)
    )
    member = member_of(path := residual_model(tmp_path / "m.onnx"))
    variant, _ = build_int8(bundle_of([*floats, (member, path, None)]), *arguments)
    assert (variant.method, [*variant.files]) == (
        "members: 1 int8 whole, 2 in floating point",
        [member.sha256],
    )
    assert {path.name for path in loaded} == {*variant.files.values()}


def test_engines_are_timed_on_one_member_of_each_kind(exports, tmp_path, monkeypatch):
    alike = [residual_model(tmp_path / f"m{seed}.onnx", seed) for seed in range(2)]
    bundle = bundle_of([*((member_of(path), path, None) for path in alike), exports["pooled-vit"]])
    engine, loaded = ENGINES["onnxruntime", "cpu"], set()
    load = engine.load
    monkeypatch.setattr(
        engine, "load", lambda c, plan, **k: loaded.add(c.path.stem) or load(c, plan, **k)
    )
    benchmark_engines(bundle, REFERENCE_OPTIONS, cores=1)
    assert loaded == {"m0", "pooled-vit"}


def test_a_change_in_place_that_a_view_shows_is_exported():
    class Aliasing(nn.Conv2d):
        def forward(self, x):
            maps = super().forward(x)
            flat = maps.flatten(1)
            maps.relu_()
            return flat

    network, x = Aliasing(3, 2, 1), torch.randn(2, 3, 2, 2)
    session = onnxruntime.InferenceSession(to_onnx(network, x).SerializeToString())
    [found] = session.run(None, {"image": x.numpy()})
    assert found == pytest.approx(network(x).detach().numpy(), abs=1e-6)
