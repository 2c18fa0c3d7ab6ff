"""Seeded random networks, tamed so that they answer on the scale of trained ones."""

import timm
import torch
from torch.optim.swa_utils import update_bn

from polyvote.common.files import hash_file
from polyvote.exchange.conventions import Embedded
from polyvote.models.manifest import Member
from polyvote.training.activations import ACTIVATIONS, replace_activations
from polyvote.training.export import export_onnx

LABELS = tuple("abcd")


@torch.no_grad()
def make_member(architecture, kind, seed, preprocessing, images, path):
    """Returns the PyTorch network, and the member that was exported from it."""
    torch.manual_seed(seed)
    network = timm.create_model(architecture, num_classes=len(LABELS))
    for name, parameter in network.named_parameters():
        if name.endswith("weight") and not parameter.any():  # the scale that ends each block
            parameter.fill_(0.2)
    if kind == "se":
        untouched = set(network.parameters())
        replace_activations(network, preprocessing.height, pool=list(ACTIVATIONS), seed=seed)
        for parameter in set(network.parameters()) - untouched:
            parameter += 0.01  # an export leaves out the terms that are exactly zero
    update_bn([images], network.to(images.device))
    head, logits = network.get_classifier(), network.eval()(images)
    head.bias -= logits.mean(0)
    for parameter in head.parameters():
        parameter /= logits.std(0).mean()
    export_onnx(network.cpu(), Embedded(labels=LABELS, preprocessing=preprocessing), path)
    member = Member(
        name=path.stem, sha256=hash_file(path), labels=LABELS, preprocessing=preprocessing
    )
    return network, member
