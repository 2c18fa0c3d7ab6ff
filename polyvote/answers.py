"""Turns the members' probabilities into the predictions that callers see."""

from collections.abc import Iterator, Sequence

import numpy as np

from polyvote.arrays import Probabilities
from polyvote.errors import PolyvoteError
from polyvote.manifest import Manifest
from polyvote.replies import Failure, Prediction, Problem

Outcome = Probabilities | PolyvoteError
"""One image's [members, classes], or what stopped it."""


def make_answers(
    manifest: Manifest,
    filenames: Sequence[str],
    outcomes: Sequence[Outcome],
    rule: str | None,
    top_k: int | None,
) -> list[Prediction | Failure]:
    named = list(zip(filenames, outcomes, strict=True))
    good = [(name, outcome) for name, outcome in named if not isinstance(outcome, PolyvoteError)]
    predictions = _predictions(manifest, good, rule, top_k)
    return [
        Failure(filename=name, error=Problem.of(outcome))
        if isinstance(outcome, PolyvoteError)
        else next(predictions)
        for name, outcome in named
    ]


def _predictions(
    manifest: Manifest, named: list[tuple[str, Probabilities]], rule: str | None, top_k: int | None
) -> Iterator[Prediction]:
    labels, names = manifest.labels, manifest.member_names
    members = np.stack([own for _, own in named], axis=1)
    fused = manifest.fusion.fuse(members, rule)
    choices, confidences = members.argmax(axis=2).T.tolist(), members.max(axis=2).T.tolist()
    for index, (filename, _) in enumerate(named):
        row, winner = fused.probabilities[index], fused.winners[index]
        votes = [
            {"member": name, "label": labels[choice], "confidence": confidence}
            for name, choice, confidence in zip(
                names, choices[index], confidences[index], strict=True
            )
            if confidence  # none for a member that adaptive mode did not ask
        ]
        if top_k:
            shares = {labels[i]: row[i] for i in _likeliest(row, winner, top_k)}
        else:
            shares = dict(zip(labels, row.tolist(), strict=True))
        yield Prediction.model_validate(
            {
                "filename": filename,
                "label": labels[winner],
                "confidence": row[winner],
                "agreement": sum(vote["label"] == labels[winner] for vote in votes) / len(votes),
                "probabilities": shares,
                "votes": votes,
                "stopped_early": len(votes) < len(names),
            }
        )


def _likeliest(row: Probabilities, winner: int, count: int) -> list[int]:
    """The winner leads, even where a tie has left others level with it."""
    ranked = np.argsort(-row, kind="stable")[:count].tolist()
    return list(dict.fromkeys([winner, *ranked]))[:count]
