"""What an ensemble's scores on labelled files come to."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from polyvote.answers import Judge
from polyvote.calibration import entropy, prediction_sets
from polyvote.ensemble import Ensemble
from polyvote.options import Mode
from polyvote.quality.evidence import Evidence
from polyvote.quality.metrics import Metrics, errors_caught, measure
from polyvote.quality.scoring import Scores
from polyvote.question import Question
from polyvote.record import Record
from polyvote.replies import Failure, Runtime


class Sets(Record):
    asked: float
    coverage: float
    mean_size: float


class Evaluation(Metrics):
    ensemble: str
    version: int
    fusion: str
    mode: Mode
    mean_voters: float
    prediction_sets: Sets | None
    errors_caught: float | None
    """The share of the errors that lie among the least certain tenth of the images."""
    errors_caught_by_members: list[float | None]
    runtime: Runtime
    left_out: int
    """Images that the version learned or was fitted from, and the rest of their groups."""
    left_out_by_reason: dict[str, int]
    unrecorded_members: int
    """Members that do not say what they learned from, so that it could not be left out."""
    failures: tuple[Failure, ...]


def evaluate(
    ensemble: Ensemble, scores: Scores, left_out: Mapping[str, int], question: Question
) -> Evaluation:
    manifest, judge, targets = ensemble.manifest, Judge(ensemble.manifest, question), scores.targets
    fused = judge.fuse(heard := manifest.heard(scores.members, question.mode, question.fusion))
    sets = None
    if judge.threshold is not None:
        admitted = prediction_sets(fused, judge.threshold)
        held, size = admitted[range(len(targets)), targets].mean(), admitted.sum(axis=1).mean()
        sets = Sets(asked=question.coverage, coverage=held, mean_size=size)
    alone = [errors_caught(entropy(own), own.argmax(axis=1) == targets) for own in scores.members]
    return Evaluation(
        **dict(measure(fused, scores.members, targets, manifest.member_names)),
        ensemble=manifest.name,
        version=manifest.version,
        fusion=judge.rule,
        mode=judge.mode,
        mean_voters=heard.any(axis=2).sum(axis=0).mean(),
        prediction_sets=sets,
        errors_caught=errors_caught(entropy(fused.probabilities), fused.winners == targets),
        errors_caught_by_members=alone,
        runtime=ensemble.runtime,
        left_out=sum(left_out.values()),
        left_out_by_reason=left_out,
        unrecorded_members=manifest.unrecorded_members,
        failures=scores.failures,
    )


def gather_evidence(
    ensemble: Ensemble, scores: Scores, paths: Sequence[Path], question: Question
) -> Evidence:
    manifest, members, judge = ensemble.manifest, scores.members, Judge(ensemble.manifest, question)
    rules = {rule: manifest.fusion.fuse(members, rule) for rule in manifest.fusion.usable_rules}
    return Evidence(
        title=manifest.reference,
        labels=manifest.labels,
        member_names=manifest.member_names,
        members=members,
        targets=scores.targets,
        paths=paths,
        reading=manifest.members[0].preprocessing.reading,
        rule=judge.rule,
        fused=judge.replay(members),
        rules=rules,
        costs=scores.costs_ms,
        cost_unit="ms an image",
        surely_unseen=not manifest.unrecorded_members,
    )
