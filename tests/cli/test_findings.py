import numpy as np
import pytest

from polyvote.app.reports.findings import Findings
from polyvote.ensembling.fusion import Fusion
from polyvote.evaluation.results import ReportData
from polyvote.images import Reading


def test_a_reports_figures_are_those_worked_out_by_hand():
    first_class = np.array([[0.95, 0.4, 0.1, 0.9], [0.95, 0.9, 0.2, 0.8]])
    members = np.stack([first_class, 1 - first_class], axis=2)
    rules, truth = {"mean": Fusion().fuse(members)}, np.array([0, 0, 1, 1])
    found = Findings(
        ReportData(
            "t",
            "ab",
            "xy",
            members,
            truth,
            [],
            Reading(),
            "mean",
            rules["mean"],
            rules,
            np.array([2.0, 3.0]),
            "ms",
        )
    )
    assert found.confusion() == (["a", "b"], [[2, 0], [1, 1]])
    shares = [x for own in found.metrics.classes.values() for x in (own.recall, own.precision)]
    assert shares == pytest.approx([1, 2 / 3, 0.5, 1])
    bands = [(round(at, 2), share.value, share.images) for at, share in found.reliability()]
    assert bands == [(0.65, 1, 1), (0.85, 0.5, 2), (0.95, 1, 1)]
    assert found.growth() == [(2, 0.5), (5, 0.75)]
    assert found.agreement() == [("x", 0.5, [1, 0.75]), ("y", 0.75, [0.75, 1])]
    [(_, accuracy, loss)] = found.rules()
    assert (accuracy.value, loss) == pytest.approx((0.75, -np.log([0.95, 0.65, 0.85, 0.15]).mean()))
