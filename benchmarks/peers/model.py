"""What a peer's user has to write: decoding, the members, and their mean."""

import argparse
import io
import os
from pathlib import Path

import numpy as np
from PIL import Image

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def onnxruntime_member(path, size):
    import onnxruntime

    options, providers = onnxruntime.SessionOptions(), ["CPUExecutionProvider"]
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        onnxruntime.preload_dlls()
        providers.insert(0, "CUDAExecutionProvider")
    session = onnxruntime.InferenceSession(path, options, providers)
    return lambda batch: session.run(None, {"image": batch})[0]


def openvino_member(path, size):
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape([1, 3, size, size])
    native = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    compiled = core.compile_model(
        model, "CPU", {"INFERENCE_PRECISION_HINT": "bf16" if native else "f32"}
    )
    return lambda batch: np.concatenate(
        [compiled(image[None], share_inputs=True)[0] for image in batch]
    )


ENGINES = {"onnxruntime": onnxruntime_member, "openvino": openvino_member}


def parse_arguments():
    parser = argparse.ArgumentParser()
    parser.add_argument("engine", choices=ENGINES)
    parser.add_argument("sizes", type=lambda text: list(map(int, text.split(","))), help="for each")
    parser.add_argument("members", type=Path, nargs="+")
    parser.add_argument("--weights", type=float, nargs="+")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--port", type=int)
    return parser.parse_known_args()[0]


class Model:
    def __init__(self, given):
        self.sizes, self.weights = given.sizes, given.weights
        self.members = [
            ENGINES[given.engine](str(path), size)
            for path, size in zip(given.members, self.sizes, strict=True)
        ]

    def decode(self, data):
        image = Image.open(io.BytesIO(data)).convert("RGB")
        resized = {s: image.resize((s, s), Image.Resampling.BICUBIC) for s in set(self.sizes)}
        return {
            size: ((np.asarray(own, np.float32) / 255 - MEAN) / STD).transpose(2, 0, 1)
            for size, own in resized.items()
        }

    def predict(self, inputs):
        batches = {s: np.ascontiguousarray([own[s] for own in inputs]) for s in set(self.sizes)}
        runs = zip(self.members, self.sizes, strict=True)
        logits = np.stack([member(batches[size]) for member, size in runs], axis=1)
        odds = np.exp(logits - logits.max(axis=2, keepdims=True))
        answers = odds / odds.sum(axis=2, keepdims=True)
        return [
            {"probabilities": fused.tolist(), "votes": own.argmax(1).tolist()}
            for fused, own in zip(np.average(answers, 1, self.weights), answers, strict=True)
        ]
