import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn.metrics import log_loss

from polyvote.errors import InvalidInputError
from polyvote.fusion import RULES, Fusion, fit_fusion
from polyvote.metrics import measure


@st.composite
def elections(draw):
    """Probabilities of shape [members, images, classes], and each image's true class."""
    members, images, classes = (draw(st.integers(low, 7)) for low in (1, 1, 2))
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    probabilities = random.dirichlet(np.ones(classes), (members, images))
    return probabilities, random.integers(classes, size=images)


def ballots(*votes, classes=3):
    """One image, and members that are each fairly sure of their vote."""
    return (np.eye(classes)[list(votes)] * 0.7 + 0.3 / classes)[:, None]


@pytest.mark.parametrize("rule", RULES)
@given(elections())
def test_every_rule_gives_a_distribution_that_its_winner_tops(rule, election):
    fused = fit_fusion(*election).fuse(election[0], rule)
    assert np.allclose(fused.probabilities.sum(axis=1), 1)
    assert (fused.probabilities >= 0).all()
    chosen = np.take_along_axis(fused.probabilities, fused.winners[:, None], axis=1)[:, 0]
    assert (chosen == fused.probabilities.max(axis=1)).all()


@pytest.mark.parametrize("rule", RULES)
@given(elections())
def test_an_image_is_fused_the_same_alone_as_in_a_batch(rule, election):
    fusion, members = fit_fusion(*election), election[0]
    together, alone = fusion.fuse(members, rule), fusion.fuse(members[:, -1:], rule)
    assert alone.winners[0] == together.winners[-1]
    assert np.allclose(alone.probabilities[0], together.probabilities[-1])


def test_one_sure_member_sways_the_mean_but_not_the_majority():
    members = np.array([[[0.6, 0.4]], [[0.6, 0.4]], [[0.0, 1.0]]])
    mean, majority = Fusion().fuse(members), Fusion().fuse(members, "majority")
    assert (mean.winners[0], majority.winners[0]) == (1, 0)
    assert mean.probabilities[0] == pytest.approx([0.4, 0.6])
    assert majority.probabilities[0] == pytest.approx([2 / 3, 1 / 3])


@pytest.mark.parametrize(
    ("votes", "ranking", "winner"),
    [
        ((0, 1, 2), None, 0),
        ((0, 1, 2), (2, 0, 1), 2),
        ((0, 1, 1), (0, 1, 2), 1),
        # The best member's class is out of the running, so the next best decides.
        ((0, 0, 1, 1, 2), (4, 3, 0, 1, 2), 1),
    ],
)
def test_the_best_member_breaks_a_deadlock(votes, ranking, winner):
    assert Fusion(rule="majority", ranking=ranking).fuse(ballots(*votes)).winners[0] == winner


def test_members_are_ranked_by_accuracy_and_then_by_belief():
    members = np.array([[[0.4, 0.6]], [[0.7, 0.3]], [[0.9, 0.1]]])
    assert fit_fusion(members, np.array([0])).ranking == (2, 1, 0)


def test_an_unknown_rule_lists_the_known_ones():
    with pytest.raises(InvalidInputError, match="mean, "):
        Fusion().fuse(ballots(0), "median")


@given(elections())
def test_metrics_agree_with_scipy_and_scikit_learn(election):
    members, targets = election
    fused = Fusion().fuse(members)
    found = measure(fused, members, targets, [f"m{i}" for i in range(len(members))])
    right = int((fused.winners == targets).sum())
    interval = binomtest(right, len(targets)).proportion_ci(method="wilson")
    assert found.accuracy == pytest.approx(right / len(targets))
    assert found.accuracy_interval == pytest.approx(tuple(interval), abs=1e-6)
    classes = range(members.shape[2])
    assert found.log_loss == pytest.approx(log_loss(targets, fused.probabilities, labels=classes))
