import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from polyvote.common.errors import InvalidInputError
from polyvote.common.files import hash_pixels
from polyvote.common.records import Reference
from polyvote.models.fitting import LabelledOutputs, fit_version
from polyvote.models.gate import load_probes
from polyvote.models.provenance import Provenance
from polyvote.training import trainer
from polyvote.training.checkpoints import Checkpoints
from polyvote.training.datasets import Sample
from polyvote.training.datasets.decoding import Image
from polyvote.training.datasets.folds import NOT_LEARNED, assign_folds
from polyvote.training.networks import pretrained
from polyvote.training.recipes import Entry, find_recipe, plan_networks
from polyvote.training.scheduling.budget import TimeBudget
from polyvote.training.scheduling.costs import ArithmeticProfiler, CostModel
from polyvote.training.scheduling.executor import Profile
from polyvote.training.scheduling.mix import MixPlanner
from tests.support.models import colour_bundle
from tests.support.server import REFERENCE
from tests.training.conftest import write_tinted


def test_a_mix_learns_from_every_image_and_can_still_be_refitted(mixed, cli, data, registry):
    printed = mixed(data, "--mix", "frozen,tuned", "--time-limit", 600)
    manifest = printed.json()
    assert [member["details"]["epochs"] for member in manifest["members"]] == [0, 24]
    assert {part: own["images"] for part, own in manifest["metrics"].items()} == {
        "cross_validation": 60,
        "look_alikes_apart": 54,
        "check": 6,
    }
    assert manifest["metrics"]["cross_validation"]["accuracy"] == 1
    assert "`--mix frozen:32,tuned:32:72`" in printed.err
    assert cli("evaluate", "t", data, "--json").json()["left_out_by_reason"] == {"learned": 60}

    # Pruning is scored by the answers from before the heads had learned these images.
    pruned = cli("optimize", "t", "--data", data, "--max-members", 1, "--json").json()
    assert (pruned["images"], pruned["left_out"]) == ({"tuning": 6, "check": 6}, 48)
    [kept] = pruned["new_version"]["metrics"]["check"]["members"]
    [before] = (m for m in manifest["metrics"]["check"]["members"] if m["member"] == kept["member"])
    assert kept["log_loss"] == pytest.approx(before["log_loss"], rel=1e-3)

    cli("export", "t@1", "-o", export := data.parent / "export")
    assert cli("import", "again", export, "--json").json()["members"] == manifest["members"]
    new = write_tinted(data.parent / "new", per_class=4, seed=1)
    assert cli("evaluate", "again", new, "--json", *REFERENCE).json()["accuracy"] == 1


def test_ten_images_a_class_get_a_figure_and_their_features_are_reused(
    mixed, cli, tmp_path, pooled
):
    data = write_tinted(tmp_path / "few", per_class=10)
    first = mixed(data, "--mix", "frozen", "--time-limit", 600).json()
    assert first["metrics"]["cross_validation"]["images"] == 30
    assert 12 <= first["metrics"]["check"]["images"] <= 18
    assert (first["members"][0]["details"]["views"], len(pooled)) == (8, 240)
    again = mixed(data, *first["training"]["settings"]["plan"]["flags"].split()).json()
    assert (again["members"], len(pooled)) == (first["members"], 240)
    refitted = cli("optimize", "t", "--data", data, "--default-mode", "adaptive", "--json").json()
    assert sum(refitted["images"].values()) == 30


def test_a_given_val_and_test_are_not_learned_and_probes_are_not_what_was(
    mixed, cli, tmp_path, registry
):
    for seed, split in enumerate(["train", "val", "test"]):
        write_tinted(tmp_path / "data" / split, per_class=6, seed=seed)
    manifest = mixed(tmp_path / "data", "--members", 1).json()
    assert (set(manifest["metrics"]), manifest["members"][0]["out_of_fold"]) == (
        {"check", "test"},
        None,
    )
    measured = cli("evaluate", "t", tmp_path / "data" / "test", "--json", *REFERENCE).json()
    assert measured["log_loss"] == pytest.approx(manifest["metrics"]["test"]["log_loss"], rel=0.01)
    assert len(Provenance.of(registry.resolve(Reference("t")).bundle).learned.hashes) == 2 * 18

    mixed(tmp_path / "data" / "train", "--members", 1)
    bundle = registry.resolve(Reference("t", 2)).bundle
    learned = Provenance.of(bundle).learned.hashes
    assert {hash_pixels(probe) in learned for probe in load_probes(bundle.probes)} == {False}


def test_folds_keep_groups_together_and_bar_those_of_a_given_val():
    rows = [(None, f"patient {n % 12}") for n in range(48)] + [("val", "Patient 0"), ("test", None)]
    images = [
        Image(Sample(Path(), "ab"[n % 2], split, group=group), f"{n}", f"{n}", n)
        for n, (split, group) in enumerate(rows)
    ]
    folds = assign_folds(images, ["train"] * 48 + ["check", "test"])
    assert (folds[:48].reshape(4, 12) == folds[:12]).all()
    assert set(folds[[0, 48, 49]]) == {NOT_LEARNED}
    assert set(folds[1:12]) == set(range(10))


def test_an_interrupted_mix_resumes(mixed, data, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(trainer, "fit", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        mixed(data, "--mix", "frozen,tuned:32:2", "--time-limit", 600, fails=True)
    resumed = mixed(data, "--mix", "frozen,tuned:32:2", "--time-limit", 600)
    assert "Resuming: m1 finished" in resumed.err
    assert [member["name"] for member in resumed.json()["members"]] == ["m1", "m2"]


def test_the_first_member_makes_do_with_the_images_that_time_allows(mixed, tmp_path, registry):
    data = write_tinted(tmp_path / "many", per_class=100)
    manifest = mixed(data, "--time-limit", 1).json()
    [member] = manifest["members"]
    seen = round(300 * member["details"]["views"])
    assert 75 <= manifest["metrics"]["cross_validation"]["images"] == seen < 300
    assert (
        len(
            registry.resolve(Reference("t"))
            .bundle.files[member["learned_from"]]
            .read_text()
            .split()
        )
        == 2 * seen
    )


class Unfetched:
    def __getitem__(self, settings):
        return None


def plan(tmp_path, seconds, images=1000, side=500, done=(), suited=True, **given):
    """On a machine that does 130 gigaflops a second."""
    executor = SimpleNamespace(profile=lambda *_: Profile(12.2 * (128 / 224) ** 2 / 130, 88e6))
    profiler = ArithmeticProfiler(Unfetched(), executor, Checkpoints(tmp_path))
    costs = CostModel(profiler, 1, round(0.8 * images), round(0.2 * images))
    recipe, fixed = find_recipe("default", **given), frozenset(given)
    profiler.profile(recipe.settings_for(Entry("dinov2-small", 128)), images)
    budget = TimeBudget(seconds, time.monotonic(), True, fixed)
    planner = MixPlanner(recipe, costs, fixed, side)
    return planner.plan([Entry.parse(each) for each in done], budget, suited=suited).mix


def kinds(mix):
    return [Entry.parse(each).kind for each in mix]


def test_more_time_never_buys_fewer_members(tmp_path):
    plans = [plan(tmp_path, seconds) for seconds in (1, 60, 120, 300, 600, 1200, 1e5)]
    assert plans[0] == ("convnext-tiny:128",)
    assert [len(each) for each in plans] == sorted(map(len, plans))
    assert "dinov2-base" not in kinds(plans[2])
    assert all(any("resnet50" in kind for kind in each) for each in plans[3:])
    assert sorted(plans[-1]) == sorted(find_recipe("default").mix)


def test_what_is_trained_stays_and_the_rest_fits_the_time_that_is_left(tmp_path):
    done = ("dinov2-small:168",)
    assert plan(tmp_path, 1, done=done) == done
    longer = plan(tmp_path, 1e5, done=done)
    assert (longer[:1], kinds(longer).count("dinov2-small"), len(longer)) == (done, 1, 6)


def test_small_images_get_more_members_instead_of_more_pixels(tmp_path):
    small, large = (plan(tmp_path, 580, side=side) for side in (100, 500))
    assert len(small) > len(large)
    assert {Entry.parse(each).size for each in small} == {128}


def test_time_goes_to_a_larger_frozen_member_or_to_fine_tuning_as_the_data_asks(tmp_path):
    easy, hard = (plan(tmp_path, 580, suited=suited) for suited in (True, False))
    assert "dinov2-base:224" in easy
    assert {"resnet50-tuned", "convnext-tiny-tuned"} <= set(kinds(hard))


def test_few_images_get_frozen_members_and_augmented_views(tmp_path):
    assert sorted(plan(tmp_path, 1200, images=30)) == [
        f"{kind}::8" for kind in ("convnext-tiny", "dinov2-base", "dinov2-small", "resnet50")
    ]
    assert "resnet50-tuned" in kinds(plan(tmp_path, 1200, images=30, epochs=2))


@pytest.mark.parametrize("members", [1, 2, 3, 7])
@pytest.mark.parametrize("seconds", [1, 600, 1e5])
def test_a_number_of_members_is_kept_whatever_the_time(tmp_path, members, seconds):
    assert len(plan(tmp_path, seconds, members=members)) == members


def test_flags_hold_for_every_kind_and_frozen_members_never_repeat():
    networks = plan_networks(find_recipe("default", members=8, size=20, epochs=2), seed=0)
    assert [spec.settings.size for spec in networks[:3]] == [14, 20, 32]
    assert [spec.epochs for spec in networks] == [0, 2, 0, 0, 2, 2, 2, 2]
    assert networks[1].settings.architecture == "resnet50"


@pytest.mark.parametrize(
    "given", [{"architecture": "vgg16"}, {"weights": "none"}, {"frozen_stride": 32}]
)
def test_a_network_of_the_users_own_ends_the_mix(given):
    own, plain = (find_recipe(name, **given) for name in ("default", "resnet50"))
    assert dict(own) == dict(plain) | {"name": "default", "augmentation": "auto"}


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ({"mix": ["dino"]}, "no kind of member 'dino'; choose from convnext-tiny"),
        ({"mix": ["resnet50:big"]}, "is not KIND"),
        ({"mix": ["resnet50:4"]}, "size"),
        ({"mix": ["resnet50-tuned::1.5"]}, "steps"),
        ({"mix": ["resnet50"], "members": 2}, "none to repeat"),
        ({"mix": ["resnet50"], "perturbation": "pepa"}, "ridge head cannot"),
        ({"mix": ["a"], "kinds": {"a": {"perturbation": "pepa"}}}, "cannot have perturbed"),
    ],
)
def test_a_bad_mix_is_explained(given, complaint):
    with pytest.raises(InvalidInputError, match=complaint):
        find_recipe("default", **given)


def test_a_download_is_announced_and_pinned(cli, data, monkeypatch):
    asked = []

    def offline(*arguments, revision):
        asked.append(revision)
        raise OSError("no network")

    monkeypatch.setattr(pretrained.huggingface_hub, "try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr(pretrained.huggingface_hub, "hf_hub_download", offline)
    refused = cli("train", data, "--name", "t", fails=True).err
    assert "timm/convnext_tiny.fb_in22k (178 MB, Apache-2.0)" in refused
    assert asked == [pretrained.PRETRAINED["convnext-tiny"].revision]


@pytest.mark.parametrize(("steps", "first"), [(0, 1), (5, 0)])
def test_a_frozen_member_votes_first_even_if_it_is_the_weaker(tmp_path, steps, first):
    manifest = colour_bundle(tmp_path).manifest
    strong, weak = manifest.members
    members = strong, weak.model_copy(update={"details": {"steps": steps}})
    targets = np.arange(30) % 3
    right = 0.1 + 0.7 * np.eye(3)[targets]
    part = LabelledOutputs(np.stack([right, np.full_like(right, 1 / 3)]), targets)
    bare = manifest.model_copy(update={"members": members})
    assert fit_version(bare, {"tuning": part, "check": part}, "mean").first_voter == first
