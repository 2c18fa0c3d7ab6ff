import io

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from polyvote.images.preprocessing import Preprocessing
from polyvote.models.gate import synthetic_probes
from tests.support.server import REFERENCE

MODEL = "test_resnet.r160_in1k"


@pytest.mark.parametrize("crop_pct", [0.95, 1.15])
def test_a_hub_model_answers_as_it_does_in_timm(cli, tmp_path, monkeypatch, crop_pct):
    monkeypatch.setattr(timm.models._registry._model_pretrained_cfgs[MODEL], "crop_pct", crop_pct)
    torch.manual_seed(0)
    network = timm.create_model(MODEL, zero_init_last=False).eval()
    network.fc.weight.data *= 10
    save_file(network.state_dict(), weights := tmp_path / "model.safetensors")
    downloads = {f"timm/{MODEL}": weights}
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda name, _, **__: downloads[name])
    labels = cli("import", f"hf:timm/{MODEL}", "--json").json()["labels"]
    assert (len(labels), labels[1], labels[207]) == (1000, "goldfish", "golden retriever")

    Image.fromarray(synthetic_probes(1, 500)[0, :300]).save(photo := tmp_path / "wide.png")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    logits = network(transform(Image.open(io.BytesIO(photo.read_bytes())))[None])
    [answer] = cli("predict", "imagenet", photo, *REFERENCE, "--json").json()["predictions"]
    found = np.log(list(answer["probabilities"].values()))
    assert found == pytest.approx(logits.log_softmax(1)[0].detach().numpy(), abs=2e-3)
    assert answer["label"] == labels[logits.argmax()]


@pytest.mark.parametrize("crop_pct", [0.875, 1, 1.15])
@pytest.mark.parametrize("shape", [(300, 500), (500, 300), (301, 301), (310, 330)])
def test_cropping_and_padding_are_timms(crop_pct, shape):
    pixels = synthetic_probes(1, 500)[0, : shape[0], : shape[1]]
    way = {"crop_pct": crop_pct, "interpolation": "bicubic", "normalize": False}
    wanted = timm.data.create_transform(64, **way)(Image.fromarray(pixels)).permute(1, 2, 0)
    found = Preprocessing(height=64, width=64, crop_share=crop_pct).resize(pixels)
    assert abs(found.astype(int) - wanted.numpy()).max() <= 1


@pytest.mark.parametrize("name", ["hf:timm/resnet50", "hf:someone/model.x", "hf:timm/none.x"])
def test_a_name_that_is_no_timm_model_is_refused(cli, name):
    assert "timm model" in cli("import", "e", name, fails=True).err
