import numpy as np
import pytest
from sklearn.linear_model import Ridge

from polyvote.training import ridge_head
from polyvote.training.datasets.folds import NOT_LEARNED, cluster_folds
from polyvote.training.ridge_head import RidgeRegression


def blobs(targets, width=200, distance=3.0, seed=0):
    noise = np.random.default_rng(seed).normal(size=(len(targets), width))
    centres = np.random.default_rng(9).normal(size=(3, width)) * distance / width**0.5
    return (noise + centres[targets]).astype(np.float32)


def fit(features, targets, folds=None, widths=None):
    folds = np.arange(len(targets)) // 3 % 10 if folds is None else folds
    learned = folds != NOT_LEARNED
    widths = widths or [features.shape[1]]
    return RidgeRegression(features, widths, targets, np.flatnonzero(learned)).fit(folds, learned)


def logits(head, features):
    return features @ head.weights.numpy().T + head.bias.numpy()


def test_the_head_is_the_ridge_regression_of_the_standardised_features():
    targets = np.arange(60) % 3
    features, new = blobs(targets) * 7 + 100, blobs(targets, seed=1) * 7 + 100
    head = fit(features, targets)
    deviations = features.std(axis=0)
    scale = 1 / (deviations + 0.05 * deviations.mean())
    scale /= np.linalg.norm(deviations * scale)
    expected = Ridge(head.penalty).fit(features * scale, np.eye(3)[targets]).predict(new * scale)
    found = logits(head, new)
    for column in range(3):
        assert np.corrcoef(found[:, column], expected[:, column])[0, 1] > 0.9999


def test_labels_that_mean_nothing_score_as_guesses_even_with_copies_in_a_fold():
    targets = np.tile(np.arange(90) % 3, 2)
    features = np.tile(blobs(targets[:90], width=2000, distance=0), (2, 1))
    head = fit(features, targets, np.tile(np.arange(90) // 3 % 10, 2))
    assert (head.out_of_fold.argmax(axis=1) == targets).mean() < 0.45
    assert head.out_of_fold.max(axis=1).mean() < 0.5


def test_the_cross_validated_figure_and_confidence_hold_for_new_images():
    targets, new_targets = np.arange(600) % 3, np.arange(3000) % 3
    head = fit(blobs(targets, distance=1.8), targets)
    found = logits(head, blobs(new_targets, distance=1.8, seed=1)).argmax(axis=1)
    accuracy = (found == new_targets).mean()
    assert 0.6 < accuracy < 0.9
    assert (head.out_of_fold.argmax(axis=1) == targets).mean() == pytest.approx(accuracy, abs=0.04)
    assert head.out_of_fold.max(axis=1).mean() == pytest.approx(accuracy, abs=0.05)


def test_rows_that_may_not_be_learned_change_nothing():
    targets = np.arange(90) % 3
    folds = np.where(np.arange(90) < 60, np.arange(90) // 3 % 10, NOT_LEARNED)
    features = blobs(targets)
    alone = fit(features[:60], targets[:60], folds[:60])
    features[60:] += 50
    beside = fit(features, np.r_[targets[:60], np.zeros(30, int)], folds)
    assert logits(beside, features) == pytest.approx(logits(alone, features), abs=1e-3)


def test_a_rare_class_is_still_found():
    targets, rare = (np.arange(400) % 40 == 0).astype(int), np.ones(200, int)
    head = fit(blobs(targets, distance=5), targets, np.arange(400) // 40)
    assert logits(head, blobs(rare, distance=5, seed=1)).argmax(axis=1).mean() > 0.9


def test_more_rows_than_the_rank_allows_lose_little(monkeypatch):
    monkeypatch.setattr(ridge_head, "MAX_RANK", 40)
    targets = np.arange(900) % 3
    mixing = np.random.default_rng(0).normal(size=(20, 300)).astype(np.float32)
    features = blobs(targets, width=20, distance=5) @ mixing + blobs(targets, 300, 0, seed=1)
    assert (fit(features, targets).out_of_fold.argmax(axis=1) == targets).mean() > 0.98


def test_a_part_that_never_varies_is_ignored():
    targets = np.arange(30) % 3
    features = np.c_[blobs(targets, distance=9), np.full((30, 50), 0.001, np.float32)]
    head = fit(features, targets, widths=[200, 50])
    assert not head.weights[:, 200:].any()
    assert (head.out_of_fold.argmax(axis=1) == targets).all()


def test_a_class_that_the_scored_rows_lack_is_not_held_against():
    targets = np.arange(600) % 3
    scored = (np.arange(600) < 300) & (targets != 2)
    features, folds = blobs(targets, distance=2), np.arange(600) // 3 % 10
    head = RidgeRegression(features, [200], targets, np.arange(600)).fit(folds, scored)
    found = logits(head, blobs(targets, distance=2, seed=1)).argmax(axis=1)
    assert (found == 2).mean() == pytest.approx(1 / 3, abs=0.06)


def test_cluster_folds_expose_features_that_only_recognise_the_scene():
    scenes = np.arange(300) % 30
    targets, rows = scenes % 3, np.arange(300)
    features = 3 * blobs(targets[:30], distance=0)[scenes] + blobs(targets, distance=0, seed=1)
    regression = RidgeRegression(features, [200], targets, rows)
    plain, strict = (
        (regression.fit(folds, rows >= 0).out_of_fold.argmax(axis=1) == targets).mean()
        for folds in (rows // 30, cluster_folds(regression.sketch(rows), targets))
    )
    assert (plain, strict < 0.5) == (1, True)
