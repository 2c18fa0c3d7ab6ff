import collections
import re

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

from polyvote.common.errors import InvalidInputError
from polyvote.training.data_loaders import sample_batches
from polyvote.training.loop import centred_head
from polyvote.training.networks import Backbone
from polyvote.training.networks.architectures import FgUnet
from polyvote.training.perturbations import PERTURBATIONS
from polyvote.training.recipes import BUILT_IN, Settings, find_recipe, plan_networks
from tests.support.server import REFERENCE, serving
from tests.training.conftest import TINY, write_tinted


def voters(name):
    return [spec for spec in plan_networks(find_recipe(name), seed=0) if spec.votes]


def test_the_published_recipes_come_to_the_published_networks():
    counts = {name: len(voters(name)) for name in BUILT_IN}
    published = {"re": 18, "se": 18, "stocda": 18, "stocda-pep": 108, "pep-all": 30, "pep": 10}
    assert counts == published | {"mixed": 3, "default": 6, "resnet50": 6}
    augmentations = collections.Counter(each.settings.augmentation for each in voters("stocda"))
    assert augmentations == {f"app{number}": 3 for number in range(1, 7)}
    assert [each for each in voters("stocda-pep") if not each.parent] == voters("stocda")
    assert len({each.seed for each in voters("stocda-pep")}) == 108


def test_a_file_extends_a_recipe_and_a_flag_overrides_both(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text('extends = "stocda"\nmembers = 2\n[vary]\nsize = [64, 96]\n', "utf-8-sig")
    recipe = find_recipe(str(path))
    found = [(each.size, each.augmentation) for each in map(recipe.settings_of, range(2))]
    assert (recipe.name, found) == ("mine", [(64, "app2"), (96, "app3")])
    assert find_recipe(str(path), size=32).settings_of(1).size == 32


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("epoch = 3", "epoch"),
        ("epochs = ", "TOML"),
        ('augmentation = "app7"', "choose from none, "),
        ('activations = ["relu", "gelu"]', "gelu"),
        ("[vary]\nsize = [64, 0]", "size"),
        ("[vary]\nmembers = [1, 2]", "members"),
        ("vary = 3", "vary"),
        ('extends = "mine.toml"', "no recipe"),
    ],
)
def test_a_bad_recipe_file_is_explained(tmp_path, text, complaint):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(InvalidInputError, match=complaint):
        find_recipe(str(tmp_path / "mine.toml"))


def test_stocda_pep_trains_and_serves_under_every_rule(train, data, home):
    quick_to_export = "--activations", "relu,prelu,swish"
    flags = "--recipe", "stocda-pep", "--copies", 1, *quick_to_export
    manifest = train(data, *flags, members=5, epochs=1).json()
    details = [member["details"] for member in manifest["members"]]
    assert [each["perturbation"] for each in details[1::2]] == [
        "dcta",
        "dctb",
        "pepa",
        "pepb",
        "dout",
    ]
    assert [each["augmentation"] for each in details[::2]] == [f"app{n}" for n in range(2, 7)]
    assert details[0]["activations"] == details[1]["activations"] != details[2]["activations"]
    assert len({member["sha256"] for member in manifest["members"]}) == 10
    image = next(data.glob("*/*")).read_bytes()
    with serving(home, engine=("--engine", "openvino", "--precision", "fp32")) as server:
        for rule in ("mean", "weighted", "majority", "ridge", "irv", "stv"):
            [answer] = server.predict(image, fusion=rule).json()["predictions"]
            assert sum(answer["probabilities"].values()) == pytest.approx(1)
            assert len(answer["votes"]) == 10


def test_the_original_pep_serves_noisy_copies_and_not_their_parent(train, data):
    members = train(data, "--recipe", "pep", "--copies", 2).json()["members"]
    assert [member["name"] for member in members] == ["m1-pep1", "m1-pep2"]
    assert members[0]["sha256"] != members[1]["sha256"]
    assert members[0]["details"]["epochs"] == 0
    assert 5e-4 <= members[0]["details"]["sigma"] == members[1]["details"]["sigma"] <= 5e-3


def test_one_ensemble_mixes_architectures_and_sizes(cli, data, tmp_path):
    (tmp_path / "mine.toml").write_text(
        'extends = "mixed"\nbatch_size = 8\nfusion = "weighted"\n'
        '[vary]\narchitecture = ["vgg16", "test_vit", "fg-unet"]\nsize = [32, 48, 16]\n'
        "steps = [1, 18, 12]\n"
    )
    manifest = cli(
        "train", data, "--name", "m", "--recipe", tmp_path / "mine.toml", "--json"
    ).json()
    assert [member["preprocessing"]["width"] for member in manifest["members"]] == [32, 48, 16]
    write_tinted(data, per_class=2, seed=1)
    result = cli("evaluate", "m", data, "--json", *REFERENCE).json()
    assert (result["fusion"], result["left_out"]) == ("weighted", 60)


def test_early_stopping_ends_a_run_that_no_longer_improves(cli, misleading, tmp_path):
    (tmp_path / "stuck.toml").write_text("patience = 2\nmembers = 1\nepochs = 60")
    flags = "--recipe", tmp_path / "stuck.toml", "--json"
    [member] = cli("train", misleading, "--name", "t", *TINY, *flags, fails=True).json()["members"]
    assert 3 <= member["details"]["epochs"] < 60


def test_fg_unet_has_the_published_number_of_parameters():
    paths = (p for name, p in FgUnet(10, 32).named_parameters() if not name.startswith("head"))
    assert sum(parameter.numel() for parameter in paths) == 497_470


def test_a_narrowed_vgg16_gives_the_features_of_the_whole_one(tmp_path):
    whole = timm.create_model("vgg16").eval()
    save_file(whole.state_dict(), tmp_path / "vgg.safetensors")
    backbone = Backbone("vgg16", str(tmp_path / "vgg.safetensors"))
    narrowed, _ = backbone.build(Settings(size=96), classes=3, seed=0)
    images = torch.randn(2, 3, 96, 96)
    with torch.no_grad():
        wanted, found = (
            n.forward_head(n.forward_features(images), pre_logits=True) for n in (whole, narrowed)
        )
    assert np.allclose(found, wanted, atol=1e-4 * wanted.max())


def test_augment_writes_a_sheet_and_overwrites_nothing(cli, data, tmp_path):
    command = "augment", data, "-o", tmp_path / "sheet.png", "--augmentation", "app2", "--size", 32
    cli(*command)
    assert (tmp_path / "sheet.png").read_bytes().startswith(b"\x89PNG")
    assert "exists" in cli(*command, fails=True).err


def test_a_centred_head_answers_the_same_once_it_is_folded():
    network, _ = Backbone("test_resnet", "none").build(Settings(size=32), classes=3, seed=0)
    images, names = torch.randn(8, 3, 32, 32), list(network.state_dict())
    with centred_head(network):
        torch.nn.init.normal_(network.fc.weight)
        network.train()(images + 1)
        centred = network.eval()(images).detach()
    assert network(images).detach() == pytest.approx(centred, abs=1e-4)
    assert list(network.state_dict()) == names


def test_only_the_published_recipes_keep_one_order_and_drop_images(tmp_path):
    fixed = {name for name in BUILT_IN if not find_recipe(name).reshuffle}
    assert fixed == {"re", "se", "pep", "pep-all", "stocda", "stocda-pep"}
    (tmp_path / "mine.toml").write_text("batch_size = 8")
    epochs = sample_batches(21, find_recipe(str(tmp_path / "mine.toml")), seed=0)
    first, second = (np.concatenate(next(epochs)).tolist() for _ in range(2))
    assert first != second
    assert sorted(first) == sorted(second) == list(range(21))
    epochs = sample_batches(21, find_recipe("re", batch_size=8), seed=0)
    first, second = ([batch.tolist() for batch in next(epochs)] for _ in range(2))
    assert (first, [len(batch) for batch in first]) == (second, [8, 8])


def test_steps_and_epochs_replace_each_other(tmp_path):
    recipe = find_recipe("resnet50", steps=[7, 9], members=3)
    assert [each.steps for each in plan_networks(recipe, seed=0)] == [7, 9, 7]
    (tmp_path / "mine.toml").write_text('extends = "default"\nsteps = 5')
    assert find_recipe(str(tmp_path / "mine.toml")).usual_time_s is None
    assert find_recipe(str(tmp_path / "mine.toml"), epochs=2).steps is None


def test_the_help_names_every_recipe_and_perturbation(cli):
    words = set(re.findall(r"[\w-]+", re.sub(r"-\n\s+", "-", cli("train", "--help").out)))
    assert {*BUILT_IN, *PERTURBATIONS} <= words
