import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from polyvote.common.arrays import softmax
from polyvote.common.options import PredictOptions
from polyvote.ensembling.fusion import RULES
from polyvote.ensembling.metrics import log_loss
from polyvote.images.preprocessing import Preprocessing
from polyvote.inference.pipeline import Item
from polyvote.inference.postprocessing import Postprocessor
from polyvote.models.fitting import LabelledOutputs, fit_version
from polyvote.models.manifest import Manifest, Member

LABELS, WAY = tuple("abcd"), Preprocessing(height=8, width=8)
BARE = Manifest.of(
    "e", [Member(name=n, sha256=n * 64, labels=LABELS, preprocessing=WAY) for n in "abc"]
)


def simulated(random, images, sharpness=1.0):
    """The truth is drawn from probabilities that the members know, but for noise and sharpness."""
    logits = random.normal(0, 3, (images, 4))
    truth = (logits + random.gumbel(size=logits.shape)).argmax(axis=1)
    return LabelledOutputs(
        softmax(sharpness * logits + random.normal(0, 0.3, (3, images, 4))), truth
    )


def fitted(random, images, sharpness=1.0, rule="mean"):
    parts = {name: simulated(random, images, sharpness) for name in ("tuning", "check")}
    return fit_version(BARE, parts, rule)


def predictions(manifest, members, **chosen):
    return Postprocessor(manifest, PredictOptions(**chosen)).answer(
        [Item("", output=own) for own in members.swapaxes(0, 1)]
    )


@given(st.integers(0, 99), st.sampled_from([0.2, 1, 30]), st.sampled_from(list(RULES)))
def test_calibration_never_changes_a_label(seed, sharpness, rule):
    random = np.random.default_rng(seed)
    manifest, new = fitted(random, 30, sharpness, rule), simulated(random, 20, sharpness).members
    raw = predictions(manifest, new, calibrate=False)
    for ours, theirs in zip(predictions(manifest, new), raw, strict=True):
        shares = list(ours.probabilities.values())
        assert (ours.label, ours.confidence) == (theirs.label, ours.probabilities[ours.label])
        assert ours.prediction_set[0] == ours.label
        assert (sum(shares), ours.uncertainty.entropy) == pytest.approx((1, stats.entropy(shares)))
        assert 0 <= ours.uncertainty.disagreement <= ours.uncertainty.entropy + 1e-12


@pytest.mark.parametrize("sharpness", [0.4, 2.5])
def test_the_temperature_undoes_too_much_or_too_little_confidence(sharpness):
    random = np.random.default_rng(0)
    manifest, new = fitted(random, 3000, sharpness), simulated(random, 3000, sharpness)
    assert manifest.calibration.temperature == pytest.approx(sharpness, rel=0.15)
    losses = [
        log_loss(
            Postprocessor(manifest, PredictOptions(calibrate=on)).fuse(new.members)[0], new.targets
        )
        for on in (True, False)
    ]
    assert losses[0] < 0.9 * losses[1]


@pytest.mark.parametrize("coverage", [0.8, 0.95])
@pytest.mark.parametrize("chosen", [{}, {"mode": "adaptive"}, {"fusion": "ridge"}])
def test_sets_hold_the_truth_as_often_as_was_asked(coverage, chosen):
    """Each of 40 images in turn is the new one, so the guarantee holds exactly."""
    random, held = np.random.default_rng(0), []
    tuning, (members, truth) = simulated(random, 40), simulated(random, 40)
    for new in np.eye(40, dtype=bool):
        parts = {"tuning": tuning, "check": LabelledOutputs(members[:, ~new], truth[~new])}
        manifest = fit_version(BARE, parts, "mean")
        voted = manifest.mask_skipped(members[:, new], chosen.get("mode"))
        [answer] = predictions(manifest, voted, coverage=coverage, **chosen)
        held.append(LABELS[truth[new][0]] in answer.prediction_set)
        unsure = len(answer.prediction_set) != 1 or answer.confidence < coverage
        assert answer.needs_review == unsure
    assert coverage - 1e-9 <= np.mean(held) <= coverage + 0.1  # one image in each class of ten


@pytest.mark.parametrize("own", ["mean", "majority"])
@pytest.mark.parametrize("calibrate", [True, False])
@pytest.mark.parametrize("rule", RULES)
def test_members_who_are_barely_sure_give_a_barely_sure_answer(own, calibrate, rule):
    manifest = fitted(np.random.default_rng(0), 50, rule=own)
    members = np.tile([0.26, 0.25, 0.25, 0.24], (3, 1, 1))
    [answer] = predictions(manifest, members, fusion=rule, calibrate=calibrate)
    assert answer.confidence < 0.35
    assert (answer.agreement, answer.needs_review) == (answer.label == "a", True)
    assert answer.uncertainty.entropy > 1.3
    calibration_status = Postprocessor(
        manifest, PredictOptions(fusion=rule, calibrate=calibrate)
    ).calibration_status
    assert (calibration_status.calibrated, bool(answer.prediction_set)) == (calibrate, calibrate)


def test_a_set_holds_its_label_where_the_check_split_was_surer_than_the_image():
    sure = LabelledOutputs(np.tile(np.eye(4) * 0.996 + 0.001, (3, 10, 1)), np.tile(range(4), 10))
    manifest = fit_version(BARE, {"tuning": sure, "check": sure}, "majority")
    outvoted = np.array([[[0.5, 0.4, 0.05, 0.05]]] * 2 + [[[0.01, 0.97, 0.01, 0.01]]])
    [answer] = predictions(manifest, outvoted, coverage=0.1, top_k=1)
    assert (answer.prediction_set, list(answer.probabilities)) == (["a"], ["a"])
    assert answer.needs_review
    assert answer.review_reasons == ["The members' vote chose a label that is not the likeliest."]


@pytest.mark.parametrize(
    ("answers", "truth", "beaten"),
    [
        ("a" * 40, "a" * 36 + "b" * 4, False),  # 90%, by always saying the commonest
        ("a" * 36 + "bbba", "a" * 36 + "b" * 4, True),
        ("ab" * 9 + "ba", "a" * 9 + "b" * 10 + "a", False),  # 55%, as a coin may get
        ("ab", "ab", True),
    ],
)
def test_a_version_must_beat_guessing_by_more_than_luck(answers, truth, beaten):
    answers, truth = (np.array(list(map(LABELS.index, each))) for each in (answers, truth))
    members = np.tile(np.eye(4)[answers] * 0.6 + 0.1, (3, 1, 1))
    parts = {
        n: LabelledOutputs(members[:, i::2], truth[i::2]) for i, n in enumerate(("tuning", "check"))
    }
    assert fit_version(BARE, parts, "mean").guesses != beaten


@pytest.mark.parametrize(
    ("images", "chosen", "calibrated", "why"),
    [
        (18, {}, True, "needs 19 check images, and there were 18"),
        (50, {"coverage": 0.99}, True, "needs 99 check images"),
        (50, {"calibrate": False}, False, "turned off"),
        (0, {}, False, "polyvote optimize"),
    ],
)
def test_no_guarantee_is_implied_where_there_is_none(images, chosen, calibrated, why):
    random = np.random.default_rng(0)
    manifest = fitted(random, images) if images else BARE
    calibration_status = Postprocessor(manifest, PredictOptions(**chosen)).calibration_status
    assert (calibration_status.calibrated, calibration_status.coverage) == (calibrated, None)
    assert why in calibration_status.note
    [answer] = predictions(manifest, simulated(random, 1).members, **chosen)
    assert answer.prediction_set is None


def test_disagreement_tells_a_quarrel_from_shared_doubt():
    quarrel, doubt = np.eye(4)[:3], np.tile([1 / 3, 1 / 3, 1 / 3, 0], (3, 1))
    found = [each.uncertainty for each in predictions(BARE, np.stack([quarrel, doubt], axis=1))]
    assert [each.entropy for each in found] == pytest.approx([np.log(3)] * 2)
    assert [each.disagreement for each in found] == pytest.approx([np.log(3), 0])


def test_the_sets_hold_a_rare_class_as_often_as_the_others():
    """The members seldom believe in `d`, so one threshold for all classes would always miss it."""

    def draw(images):
        targets = random.choice(4, images, p=[0.32, 0.32, 0.32, 0.04])
        logits = random.normal(size=(3, images, 4)) + 5 * np.eye(4)[targets] * [1, 1, 1, 0.3]
        logits[:, targets == 3, 0] += 5
        return LabelledOutputs(np.exp(logits) / np.exp(logits).sum(2, keepdims=True), targets)

    random = np.random.default_rng(0)
    manifest = fit_version(BARE, {"tuning": draw(300), "check": draw(2500)}, "mean")
    members, targets = draw(2500)
    answers = predictions(manifest, members)
    held = np.array([LABELS[t] in a.prediction_set for t, a in zip(targets, answers, strict=True)])
    assert min(held[targets == target].mean() for target in range(4)) >= 0.9
    assert all(answer.prediction_set[0] == answer.label for answer in answers)
