import copy
import functools

import numpy as np
import onnx
import onnxruntime
import openvino
import pytest
import timm
import torch
from torch import nn

from polyvote.common.errors import TrainingError
from polyvote.engines import ENGINES, ModelSpec
from polyvote.images.preprocessing import Preprocessing
from polyvote.training.activations import (
    ACTIVATIONS,
    Multipliers,
    ReluSite,
    parameter_multipliers,
    replace_activations,
)
from polyvote.training.export import to_onnx
from polyvote.training.hardware import Hardware
from polyvote.training.loop import TrainStep
from polyvote.training.recipes import Settings
from tests.training.conftest import Branches

CHANNELS = 4
FLOAT32 = {"INFERENCE_PRECISION_HINT": "f32"}
START_AS_RELU = [name for name in list(ACTIVATIONS)[:17] if name not in {"leaky_relu", "elu"}]
each_activation = pytest.mark.parametrize("name", ACTIVATIONS)


def pos(x):
    return np.maximum(x, 0)


def neg(x):
    return np.minimum(x, 0)


def h(u, a, w):
    return pos(w - abs(u - a))


def g(u, a, w):
    return h(u, a, w) - h(u, a + 2 * w, w)


def hm(u, c, centres=(2, 1, 3)):
    return -c[0] * h(u, centres[0], 2) + c[1] * h(u, centres[1], 1) + c[2] * h(u, centres[2], 1)


def hg(u, c):
    return c[0] * g(u, 1, 1) + c[1] * g(u, 0.5, 0.5) + c[2] * g(u, 2.5, 0.5)


def leaky(u, a, r=1):
    return r * pos(u) + a * neg(u)


def domes(u, c):
    v = np.roll(u, -1, axis=-1)
    places = (2, 2, 2), (1, 1, 1), (1, 3, 1), (3, 1, 1), (3, 3, 1)
    heights = [np.sqrt(pos(r - (u - p) ** 2 - (v - q) ** 2)) for p, q, r in places]
    return sum(c[j] * heights[j] for j in range(5))


# As published, with the channels last. These take u = x / m and give f / m.
SCALED = {
    "melu4": lambda u, a, c: leaky(u, a) + hm(u, c),
    "melu8": lambda u, a, c: (
        leaky(u, a) + hm(u, c) + sum(c[3 + j] * h(u, j + 0.5, 0.5) for j in range(4))
    ),
    "galu": lambda u, a, c: leaky(u, a) + hg(u, c),
    "small_galu": lambda u, a, c: leaky(u, a) + c[0] * g(u, 1, 1),
    "flexible_melu": lambda u, a, c, centres: leaky(u, a) + hm(u, c, centres),
    "symmetric_melu": lambda u, r, a, c, mirrored: leaky(u, a, r) + hm(u, c) + hm(-u, mirrored),
    "symmetric_galu": lambda u, r, a, c, mirrored: leaky(u, a, r) + hg(u, c) + hg(-u, mirrored),
    "melu_galu": lambda u, p, q, galus, melus: (
        p * (leaky(u, galus[0]) + hg(u, galus[1:])) + q * (leaky(u, melus[0]) + hm(u, melus[1:]))
    ),
    "melu2d": lambda u, a, c: leaky(u, a) + domes(u, c),
    "splash": lambda u, z, a, b: (
        z * pos(u) + sum(a[i] * pos(s - u) + b[i] * pos(u + s) for i, s in enumerate([1, 2, 2.5]))
    ),
}
PLAIN = {
    "relu": pos,
    "leaky_relu": lambda x: leaky(x, 0.01),
    "elu": lambda x: pos(x) + np.exp(neg(x)) - 1,
    "prelu": leaky,
    "srelu": lambda x, al, tl, ar, tr: np.select(
        [x < tl, x > tr], [tl + al * (x - tl), tr + ar * (x - tr)], x
    ),
    "aplu": lambda x, a, b: pos(x) + sum(a[i] * pos(b[i] - x) for i in range(3)),
    "tanelu": lambda x, a: pos(x) + a * np.tanh(x),
    "pdelu": lambda x, a: pos(x) + a * (pos(1 + 0.1 * neg(x)) ** 10 - 1),
    "swish": lambda x: x / (1 + np.exp(-x)),
    "learnable_swish": lambda x, a: x / (1 + np.exp(-a * x)),
    "learnable_mish": lambda x, a: x * np.tanh(np.logaddexp(0, a * x)),
    "srs": lambda x, a, b: x / (x / a + np.exp(-x / b)),
    "soft_learnable": lambda x, a: pos(x) + a * neg(np.log((1 + np.exp(x)) / 2)),
    "soft_learnable2": lambda x, a, b: pos(x) + a * neg(np.log((1 + np.exp(b * x)) / 2)),
}


def published(name, layer, x, m):
    parameters = {key: value.detach().numpy() for key, value in layer.named_parameters()}
    x = x.movedim(1, -1).numpy()
    y = m * SCALED[name](x / m, **parameters) if name in SCALED else PLAIN[name](x, **parameters)
    return torch.from_numpy(y).movedim(-1, 1)


def fresh(name, m=2):
    return ACTIVATIONS[name](ReluSite(CHANNELS, m, np.random.default_rng(0)))


def trained(name, m=2):
    layer = fresh(name, m)
    for seed, parameter in enumerate(layer.parameters()):
        parameter.data += uniform(-0.4, 0.4, *parameter.shape, seed=seed + 1).float()
    return layer


def uniform(low, high, *shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).uniform(low, high, shape))


def gradients(layer, x):
    x = x.detach().requires_grad_()
    y = layer(x)
    return y, *torch.autograd.grad(y, [x, *layer.parameters()], x.detach().cos())


@functools.cache
def exported_answers(shape, between_convolutions):
    """By activation: PyTorch's answer, and those of the engines."""
    torch.manual_seed(0)
    networks = Branches(map(trained, ACTIVATIONS))
    for index in range(len(networks)) if between_convolutions else ():
        ends = nn.Conv2d(3, CHANNELS, 1), nn.Conv2d(CHANNELS, 2, 1)
        networks[index] = nn.Sequential(ends[0], networks[index], ends[1])
    model = to_onnx(networks, torch.zeros(2, *shape[1:])).SerializeToString()
    x, core = uniform(-10, 10, *shape).float(), openvino.Core()
    compiled = core.compile_model(core.read_model(model), "CPU", FLOAT32)
    answers = [
        networks.eval()(x).detach().numpy(),
        onnxruntime.InferenceSession(model).run(None, {"image": x.numpy()})[0],
        compiled(x.numpy())[0],
    ]
    if between_convolutions:
        engine = ENGINES["openvino", "cpu"]
        plan = engine.plans("fp32", cores=1, members=1)[0]
        size = Preprocessing(height=shape[2], width=shape[3])
        spec = ModelSpec("all", None, size, rewritten=lambda: onnx.load_model_from_string(model))
        answers += engine.load(spec, plan, max_images=1, streams=1)([x.numpy()])
    return dict(zip(ACTIVATIONS, np.split(np.array(answers), len(networks), axis=2), strict=True))


def small_network():
    torch.manual_seed(0)
    features = nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5), nn.ReLU(inplace=True), nn.Flatten()
    return nn.Sequential(*features, nn.Linear(5 * 6 * 6, 7), nn.ReLU(), nn.Linear(7, 2))


@each_activation
@pytest.mark.parametrize("m", [1, 2.5])
def test_values_are_the_published_ones_whatever_range_a_batch_spans(name, m):
    layer = trained(name, m).double()
    edges = np.array([-12, -2.2, -0.7, -0.1, 0.1, 0.4, 0.7, 1.2, 2.2, 2.7, 3.7, 5]) * m
    for low, high in zip(*(edges[index] for index in np.triu_indices(len(edges), 1)), strict=True):
        x = uniform(low, high, 2, CHANNELS, 5, 3)
        rim = 0.002 * m if name == "melu2d" else 1e-9
        torch.testing.assert_close(layer(x), published(name, layer, x, m), atol=rim, rtol=0)


@each_activation
@pytest.mark.parametrize("span", [(-9, 9), (-0.5, 0.5), (2.2, 2.8)])
def test_gradients_match_finite_differences(name, span):
    layer = trained(name).double()
    x = uniform(*span, 12, CHANNELS).requires_grad_()
    # gradcheck nudges the parameters in place, so the layer sees it.
    assert torch.autograd.gradcheck(lambda x, *_: layer(x), (x, *layer.parameters()))


def test_a_batch_of_several_chunks_gives_the_sum_of_its_images():
    layer, x = trained("melu8").double(), uniform(-9, 9, 3, CHANNELS, 160, 160)
    y, x_gradient, *totals = gradients(layer, x)
    ys, x_gradients, *shares = zip(*(gradients(layer, one) for one in x.split(1)), strict=True)
    torch.testing.assert_close([y, x_gradient], [torch.cat(ys), torch.cat(x_gradients)])
    torch.testing.assert_close(totals, [sum(share) for share in shares])


@each_activation
def test_bf16_rounds_only_the_result_and_keeps_channels_last(name):
    layer = trained(name, 255)
    x = uniform(-4, 4, 2, CHANNELS, 5, 5).to(torch.bfloat16, memory_format=torch.channels_last)
    with torch.autocast("cpu", torch.bfloat16):
        y = copy.deepcopy(layer)(x)
    assert y.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(y, layer(x.float()).bfloat16())


@each_activation
def test_only_one_tensor_of_the_inputs_size_is_kept_for_the_backward_pass(name):
    x, kept = uniform(-9, 9, 50, CHANNELS).float().requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: x):
        trained(name)(x)
    assert sum(each.numel() >= x.numel() for each in kept) == 1


@each_activation
def test_huge_inputs_stay_finite(name):
    x = torch.tensor([-1e6, -500, -90, 0, 90, 500, 1e6]).repeat(CHANNELS, 1).T
    assert all(each.isfinite().all() for each in gradients(trained(name), x))


def test_srs_stays_finite_at_its_pole():
    layer = fresh("srs")
    layer.a.data, layer.b.data = torch.tensor([[1, 1, 0, -1], [np.e, 9, 0, -1]])
    x = torch.linspace(-50, 5, 20001).repeat(CHANNELS, 1).T
    assert all(each.abs().max() < 1e12 for each in gradients(layer, x))


def test_melu2d_has_a_bounded_slope_at_the_rim():
    x = torch.tensor([[rim, 1.0, 1.0, 1.0] for rim in (-1e-7, 0, 1e-7, 1e-5)])
    assert all(each.abs().max() < 100 for each in gradients(trained("melu2d", 1), x))


@pytest.mark.parametrize("name", START_AS_RELU)
def test_fifteen_start_as_relu(name):
    network, x = small_network().eval(), uniform(-2000, 2000, 4, 3, 8, 8).float()
    before = network(x)
    assert replace_activations(network, 8, pool=[name], seed=0) == [name, name]
    assert torch.equal(network(x), before)


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("pdelu", [0.1]),
        ("learnable_swish", [0.1]),
        ("learnable_mish", [0.1]),
        ("srs", [5, 3]),
        ("soft_learnable", [1]),
        ("soft_learnable2", [2, 1]),
    ],
)
def test_the_others_start_as_published(name, start):
    assert [each.mean().item() for each in fresh(name).parameters()] == pytest.approx(start)


@each_activation
def test_both_engines_agree_with_pytorch_beyond_the_traced_batch(name):
    for shape in [(9, CHANNELS), (9, CHANNELS, 6, 5)]:
        expected, *answers = exported_answers(shape, between_convolutions=False)[name]
        for answer in answers:
            np.testing.assert_allclose(answer, expected, rtol=1e-4, atol=1e-4)


@each_activation
def test_openvino_has_registers_enough_to_fuse_it_between_convolutions(name):
    # It fuses most when a call holds one image.
    expected, *_, answer = exported_answers((1, 3, 9, 9), between_convolutions=True)[name]
    np.testing.assert_allclose(answer, expected, rtol=1e-4, atol=1e-4)


def test_shapes_without_weight_are_not_exported():
    names = "melu8", "symmetric_galu", "melu_galu", "melu2d", "splash"
    graph = to_onnx(nn.Sequential(*map(fresh, names)), torch.zeros(2, CHANNELS, 3, 3)).graph
    assert [node.op_type for node in graph.node] == ["PRelu"] * len(names)


def test_every_relu_of_a_resnet50_gets_its_own_draw():
    with torch.device("meta"):
        network = timm.create_model("resnet50")
    network.to_empty(device="cpu")
    names = replace_activations(network, 32, pool=list(ACTIVATIONS), seed=0)
    assert len(names) == 49
    assert len(set(names)) > 15
    assert sum(isinstance(each, nn.ReLU) for each in network.modules()) == names.count("relu")


def test_the_seed_decides_the_draw():
    def draw(seed):
        network = small_network()
        names = replace_activations(network, 8, pool=["aplu"] * 9 + ["elu"], seed=seed)
        return names, [each.tolist() for each in network.parameters()]

    assert draw(1) == draw(1) != draw(2)


def test_replacing_leaves_statistics_and_modes_alone():
    network = small_network()
    replace_activations(network, 8, pool=["prelu"], seed=0)
    assert network[1].num_batches_tracked == 0
    assert all(module.training for module in network.modules())


@pytest.mark.parametrize(
    ("layers", "settings", "message"),
    [
        ([nn.Tanh()], {}, "no ReLU"),
        ([nn.ReLU()] * 2, {}, "several places"),
        ([nn.ReLU()], {"pool": ["gelu"]}, "gelu"),
        ([nn.ReLU()], {"pool": []}, "choose among relu"),
        ([nn.ReLU()], {"max_input": 0}, "positive"),
    ],
)
def test_what_cannot_be_replaced_is_refused(layers, settings, message):
    network = nn.Sequential(nn.Conv2d(3, 2, 1), *layers)
    with pytest.raises(TrainingError, match=message):
        replace_activations(network, 8, **{"pool": ["elu"], "seed": 0} | settings)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("elu", []),
        ("prelu", [(1, 1)]),
        ("aplu", [(1 / 255, 0.001), (1, 0.001)]),
        ("melu4", [(1 / 255, 255)] * 2),
        ("flexible_melu", [(1 / 255, 255)] * 3),
        ("melu2d", [(1, 1)] * 2),
        ("splash", [(1 / 255, 1)] * 3),
        ("learnable_swish", [(0.1, 1)]),
    ],
)
def test_multipliers_cover_the_activations_parameters_only(name, expected):
    network = small_network()
    replace_activations(network, 8, pool=[name], seed=0)
    multipliers = parameter_multipliers(network)
    assert set(multipliers) == {*network[2].parameters(), *network[5].parameters()}
    assert list(multipliers.values()) == [Multipliers(*each) for each in expected] * 2


def test_a_step_of_sgd_applies_the_multipliers():
    network, images, targets = small_network(), torch.randn(4, 3, 8, 8), torch.arange(4) % 2
    replace_activations(network, 8, pool=["symmetric_melu"], seed=0, max_input=4)
    network.get_classifier = lambda: network[-1]
    slope = network[2].r  # it starts at 1
    [gradient] = torch.autograd.grad(nn.functional.cross_entropy(network(images), targets), slope)
    settings = Settings(learning_rate=0.5, weight_decay=0.1, momentum=0.5)
    TrainStep(network, settings, Hardware("cpu", "fp32"))(images, targets, 0)
    # A quarter of the gradient's step, but the whole of the decay's.
    torch.testing.assert_close(slope.detach(), 1 - 0.5 * (gradient / 4 + 0.1))
