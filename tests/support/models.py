"""Tiny real ONNX classifiers whose answers can be worked out by hand."""

import io

import numpy as np
import onnx
from onnx import helper, numpy_helper
from PIL import Image

from polyvote.common.files import hash_file
from polyvote.engines import ModelSpec
from polyvote.images.preprocessing import Preprocessing
from polyvote.models.manifest import Bundle, Manifest, Member

LABELS = ("red", "green", "blue")
RED, GREEN, BLUE = (220, 30, 30), (30, 220, 30), (30, 30, 220)
SIDE = 16
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def picture(colour, size=(24, 20), format="PNG"):
    file = io.BytesIO()
    Image.new("RGB", size, tuple(colour)).save(file, format)
    return file.getvalue()


def expected(colour, gains=(1.0,)):
    """What an ensemble of colour models with these gains says of a plain picture."""
    weights = np.exp(np.outer(gains, (np.array(colour) / 255 - MEAN) / STD))
    return dict(zip(LABELS, (weights / weights.sum(1, keepdims=True)).mean(0), strict=True))


def save_graph(path, nodes, weights, shape=("n", 3, SIDE, SIDE)):
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, shape)],
        [
            helper.make_tensor_value_info(
                nodes[-1].output[0], onnx.TensorProto.FLOAT, [shape[0], "c"]
            )
        ],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()],
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(
        helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), path
    )
    return path


def colour_model(path, gain=1.0, order=(0, 1, 2), then=(), layers=0, shape=("n", 3, SIDE, SIDE)):
    """Its logits are `gain` times the mean of each channel, in the given order.

    `then` names operators to apply to the logits. `layers` of convolution that pass the image
    through unchanged make it slow.
    """
    weights = {"mix": np.eye(3, dtype=np.float32)[:, order] * gain}
    nodes, last = [], "image"
    widths = [3, *[64] * layers, 3] if layers else []
    for index in range(len(widths) - 1):
        kernel = np.zeros((widths[index + 1], widths[index], 3, 3), np.float32)
        kernel[range(3), range(3), 1, 1] = 1
        weights[f"kernel{index}"] = kernel
        nodes.append(
            helper.make_node("Conv", [last, f"kernel{index}"], [f"c{index}"], pads=[1] * 4)
        )
        last = f"c{index}"
    nodes += [
        helper.make_node("GlobalAveragePool", [last], ["pooled"]),
        helper.make_node("Flatten", ["pooled"], ["flat"]),
        helper.make_node("MatMul", ["flat", "mix"], ["out0"]),
        *(helper.make_node(op, [f"out{i}"], [f"out{i + 1}"]) for i, op in enumerate(then)),
    ]
    return save_graph(path, nodes, weights, shape)


def residual_model(path, seed=0, gain=1.0, spike=1.0):
    """A colour model with a residual block of random weights, whose channels differ in scale."""
    random, width = np.random.default_rng(seed), 16
    scales = np.exp(random.uniform(-3, 0, (width, 1, 1, 1)))
    stem = random.normal(0, 0.1, (width, 3, 3, 3))
    stem[:6] = 0
    stem[range(6), [0, 1, 2] * 2, 1, 1] = [1] * 3 + [-1] * 3
    inner, outer = random.normal(0, 0.05, (2, width, width, 3, 3))
    # The last channel changes no answer, but a `spike` in it takes up the whole 8-bit range.
    stem[-1], inner[:, -1] = spike * stem[-1], 0
    kernels = {"stem": stem, "inner": inner * scales, "outer": outer / scales[:, 0]}
    kernels["last"] = np.eye(width)[..., None, None]
    weights = {name: kernel.astype(np.float32) for name, kernel in kernels.items()}
    weights["mix"] = np.float32(gain) * (np.eye(width, 3, dtype="f") - np.eye(width, 3, -3, "f"))

    def convolve(source, name):
        pads = [weights[name].shape[-1] // 2] * 4
        return helper.make_node("Conv", [source, name], [f"{name}-out"], pads=pads)

    nodes = [
        convolve("image", "stem"),
        helper.make_node("Relu", ["stem-out"], ["a"]),
        convolve("a", "inner"),
        helper.make_node("Relu", ["inner-out"], ["b"]),
        convolve("b", "outer"),
        helper.make_node("Add", ["outer-out", "a"], ["sum"]),
        helper.make_node("Relu", ["sum"], ["c"]),
        convolve("c", "last"),
        helper.make_node("GlobalAveragePool", ["last-out"], ["pooled"]),
        helper.make_node("Flatten", ["pooled"], ["flat"]),
        helper.make_node("MatMul", ["flat", "mix"], ["logits"]),
    ]
    return save_graph(path, nodes, weights)


def staged_model(path, seeds):
    """A stem, and a residual stage for each seed. Its head reads what each stage pooled.

    Its tensors are named after the file, so only their content can tell what two have in common.
    """
    nodes, weights, pooled, width = [], {}, [], 40

    def add(op_type, *inputs, **attributes):
        nodes.append(helper.make_node(op_type, inputs, [f"{path.stem}{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def draw(random, deviation, *shape):
        weights[name := f"{path.stem}-{len(weights)}"] = np.float32(
            random.normal(0, deviation, shape)
        )
        return name

    def convolve(source, random, channels=width):
        kernel = draw(random, (9 * channels) ** -0.5, width, channels, 3, 3)
        return add("Conv", source, kernel, pads=[1] * 4)

    last = add("Relu", convolve("image", np.random.default_rng(seeds[0]), 3))
    for stage, seed in enumerate(seeds):
        random = np.random.default_rng([stage + 1, seed])
        branch = convolve(add("Relu", convolve(last, random)), random)
        last = add("Relu", add("Add", branch, last))
        pooled.append(add("Flatten", add("GlobalAveragePool", last)))
    add("MatMul", add("Concat", *pooled, axis=1), draw(random, 0.3, width * len(seeds), 3))
    return save_graph(path, nodes, weights)


def write_colours(folder, per_class, seed=0):
    """Class folders of speckled pictures, of which a few lie near another class's colour."""
    random = np.random.default_rng(seed)
    for label, colour in zip(LABELS, MEAN * 255 + 70 * (np.eye(3) - 1 / 3), strict=True):
        (folder / label).mkdir(parents=True, exist_ok=True)
        for number in range(per_class):
            levels = colour + random.uniform(-45, 45, 3) + random.normal(0, 12, (16, 16, 3))
            picture = Image.fromarray(levels.clip(0, 255).astype(np.uint8))
            picture.save(folder / label / f"{seed}-{number}.png")
    return folder


def member_of(path, labels=LABELS, side=SIDE, **fields):
    preprocessing = Preprocessing(height=side, width=side)
    return Member(
        name=path.stem, sha256=hash_file(path), labels=labels, preprocessing=preprocessing, **fields
    )


def spec_of(path, height=SIDE, width=SIDE):
    return ModelSpec(path.stem, path, Preprocessing(height=height, width=width))


def bundle_of(name, paths, side=SIDE):
    members = [member_of(path, side=side) for path in paths]
    return Bundle(Manifest.of(name, members), {hash_file(path): path for path in paths})


def colour_bundle(folder, name="colours", gains=(1.0, 2.0), layers=0, side=SIDE):
    shape = ("n", 3, side, side)
    paths = [
        colour_model(
            folder / f"{name}-{layers}" / f"g{gain}.onnx", gain, layers=layers, shape=shape
        )
        for gain in gains
    ]
    return bundle_of(name, paths, side)


def slow_bundle(folder, name="slow", gains=(1.0, 2.0)):
    """Takes tens of milliseconds an image, so that queues form."""
    return colour_bundle(folder, name, gains, layers=2, side=160)
