"""What calibration and prediction sets do on new images.

`python -m benchmarks.uncertainty NAME DATA`, for a version in POLYVOTE_HOME.
"""

import sys
from pathlib import Path

import numpy as np

from benchmarks.report import print_table
from polyvote.app.progress import ProgressDisplay
from polyvote.common.files import find_home
from polyvote.common.options import EngineOptions, PredictOptions
from polyvote.common.records import Reference
from polyvote.evaluation.results import evaluate
from polyvote.inference.ensemble import Ensemble
from polyvote.registry import Registry
from polyvote.training.datasets import list_samples
from polyvote.training.holdout import find_provenance, score_holdout


def main(name, data):
    registry = Registry(home := find_home())
    bundle, samples = registry.resolve(Reference.parse(name)).bundle, list_samples(data).samples
    with Ensemble(bundle, EngineOptions(), home) as ensemble, ProgressDisplay() as progress:
        used = find_provenance(registry, bundle)
        scores = score_holdout(ensemble, samples, used, PredictOptions(), progress).scores
        raw, found = (
            evaluate(ensemble, scores, {}, PredictOptions(calibrate=c)) for c in (False, True)
        )
        sets = [
            evaluate(ensemble, scores, {}, PredictOptions(coverage=c)).prediction_sets
            for c in (0.9, 0.95, 0.99)
        ]
    alone = [share for share in found.errors_caught_by_members if share is not None]
    rows = {
        "Test images": f"{found.images:,}",
        "Check images": f"{len(bundle.manifest.calibration.truths):,}",
        "Accuracy": f"{found.accuracy:.1%}",
        "Log loss, before and after": f"{raw.log_loss:.4f}, {found.log_loss:.4f}",
        **{f"Coverage for {s.asked:.0%}": f"{s.coverage:.1%}" for s in sets if s},
        "Errors in the least certain tenth": f"{found.errors_caught:.0%}",
        "The same for a member alone, on average": f"{np.mean(alone):.0%}",
    }
    print_table([bundle.manifest.reference, ensemble.runtime.precision], rows.items())


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
