import math
import time

import pytest

from tests.training.conftest import TINY
from training.budget import Budget
from training.costs import Costs, Pace
from training.plans import plan_networks
from training.recipes import find_recipe
from training.workspace import Facts


class KnownCosts(Costs):
    """A machine on which an epoch of 1,000 images takes 10 s at 128 px."""

    def __init__(self):
        self.learned, self.held_out = 1000, 0

    def pace(self, settings):
        return Pace(0.01 * (settings.size / 128) ** 2, 0)


def budget(seconds, fill=True, spent=0, **given):
    return Budget(seconds, time.monotonic() - spent, fill, frozenset(given))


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
    planned = budget(seconds, fill, **given).plan(find_recipe("default", **given), KnownCosts())
    assert (planned.size, planned.members) == (size, members)


def test_the_time_left_is_shared_between_the_members_left():
    networks = plan_networks(find_recipe("default", size=128, members=2), seed=0)
    length = budget(300, spent=91).length(networks, KnownCosts(), None)
    assert (length.epochs, length.seconds) == (math.inf, pytest.approx(100 - 3.5, abs=0.5))
    assert budget(300, fill=False).length(networks, KnownCosts(), None).epochs == 8


def test_a_member_is_given_up_rather_than_left_untrained():
    first, second = plan_networks(find_recipe("default", size=128, members=2), seed=0)
    last = first, Facts(seconds=100, loop_seconds=90, details={}, member=None)
    assert budget(300, spent=280).length([second], KnownCosts(), last) is None
    assert budget(300, spent=280, members=2).length([second], KnownCosts(), last).seconds > 0


def test_a_time_limit_ends_with_a_registered_ensemble(cli, data):
    printed = cli("train", data, "--name", "t", *TINY, "--time-limit", 6, "--json")
    assert "That needs about 0:00:06" in printed.err
    assert printed.json()["training"]["settings"]["time_limit_s"] == 6
    assert all(member["details"]["epochs"] > 0 for member in printed.json()["members"])
