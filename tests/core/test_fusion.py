from functools import partial
from string import ascii_lowercase
from unittest.mock import Mock

import numpy as np
import pyrankvote
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.stats import binomtest, sem
from sklearn.linear_model import Ridge
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import cross_val_predict

from polyvote.common.arrays import softmax
from polyvote.common.errors import InvalidInputError
from polyvote.ensembling.fusion import RULES, Fusion, fit_fusion, weigh_by_loss
from polyvote.ensembling.metrics import euc, measure
from polyvote.models.manifest import Manifest, Member

MEMBER = Member(
    name="m", sha256="0" * 64, labels=("a", "b"), preprocessing={"height": 8, "width": 8}
)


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
def test_every_rule_gives_a_distribution_and_votes_choose_only_the_label(rule, election):
    fused = fit_fusion(*election).fuse(election[0], rule)
    assert np.allclose(fused.probabilities.sum(axis=1), 1)
    assert (fused.probabilities >= 0).all()
    if rule in ("majority", "irv", "stv"):
        assert fused.probabilities == pytest.approx(election[0].mean(axis=0))
    else:
        assert (fused.winners == fused.probabilities.argmax(axis=1)).all()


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
    assert majority.probabilities[0] == pytest.approx([0.4, 0.6])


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
    found = measure(
        fused, members, targets, [f"m{i}" for i in range(len(members))], ascii_lowercase
    )
    right = int((fused.winners == targets).sum())
    interval = binomtest(right, len(targets)).proportion_ci(method="wilson")
    assert found.accuracy == pytest.approx(right / len(targets))
    assert found.accuracy_interval == pytest.approx(tuple(interval), abs=1e-6)
    classes = range(members.shape[2])
    assert found.log_loss == pytest.approx(log_loss(targets, fused.probabilities, labels=classes))


def answers(skills, images, classes=4, seed=0):
    """Members of the given skills, and the truth. Errors are partly shared, as real ones are."""
    random = np.random.default_rng(seed)
    targets = random.integers(classes, size=images)
    noise = random.normal(size=(len(skills) + 1, images, classes))
    signal = np.multiply.outer(skills, np.eye(classes)[targets])
    return softmax(1.5 * (signal + 0.7 * noise[1:] + 0.7 * noise[0])), targets


def accuracy(fusion, rule, members, targets):
    return (fusion.fuse(members, rule).winners == targets).mean()


def test_weights_minimise_the_log_loss_under_their_prior():
    members, targets = answers([2, 1, 0], 200)
    beliefs = members[:, np.arange(200), targets]

    def loss(logits):
        weights = softmax(logits)
        return -np.log(weights @ beliefs).sum() - 20 * np.log(weights).mean()

    best = softmax(minimize(loss, np.zeros(3)).x)
    fusion = fit_fusion(members, targets, "weighted")
    assert fusion.weights == pytest.approx(best, abs=1e-4)
    assert np.allclose(fusion.fuse(members).probabilities, np.tensordot(fusion.weights, members, 1))


def test_half_the_loss_counts_sixteen_times_even_if_seen_on_fewer_images():
    beliefs = np.repeat(np.exp([[-0.2], [-0.4], [-0.2]]), 50_000, axis=1)
    members, targets = np.stack([beliefs, 1 - beliefs], axis=2), np.zeros(50_000, int)
    members[2, 10_000:] = 0
    assert weigh_by_loss(members, targets) == pytest.approx([16 / 33, 1 / 33, 16 / 33], abs=0.002)
    assert weigh_by_loss(members[:, :1], targets[:1]) == pytest.approx([1 / 3] * 3, abs=0.04)


@pytest.mark.parametrize("classes", [4, 100])
@pytest.mark.parametrize("rule", ["weighted", "ridge"])
def test_learned_rules_beat_the_mean_where_some_members_are_poor(rule, classes):
    fusion = fit_fusion(*answers([3, 0, 0, 0], 1000, classes))
    unseen = answers([3, 0, 0, 0], 1000, classes, seed=1)
    assert accuracy(fusion, rule, *unseen) > accuracy(fusion, "mean", *unseen) + 0.03


@pytest.mark.parametrize("images", [1, 3, 10, 30])
@pytest.mark.parametrize("rule", ["weighted", "ridge"])
def test_a_small_tuning_split_does_no_harm(rule, images):
    unseen = answers([2.5] * 6, 2000, seed=99)
    fusions = [fit_fusion(*answers([2.5] * 6, images, seed=seed)) for seed in range(20)]
    found = np.mean([accuracy(fusion, rule, *unseen) for fusion in fusions])
    assert found > accuracy(Fusion(), "mean", *unseen) - 0.005


@pytest.mark.parametrize("classes", [4, 100])
def test_ridge_still_predicts_a_class_that_the_tuning_split_lacks(classes):
    members, targets = answers([4] * 3, 3000, classes)
    fusion = fit_fusion(members[:, targets != 0], targets[targets != 0])
    lacking = members[:, targets == 0], 0
    assert fusion.ridge.coefficients
    assert accuracy(fusion, "ridge", *lacking) > accuracy(fusion, "mean", *lacking) - 0.03


def test_ridge_agrees_with_refitting_scikit_learn_without_each_image():
    members, targets = answers([2, 1, 0], 30, classes=3)
    features, mean = np.hstack(members), members.mean(axis=0)
    errors = np.eye(3)[targets] - mean

    def assured_gain(penalty):
        left_out = cross_val_predict(Ridge(penalty, fit_intercept=False), features, errors, cv=30)
        gains = (errors**2 - (errors - left_out) ** 2).sum(axis=1)
        return gains.mean() - sem(gains)

    penalty = max(3 * np.logspace(-2, 3, 11), key=assured_gain)
    scores = mean + Ridge(penalty, fit_intercept=False).fit(features, errors).predict(features)
    fusion = fit_fusion(members, targets, "ridge")
    fused, valid = fusion.fuse(members), (scores > 0).all(axis=1)
    assert fusion.ridge.penalty == pytest.approx(penalty)
    assert (fused.winners == scores.argmax(axis=1)).all()
    assert fused.probabilities[valid] == pytest.approx(scores[valid], abs=1e-5)


def test_a_huge_ensemble_has_a_small_manifest_and_every_rule_works():
    members, targets = answers([4] * 108, 20, classes=1000)
    fusion = fit_fusion(members, targets)
    stored = fusion.model_dump_json()
    assert len(stored) < 1_200_000
    assert Fusion.model_validate_json(stored) == fusion
    for rule in RULES:
        assert fusion.fuse(members[:, :3], rule).probabilities.sum(axis=1) == pytest.approx(1)


@pytest.mark.parametrize(("count", "classes"), [(2, 3), (3, 4), (4, 3), (6, 5), (9, 4), (7, 12)])
@pytest.mark.parametrize("rule", ["irv", "stv"])
def test_ranked_rules_agree_with_pyrankvote_wherever_it_tosses_no_coin(
    rule, count, classes, monkeypatch
):
    coin = Mock(wraps=pyrankvote.helpers.random)
    monkeypatch.setattr(pyrankvote.helpers, "random", coin)
    elect = {
        "irv": pyrankvote.instant_runoff_voting,
        "stv": partial(pyrankvote.single_transferable_vote, number_of_seats=1),
    }[rule]
    members = np.random.default_rng(0).dirichlet(np.ones(classes), (count, 150))
    candidates = [pyrankvote.Candidate(str(label)) for label in range(classes)]
    compared = 0
    for image, winner in enumerate(Fusion().fuse(members, rule).winners):
        coin.reset_mock()
        orders = np.argsort(-members[:, image])
        result = elect(candidates, [pyrankvote.Ballot([candidates[c] for c in o]) for o in orders])
        if not coin.mock_calls:
            assert result.get_winners() == [candidates[winner]]
            compared += 1
    assert compared > 50


def test_a_runoff_passes_on_the_votes_of_the_last():
    members = np.array([[[0.8, 0.1, 0.1]]] * 3 + [[[0.2, 0.5, 0.3]]] * 3 + [[[0.1, 0.3, 0.6]]])
    assert Fusion(rule="irv").fuse(members).winners[0] == 1


@pytest.mark.parametrize(("second", "winner"), [([0.125, 0.875], 1), ([0.25, 0.75], 0)])
def test_a_full_tie_goes_to_mean_probability_and_then_to_the_first_class(second, winner):
    fused = Fusion(rule="stv").fuse(np.array([[second], [[0.75, 0.25]]]))
    assert fused.winners[0] == winner


@pytest.mark.parametrize("rule", ["weighted", "ridge"])
def test_a_learned_rule_needs_fitting(rule):
    stored = Fusion.model_validate_json('{"rule": "majority", "ranking": [1, 0]}')
    with pytest.raises(InvalidInputError, match=r"none was fitted.*mean, majority, irv, stv"):
        stored.choose(rule)
    with pytest.raises(InvalidInputError, match="none was fitted"):
        Manifest.of("pair", [MEMBER, MEMBER], rule)


@pytest.mark.parametrize(
    ("fusion", "problem"),
    [
        ({"weights": [1.0]}, "one weight for each member"),
        ({"weights": [0, 0]}, "greater than 0"),
        ({"ridge": {"penalty": 1, "coefficients": [0.5] * 6}}, "do not suit"),
    ],
)
def test_a_manifest_refuses_a_fusion_that_does_not_suit_it(fusion, problem):
    stored = Manifest.of("pair", [MEMBER, MEMBER]).model_dump()
    with pytest.raises(ValueError, match=problem):
        Manifest.model_validate(stored | {"fusion": fusion})


@given(elections(), st.sampled_from([1, 9]))
def test_euc_agrees_with_scikit_learn_even_with_ties_and_absent_classes(election, decimals):
    members, targets = election
    assume(len(set(targets)) > 1)
    scores = Fusion().fuse(members).probabilities.round(decimals)
    areas = [roc_auc_score(targets == label, scores[:, label]) for label in set(targets)]
    assert euc(scores, targets) == pytest.approx(100 - 100 * np.mean(areas))


def test_euc_needs_two_classes():
    with pytest.raises(InvalidInputError, match="two classes"):
        euc(np.array([[0.9, 0.1]]), np.array([0]))
