"""Turns the members' probabilities into the predictions that callers see."""

from collections.abc import Iterator, Sequence

import numpy as np

from polyvote.arrays import Probabilities
from polyvote.errors import PolyvoteError
from polyvote.manifest import Manifest
from polyvote.replies import Failure, Prediction, Problem, Vote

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
    fused = manifest.fusion.fuse(np.stack([own for _, own in named], axis=1), rule)
    for (filename, own), row, winner in zip(named, *fused, strict=True):
        votes, confidences = own.argmax(axis=1).tolist(), own.max(axis=1).tolist()
        shown = _likeliest(row, winner, top_k) if top_k else list(range(len(labels)))
        yield Prediction(
            filename=filename,
            label=labels[winner],
            confidence=row[winner],
            agreement=votes.count(winner) / len(votes),
            probabilities={labels[i]: p for i, p in zip(shown, row[shown].tolist(), strict=True)},
            votes=[
                Vote(member=name, label=labels[vote], confidence=confidence)
                for name, vote, confidence in zip(names, votes, confidences, strict=True)
            ],
        )


def _likeliest(row: Probabilities, winner: int, count: int) -> list[int]:
    """The winner leads, even where a tie has left others level with it."""
    ranked = np.argsort(-row, kind="stable")[:count].tolist()
    return list(dict.fromkeys([winner, *ranked]))[:count]
