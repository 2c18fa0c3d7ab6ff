"""The same ensemble behind LitServe, tuned as a careful engineer would tune it."""

import argparse
import io
import os
from pathlib import Path

import litserve
import numpy as np
from PIL import Image

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def onnxruntime_member(path, size):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(path, options)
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


class EnsembleApi(litserve.LitAPI):
    def __init__(self, engine, paths, size):
        super().__init__(max_batch_size=8, batch_timeout=0.001)
        self.engine, self.paths, self.size = engine, paths, size

    def setup(self, device):
        self.members = [ENGINES[self.engine](path, self.size) for path in self.paths]

    def decode_request(self, request):
        image = Image.open(io.BytesIO(request["files"].file.read())).convert("RGB")
        pixels = np.asarray(image.resize((self.size, self.size), Image.Resampling.BICUBIC))
        return ((pixels.astype(np.float32) / 255 - MEAN) / STD).transpose(2, 0, 1)

    def batch(self, inputs):
        return np.ascontiguousarray(np.stack(inputs))

    def predict(self, batch):
        logits = np.stack([member(batch) for member in self.members], axis=1)
        weights = np.exp(logits - logits.max(axis=2, keepdims=True))
        return list(weights / weights.sum(axis=2, keepdims=True))

    def encode_response(self, members):
        return {"probabilities": members.mean(axis=0).tolist(), "votes": members.argmax(1).tolist()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("engine", choices=ENGINES)
    parser.add_argument("export", type=Path)
    parser.add_argument("size", type=int)
    parser.add_argument("port", type=int)
    given = parser.parse_args()
    paths = sorted(map(str, given.export.glob("members/*.onnx")))
    server = litserve.LitServer(
        EnsembleApi(given.engine, paths, given.size), accelerator="cpu", timeout=False
    )
    server.run(host="127.0.0.1", port=given.port, generate_client_file=False, log_level="warning")
