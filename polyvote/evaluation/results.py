"""What an ensemble's scores on labelled images come to, as figures and for a written report."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from polyvote.common.arrays import Indices, Probabilities
from polyvote.common.options import Mode, PredictOptions
from polyvote.common.records import Record
from polyvote.ensembling.calibration import entropy, prediction_sets
from polyvote.ensembling.fusion import Fused
from polyvote.ensembling.metrics import Metrics, errors_caught, measure
from polyvote.evaluation.paired import Against, Answers
from polyvote.evaluation.scoring import Scores
from polyvote.images import Reading
from polyvote.inference.ensemble import Ensemble
from polyvote.inference.postprocessing import Postprocessor
from polyvote.inference.replies import Failure, Runtime
from polyvote.models.manifest import Manifest


@dataclass(frozen=True)
class ReportData:
    title: str
    labels: Sequence[str]
    member_names: Sequence[str]
    members: Probabilities  # [members, images, classes]
    targets: Indices
    paths: Sequence[Path]
    reading: Reading
    rule: str
    fused: Fused  # as callers get it
    rules: Mapping[str, Fused]  # with every member, and uncalibrated
    costs: NDArray[np.float64]  # of each member
    cost_unit: str
    provenance_known: bool = True  # False where members do not record what they learned from
    mode: Mode = "full"
    data: str | None = None  # its name, unless the title has it
    left_out: str | None = None  # in sentences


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
    unfamiliar: int | None
    """How many are unlike the training images. Null if the version cannot tell."""
    runtime: Runtime
    left_out: int
    """Images that the version learned or was fitted from, and the rest of their groups."""
    left_out_by_reason: dict[str, int]
    unrecorded_members: int
    """Members that do not say what they learned from, so that it could not be left out."""
    failures: tuple[Failure, ...]
    against: Against | None = None
    """Another version on the same images, if one was named."""

    def summary(self) -> str:
        return f"{self.ensemble}@{self.version}, fused by {self.fusion}: {super().summary()}"

    def notes(self) -> Iterator[str]:
        yield from super().notes()
        if sets := self.prediction_sets:
            yield (
                f"Prediction sets for {sets.asked:.1%} coverage held {sets.coverage:.1%} of the "
                f"true labels, with {sets.mean_size:.2f} labels on average."
            )
        if self.errors_caught is not None:
            yield f"The least certain tenth held {self.errors_caught:.0%} of the errors."
        if self.unfamiliar:
            yield f"{self.unfamiliar:,} of the images are unlike the training images."
        if self.mode == "adaptive":
            yield f"In adaptive mode, {self.mean_voters:.2f} members voted on an average image."
        if self.against:
            yield from self.against.findings(f"{self.ensemble}@{self.version}")

    def __repr__(self) -> str:
        return str(self)


def evaluate(
    ensemble: Ensemble, scores: Scores, left_out: Mapping[str, int], options: PredictOptions
) -> Evaluation:
    manifest, postprocessor, targets = (
        ensemble.manifest,
        Postprocessor(ensemble.manifest, options),
        scores.targets,
    )
    fused = postprocessor.fuse(
        voted := manifest.mask_skipped(scores.members, options.mode, options.fusion)
    )
    sets = None
    if postprocessor.thresholds is not None:
        admitted = prediction_sets(fused, postprocessor.thresholds)
        held, size = admitted[range(len(targets)), targets].mean(), admitted.sum(axis=1).mean()
        sets = Sets(asked=options.coverage, coverage=held, mean_size=size)
    alone = [errors_caught(entropy(own), own.argmax(axis=1) == targets) for own in scores.members]
    return Evaluation(
        **dict(measure(fused, scores.members, targets, manifest.member_names, manifest.labels)),
        ensemble=manifest.name,
        version=manifest.version,
        fusion=postprocessor.rule,
        mode=postprocessor.mode,
        mean_voters=voted.any(axis=2).sum(axis=0).mean(),
        prediction_sets=sets,
        errors_caught=errors_caught(entropy(fused.probabilities), fused.winners == targets),
        errors_caught_by_members=alone,
        unfamiliar=scores.unfamiliar.count(True) if manifest.detector else None,
        runtime=ensemble.runtime,
        left_out=sum(left_out.values()),
        left_out_by_reason=left_out,
        unrecorded_members=manifest.unrecorded_members,
        failures=scores.failures,
    )


def compare(
    ours: tuple[Manifest, Scores],
    theirs: tuple[Manifest, Scores],
    labelled: Sequence[tuple[Path, str]],
    options: PredictOptions,
) -> Against:
    """Both versions' scores are on the images that are `labelled`, in that order."""

    def answers(manifest: Manifest, scores: Scores) -> tuple[Fused, Answers]:
        fused = Postprocessor(manifest, options).replay(scores.members)
        labels = [manifest.labels[winner] for winner in fused.winners]
        return fused, Answers(labels, (fused.winners == scores.targets).tolist())

    (_, own), (fused, its), (other, scores) = answers(*ours), answers(*theirs), theirs
    metrics = measure(fused, scores.members, scores.targets, other.member_names, other.labels)
    return Against.of(metrics, other.name, other.version, labelled, own, its)


def gather_report_data(
    ensemble: Ensemble,
    scores: Scores,
    paths: Sequence[Path],
    options: PredictOptions,
    *,
    data: str,
    left_out: str,
) -> ReportData:
    manifest, members, postprocessor = (
        ensemble.manifest,
        scores.members,
        Postprocessor(ensemble.manifest, options),
    )
    rules = {rule: manifest.fusion.fuse(members, rule) for rule in manifest.fusion.usable_rules}
    return ReportData(
        title=manifest.reference,
        labels=manifest.labels,
        member_names=manifest.member_names,
        members=members,
        targets=scores.targets,
        paths=paths,
        reading=manifest.members[0].preprocessing.reading,
        rule=postprocessor.rule,
        fused=postprocessor.replay(members),
        rules=rules,
        costs=scores.costs_ms + scores.shared_ms * (np.arange(len(scores.costs_ms)) == 0),
        cost_unit="ms an image",
        provenance_known=not manifest.unrecorded_members,
        mode=postprocessor.mode,
        data=data,
        left_out=left_out,
    )
