"""Each turns uint8 images on the host into every member's probabilities on the host."""

import contextlib
import copy

import numpy as np
import torch

from polyvote.common.arrays import softmax
from polyvote.common.errors import EngineError
from polyvote.engines import ENGINES
from polyvote.engines.onnx_runtime import library
from polyvote.engines.pool import MemberPool
from polyvote.training.activations.layers import Learnable, for_inference


@torch.no_grad()
def lowered(network):
    """Activations in their exported form, so that the baseline pays for none of training's work."""
    network = for_inference(network)
    for layer in (each for each in network.modules() if isinstance(each, Learnable)):
        terms = [parameter[..., None, None] for parameter in layer.parameters()]
        layer.forward = lambda x, formula=layer.formula, terms=terms: formula(x, *terms)
    return network


@contextlib.contextmanager
def eager(networks, preprocessing, device, dtype):
    placed = [
        lowered(copy.deepcopy(network).to(device, dtype, memory_format=torch.channels_last))
        for network in networks
    ]
    scale, shift = torch.tensor(preprocessing.scale_and_shift, device=device)

    @torch.no_grad()
    def run(pixels):
        images = (torch.from_numpy(pixels).to(device) * scale + shift).to(dtype).permute(0, 3, 1, 2)
        return torch.stack([network(images) for network in placed]).float().softmax(2).cpu().numpy()

    yield run


@contextlib.contextmanager
def default_onnx_runtime(bundle, preprocessing, device):
    ENGINES["onnxruntime", device].precisions()
    provider = f"{device.upper()}ExecutionProvider"
    paths = [bundle.files[member.sha256] for member in bundle.manifest.members]
    sessions = [library().InferenceSession(path, providers=[provider]) for path in paths]
    if sessions[0].get_providers()[0] != provider:
        raise EngineError("CUDA did not start")

    def run(pixels):
        images = {"image": preprocessing.normalise(pixels)}
        return softmax(np.stack([session.run(None, images)[0] for session in sessions]))

    yield run


@contextlib.contextmanager
def polyvote(bundle, name, device):
    engine = ENGINES[name, device]
    precision = "fp16" if "fp16" in engine.precisions() else "fp32"
    plan = engine.plans(precision, cores=1, members=1)[0]
    with contextlib.closing(MemberPool(bundle, plan)) as pool:
        yield lambda pixels: pool.run([(image,) for image in pixels]).probabilities
