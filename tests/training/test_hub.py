import io
import json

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


@pytest.mark.parametrize("name", ["hf:timm/resnet50", "hf:timm/none.x"])
def test_a_name_that_is_no_timm_model_is_refused(cli, name):
    assert "timm model" in cli("import", "e", name, fails=True).err


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """A folder that stands for every repository."""
    (folder := tmp_path / "repository").mkdir()
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, name, **__: folder / name)
    return folder


def answer_of(cli, tmp_path):
    Image.fromarray(synthetic_probes(1, 100)[0, :80]).save(photo := tmp_path / "wide.png")
    cli("import", "own", "hf:someone/own")
    [answer] = cli("predict", "own", photo, *REFERENCE, "--json").json()["predictions"]
    return answer["probabilities"], Image.open(io.BytesIO(photo.read_bytes()))


def test_a_fine_tuned_timm_model_keeps_its_own_labels(cli, tmp_path, repository):
    network = timm.create_model(MODEL, num_classes=2, zero_init_last=False).eval()
    config = {"label_names": ["sound", "rotten"]}
    timm.models._hub.save_for_hf(network, repository, config, safe_serialization=True)
    found, photo = answer_of(cli, tmp_path)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    wanted = network(transform(photo)[None]).softmax(1)[0].tolist()
    assert found == pytest.approx(dict(zip(config["label_names"], wanted, strict=True)), abs=2e-3)


def test_a_transformers_model_answers_as_it_does_there(cli, tmp_path, repository):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]}
    config = transformers.ResNetConfig(id2label={0: "sound", 1: "rotten"}, **sizes)
    (network := transformers.ResNetForImageClassification(config).eval()).save_pretrained(
        repository
    )
    processor = transformers.ConvNextImageProcessor(
        size={"shortest_edge": 32}, image_mean=[0.3] * 3
    )
    processor.save_pretrained(repository)
    found, photo = answer_of(cli, tmp_path)
    wanted = network(**processor(photo, return_tensors="pt")).logits.softmax(1)[0].tolist()
    assert found == pytest.approx(dict(zip(["sound", "rotten"], wanted, strict=True)), abs=2e-3)

    network.resnet.save_pretrained(repository)
    assert "its weights lack classifier" in cli("import", "e", "hf:someone/own", fails=True).err
    (repository / "config.json").write_text(json.dumps({"model_type": "gpt2"}))
    assert "no image classifier" in cli("import", "e", "hf:someone/own", fails=True).err
