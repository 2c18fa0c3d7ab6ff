from string import ascii_lowercase

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest, norm
from sklearn.metrics import confusion_matrix, roc_auc_score, roc_curve

from polyvote.ensembling.class_metrics import measure_classes
from polyvote.ensembling.fusion import Fused
from polyvote.ensembling.metrics import PairedCounts, measure


def fused_from(scores):
    probabilities = scores / scores.sum(axis=1, keepdims=True)
    return Fused(probabilities, probabilities.argmax(axis=1))


@given(st.integers(0, 999), st.integers(1, 200), st.integers(2, 5), st.sampled_from([3, 1000]))
def test_each_class_agrees_with_scikit_learn(seed, images, classes, levels):
    random = np.random.default_rng(seed)
    targets = random.integers(classes, size=images)
    fused = fused_from(random.integers(1, levels, (images, classes)))
    found = measure_classes(fused, targets, ascii_lowercase)
    assert len(found) == len({*targets, *fused.winners})
    for label, own in found.items():
        c = ascii_lowercase.index(label)
        table = confusion_matrix(targets == c, fused.winners == c, labels=[False, True])
        (tn, fp), (fn, tp) = table.tolist()
        assert (own.images, own.predicted) == (tp + fn, tp + fp)
        shares = {"recall": (tp, fn), "specificity": (tn, fp), "precision": (tp, fp)}
        for name, (hits, misses) in shares.items():
            value, interval = getattr(own, name), getattr(own, f"{name}_interval")
            if not hits + misses:
                assert (value, interval) == (None, None)
                continue
            wilson = binomtest(hits, hits + misses).proportion_ci(method="wilson")
            assert (value, *interval) == pytest.approx((hits / (hits + misses), *wilson), abs=1e-6)
        if not (tp + fn and tn + fp):
            assert (own.auc, own.roc) == (None, ())
            continue
        scores = fused.probabilities[:, c]
        assert own.auc == pytest.approx(roc_auc_score(targets == c, scores))
        assert own.auc_interval[0] <= own.auc <= own.auc_interval[1]
        curve = np.column_stack(roc_curve(targets == c, scores, drop_intermediate=False)[:2])
        assert (own.roc[0], own.roc[-1]) == ((0, 0), (1, 1))
        assert len(own.roc) <= 24
        assert all(abs(curve - point).max(axis=1).min() < 1e-4 for point in own.roc)
        assert np.trapezoid(*np.transpose(own.roc)[::-1]) == pytest.approx(own.auc, abs=0.03)


@pytest.mark.parametrize(("rare", "common", "gap"), [(50, 50, 1), (8, 200, 1.5), (15, 15, 3)])
def test_the_aucs_interval_holds_the_true_value_as_often_as_it_says(rare, common, gap):
    random, true = np.random.default_rng(0), norm.cdf(gap / 2**0.5)
    targets, intervals = np.repeat([0, 1], [common, rare]), []
    for _ in range(400):
        odds = np.exp(random.normal(size=len(targets)) + gap * targets)
        fused = fused_from(np.column_stack([np.ones_like(odds), odds]))
        intervals.append(measure_classes(fused, targets, "ab")["b"].auc_interval)
    low, high = np.transpose(intervals)
    assert ((low <= true) & (true <= high)).mean() >= 0.93
    assert (high - low).mean() < 0.35


def test_a_class_that_is_never_predicted_is_called_out_even_among_many():
    labels = [*(f"c{n}" for n in range(59)), "<rare>\x1b"]
    targets = np.repeat(np.arange(60), 2)
    fused = fused_from(np.eye(60)[targets.clip(max=58)] + 0.01)
    found = measure(fused, fused.probabilities[None], targets, ["m1"], labels)
    assert found.balanced_accuracy == pytest.approx(59 / 60)
    assert len(found.class_rows()) == 20
    assert found.class_rows()[-1][:3] == ["'<rare>\\x1b'", "2", "0.0% (0.0% to 65.8%)"]
    assert "Never predicted, so that all their images were missed: '<rare>\\x1b'." in str(found)
    assert "<rare>" not in found._repr_html_()


@given(st.integers(0, 3000), st.integers(1, 3000))
def test_the_paired_test_agrees_with_scipy(gained, lost):
    assert PairedCounts(6000, gained, lost).p_value == pytest.approx(
        binomtest(gained, gained + lost).pvalue
    )
