"""Rules under which each member casts one ballot, however sure it is."""

from collections.abc import Sequence

import numpy as np

from polyvote.common.arrays import Indices, Probabilities


def majority(members: Probabilities, ranking: Sequence[int] | None) -> Indices:
    """The class with most votes. Among tied classes, the one that the best member voted for."""
    count, images, classes = members.shape
    rows = np.arange(images)
    votes = members.argmax(axis=2)[list(ranking or range(count))]
    tally = _tally(votes, classes)
    best_backer = tally[rows, votes].argmax(axis=0)
    return np.asarray(votes[best_backer, rows])


def runoff(members: Probabilities) -> Indices:
    """The winners of an instant runoff."""
    count, _, classes = members.shape
    tally = _tally(members.argmax(axis=2), classes)
    winners: Indices = tally.argmax(axis=1)
    # Most images have an outright majority, and need no ballot sorted.
    split = 2 * tally.max(axis=1) <= count
    if split.any():
        winners[split] = _count_rounds(members[:, split], tally[split])
    return winners


def _tally(votes: Indices, classes: int) -> Indices:
    """From [members, images] to [images, classes]."""
    tally = np.zeros((votes.shape[1], classes), np.int64)
    np.add.at(tally, (np.arange(len(tally)), votes), 1)
    return tally


def _count_rounds(members: Probabilities, first_votes: Indices) -> Indices:
    """The winners, counted as PyRankVote does."""
    count, images, classes = members.shape
    winners = np.zeros(images, np.int64)
    rows = np.arange(images)
    candidates = _candidates(members, first_votes)
    # [members, images, candidates]: a candidate's place on a ballot, or `classes` once it is out.
    places = np.take_along_axis(_places(-members), candidates[None], axis=2)
    while len(rows):
        # Comparing sorted places is comparing the counts of first places, then of seconds, and on.
        order = np.lexsort(np.sort(places, axis=0)[::-1])
        votes = (places == 0).sum(axis=0)
        standing = np.take_along_axis(votes, order, axis=1)
        winners[rows] = candidates[np.arange(len(rows)), order[:, 0]]

        # Out goes each that could not pass the one above it, even with all the votes below it.
        reach = standing[:, ::-1].cumsum(axis=1)[:, ::-1]
        out = np.zeros(order.shape, bool)
        np.put_along_axis(out, order[:, 1:], reach[:, 1:] <= standing[:, :-1], axis=1)
        places = np.where(out, classes, _places(np.where(out, classes, places)))

        undecided = (2 * standing[:, 0] <= count) & ((~out).sum(axis=1) > 1)
        rows, candidates, places = rows[undecided], candidates[undecided], places[:, undecided]
    return winners


def _candidates(members: Probabilities, first_votes: Indices) -> Indices:
    """Each image's classes that can outlast round one, in the order that settles a full tie.

    These are the classes with a vote, padded with others to the same number for every image.
    """
    voted = first_votes > 0
    order: Indices = np.lexsort((-members.mean(axis=0), ~voted))
    return order[:, : voted.sum(axis=1).max()]


def _places(keys: Probabilities | Indices) -> Indices:
    """Each key's position in rising order along the last axis. Equal keys keep their order."""
    places = np.empty(keys.shape, np.int64)
    np.put_along_axis(places, keys.argsort(kind="stable"), np.arange(keys.shape[-1]), axis=-1)
    return places
