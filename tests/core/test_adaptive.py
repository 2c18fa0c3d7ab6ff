import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from polyvote import Ensemble
from polyvote.common.arrays import softmax
from polyvote.common.errors import InvalidInputError
from polyvote.engines.selection import REFERENCE_OPTIONS
from polyvote.ensembling.early_exit import EarlyExit, confirm, fit_early_exit
from polyvote.ensembling.fusion import Fusion
from tests.support.models import RED, colour_bundle, expected, picture

GREYISH = 150, 130, 110


def simulated(random, images, members=6, classes=4, noise=1.5):
    """Members who share each image's evidence, and each add noise of their own."""
    evidence = random.normal(0, 1.5, (images, classes))
    evidence[:, 0] += random.normal(6, 2.5, images)
    return softmax(evidence + random.normal(0, noise, (members, images, classes)))


@given(st.integers(0, 1000), st.integers(1, 9), st.integers(2, 5))
def test_the_unfitted_rule_never_changes_a_label(seed, members, classes):
    answers = simulated(np.random.default_rng(seed), 200, members, classes, noise=8)
    assert confirm(EarlyExit.certain(tuple(range(members))), answers).agreement == 1


@given(st.integers(0, 1000), st.integers(1, 6))
def test_under_weights_the_unfitted_rule_keeps_the_weighted_label(seed, members):
    random = np.random.default_rng(seed)
    answers, weights = simulated(random, 200, members, noise=8), random.dirichlet([1] * members)
    rule = EarlyExit.certain(tuple(range(members)), tuple(weights))
    fusion = Fusion(rule="weighted", weights=tuple(weights))
    assert (fusion.fuse(rule.replay(answers)).winners == fusion.fuse(answers).winners).all()


def test_a_member_that_outweighs_the_others_votes_first_and_often_alone():
    random, weights = np.random.default_rng(0), (0.05, 0.05, 0.9)
    tuning, check = (simulated(random, 500, members=3, noise=8) for _ in range(2))
    fitted = fit_early_exit(tuning, check, weights)
    assert (fitted.order[0], fitted.rule, fitted.confirmation.agreement) == (2, "weighted", 1)
    assert fitted.confirmation.mean_voters < 1.2


@pytest.mark.parametrize(("images", "most_voters"), [(20, 3.5), (90, 2.5), (2000, 2)])
@pytest.mark.parametrize("noise", [1, 2])
def test_a_fitted_rule_keeps_new_labels_and_saves_work(images, most_voters, noise):
    random, found = np.random.default_rng(0), []
    for _ in range(8):
        tuning, check, new = (simulated(random, n, noise=noise) for n in (images, images, 3000))
        found.append(confirm(fit_early_exit(tuning, check), new))
    assert np.mean([each.agreement for each in found]) >= 0.995
    assert np.mean([each.mean_voters for each in found]) <= most_voters * (1 + noise) / 2


def test_a_rule_that_the_check_split_refutes_gives_way_to_the_certain_one():
    random = np.random.default_rng(0)
    fitted = fit_early_exit(simulated(random, 500, noise=0.1), simulated(random, 500, noise=8))
    assert fitted.leads == EarlyExit.certain(fitted.order).leads
    assert fitted.confirmation.agreement == 1


def test_a_member_that_guesses_votes_last():
    random = np.random.default_rng(0)
    answers = simulated(random, 300)
    answers[1] = softmax(random.normal(0, 3, answers[1].shape))
    assert fit_early_exit(answers, answers).order[-1] == 1


def ensemble_of(tmp_path, **changes):
    bundle = colour_bundle(tmp_path, gains=(1.0, 2.0, 3.0))
    changes["early_exit"] = EarlyExit(order=(2, 0, 1), leads=(0.9, 0.9))
    manifest = bundle.manifest.model_copy(update=changes)
    return Ensemble(dataclasses.replace(bundle, manifest=manifest), REFERENCE_OPTIONS)


def test_each_image_stops_by_itself_and_lists_who_voted(tmp_path):
    images = [picture(RED), picture(GREYISH), b"junk"] * 50
    with ensemble_of(tmp_path) as ensemble:
        answers = ensemble.predict(images, mode="adaptive")
        assert not ensemble.predict(picture(RED))[0].stopped_early
    for clear, unclear in zip(answers[::3], answers[1::3], strict=True):
        assert (clear.stopped_early, [vote.member for vote in clear.votes]) == (True, ["g3.0"])
        assert clear.probabilities == pytest.approx(expected(RED, [3]), abs=1e-5)
        assert (unclear.stopped_early, len(unclear.votes)) == (False, 3)
        assert unclear.probabilities == pytest.approx(expected(GREYISH, [1, 2, 3]), abs=1e-5)


def test_a_versions_own_mode_gives_way_to_a_rule_that_needs_every_member(tmp_path):
    with ensemble_of(tmp_path, mode="adaptive") as ensemble:
        assert ensemble.predict(picture(RED))[0].stopped_early
        assert not ensemble.predict(picture(RED), mode="full")[0].stopped_early
        assert not ensemble.predict(picture(RED), fusion="irv")[0].stopped_early
        with pytest.raises(InvalidInputError, match="`mean` only"):
            ensemble.predict(picture(RED), fusion="irv", mode="adaptive")
        with pytest.raises(InvalidInputError, match="`full` or `adaptive`"):
            ensemble.predict(picture(RED), mode="fast")
