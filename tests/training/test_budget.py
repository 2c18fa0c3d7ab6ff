import math
import time
from types import SimpleNamespace

import pytest

from polyvote.app.api import training as api
from polyvote.training import loop, pipeline, trainer
from polyvote.training.loop import TrainStep
from polyvote.training.recipes import find_recipe, plan_networks
from polyvote.training.scheduling import budget as budgets
from polyvote.training.scheduling import executor
from polyvote.training.scheduling.budget import TimeBudget
from polyvote.training.scheduling.costs import CostModel
from polyvote.training.scheduling.executor import Profile
from tests.training.conftest import TINY


def known_costs(workers=1, slowdown=1):
    """A machine on which an epoch of 1,000 images takes 10 s at 128 px."""

    def profile(settings, train_images):
        return Profile(0.01 * slowdown * (settings.size / 128) ** 2, 0)

    return CostModel(SimpleNamespace(profile=profile), workers, 1000, 0)


def budget(seconds, fill=True, spent=0, **given):
    return TimeBudget(seconds, time.monotonic() - spent, fill, frozenset(given))


@pytest.mark.parametrize(
    ("seconds", "fill", "given", "size", "members"),
    [
        (20, True, {}, 128, 1),
        (120, True, {}, 128, 3),  # with fewer epochs
        (420, True, {}, 160, 3),
        (1300, True, {}, 224, 5),
        (1e6, True, {}, 224, 18),
        (1e6, False, {}, 224, 6),
        (420, True, {"size": 128}, 128, 5),
        (120, True, {"epochs": 8}, 128, 1),
        (120, True, {"members": 9}, 128, 9),
    ],
)
def test_size_and_members_follow_the_time(seconds, fill, given, size, members):
    planned = budget(seconds, fill, **given).plan(find_recipe("resnet50", **given), known_costs())
    assert (planned.size, planned.members) == (size, members)


def test_more_workers_make_more_members_in_the_same_time():
    recipe = find_recipe("resnet50", size=128)
    plans = (budget(420, size=128).plan(recipe, known_costs(workers)) for workers in (1, 2, 3))
    assert [plan.members for plan in plans] == [5, 10, 15]


def two_members(recipe="resnet50", **changes):
    return plan_networks(find_recipe(recipe, size=128, members=2, **changes), seed=0)


def duration(budget, networks, optional=False):
    return budget.duration(networks, known_costs(), None, optional=optional)


def test_the_time_left_is_shared_between_the_members_left():
    first = duration(budget(300, spent=91), two_members())
    assert (first.epochs, first.loop_seconds(0.01)) == (math.inf, pytest.approx(98.9, abs=0.5))
    assert duration(budget(300, fill=False), two_members()).epochs == 8


@pytest.mark.parametrize("given", [{}, {"members": 2}])
def test_a_network_is_given_up_rather_than_left_untrained_or_late(given):
    late = budget(300, spent=290, **given)
    assert duration(late, two_members()[1:], optional=True) is None
    assert duration(late, two_members("pep-all")[1:], optional=True) is None


def test_a_recipes_ceiling_leaves_out_reading_and_starves_no_only_member():
    assert budget(300, fill=False, spent=5000).after(100).left() == pytest.approx(191, abs=0.5)
    assert duration(budget(1, fill=False), two_members()).loop_seconds(0.01) == pytest.approx(30)


@pytest.mark.parametrize("slowdown", [1, 10, 40, 1000])
def test_steps_timed_at_a_busy_moment_take_no_time_from_training(slowdown):
    first = budget(60, spent=10).duration(
        two_members()[:1], known_costs(slowdown=slowdown), None, optional=False
    )
    assert first.loop_seconds(0.01) == pytest.approx(48.2 - 1.1, abs=0.5)


def test_time_that_a_plan_leaves_over_goes_to_more_members():
    requested = find_recipe("resnet50", size=128, epochs=8)
    done = requested.model_copy(update={"members": 1})
    assert budget(420, spent=90, epochs=8).extended(requested, done, known_costs()).members == 4
    assert budget(420, spent=90, members=1).extended(requested, done, known_costs()).members == 1
    assert budget(420, fill=False, spent=90).extended(requested, done, known_costs()).members == 1


def test_the_mixed_recipe_keeps_its_three_architectures():
    assert budget(30).plan(find_recipe("mixed"), known_costs()).members == 3


@pytest.fixture
def clock(monkeypatch):
    """For training alone: a step takes a second, and nothing else takes any time."""
    now, step = [time.monotonic()], TrainStep.__call__

    def timed_step(*arguments):
        now[0] += 1
        return step(*arguments)

    monkeypatch.setattr(TrainStep, "__call__", timed_step)
    for module in (api, pipeline, trainer, budgets, executor, loop):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: now[0]))


@pytest.fixture
def busy_while_timing(monkeypatch):
    monkeypatch.setattr(executor, "profile_network", lambda *_: Profile(100, 1000))


@pytest.mark.usefixtures("clock", "busy_while_timing")
@pytest.mark.parametrize(("flags", "members"), [([], 1), (["--epochs", 3], 2)])
def test_a_limit_is_used_although_the_machine_seemed_too_slow(cli, data, flags, members):
    printed = cli("train", data, "--name", "t", *TINY, *flags, "--time-limit", 45, "--json")
    steps = [member["details"]["steps"] for member in printed.json()["members"]]
    assert len(steps) == members
    assert 36 <= sum(steps) <= 45


@pytest.mark.usefixtures("clock")
def test_networks_that_find_no_time_are_given_up_and_not_recorded(cli, data):
    flags = "--members", 3, "--perturbation", "pepa", "--copies", 2, "--time-limit", 36
    printed = cli("train", data, "--name", "t", *TINY, *flags, "--json")
    names = [member["name"] for member in printed.json()["members"]]
    assert names == ["m1", "m1-pepa1", "m1-pepa2"][: len(names)]
    assert f"Time is up, with {9 - len(names)} networks not trained" in printed.err
    assert printed.json()["training"]["settings"]["members"] == 1


@pytest.mark.usefixtures("clock")
def test_the_printed_flags_repeat_a_plan_that_the_clock_made(cli, data):
    def plan(manifest):
        return [
            (each["seed"], each["preprocessing"], each["details"]) for each in manifest["members"]
        ]

    command = "train", data, "--name", "t", *TINY, "--json"
    printed = cli(*command, "--time-limit", 60)
    timed, settings = printed.json(), printed.json()["training"]["settings"]
    steps = [member["details"]["steps"] for member in timed["members"]]
    assert (settings["time_limit_s"], settings["members"]) == (60, len(steps))
    assert settings["plan"]["steps"] == steps
    assert len(steps) > 1

    flags = settings["plan"]["flags"]
    assert f"`{flags}`" in printed.err
    first, second = (cli(*command, *flags.split()).json() for _ in range(2))
    assert plan(first) == plan(timed)
    assert first["members"] == second["members"]


@pytest.mark.usefixtures("clock")
def test_the_flags_of_a_plan_that_fitted_give_the_very_same_members(cli, data, tmp_path):
    (tmp_path / "brief.toml").write_text(
        'extends = "resnet50"\nepochs = 3\nusual_time_s = 52\nsmallest_size = 32\nsize = 64'
    )
    unsized = [flag for flag in TINY if flag not in ("--size", 32)]
    command = "train", data, "--name", "t", *unsized, "--recipe", tmp_path / "brief.toml", "--json"
    planned = cli(*command).json()
    flags = planned["training"]["settings"]["plan"]["flags"]
    assert flags == "--size 32 --members 2 --epochs 3"
    assert cli(*command, *flags.split()).json()["members"] == planned["members"]
