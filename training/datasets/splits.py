"""Decides which images are learned from, and which are set aside.

Whole clusters are placed, in the order of a hash of what they hold, so that neither a seed nor a
path nor the order of the files has any say. Tuning draws from one end of that order and check
from the other: as the data grows, only clusters near the two cuts change sides.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Literal, get_args

from polyvote.common.errors import DataError
from polyvote.common.files import hash_bytes
from polyvote.images.near_duplicates import connect
from polyvote.training.datasets.decoding import Image

Part = Literal["train", "tuning", "check", "test"]

SET_ASIDE: tuple[Part, ...] = ("tuning", "check")
SET_ASIDE_SHARE = 0.1


@dataclass(slots=True)
class _Cluster:
    """Images that share one part. A settled cluster keeps the part of an earlier version."""

    images: list[Image]
    labels: Counter[str]
    part: Part
    settled: bool
    in_val: bool

    def __len__(self) -> int:
        return len(self.images)


def assign_parts(images: Sequence[Image], known: Mapping[str, Part]) -> list[Part]:
    """The part of each image. `known` maps file hashes to the parts of earlier versions."""
    ranked = sorted(find_clusters(images), key=rank)
    has_val = any(image.sample.split == "val" for image in images)
    # Earlier parts can leave no way out, as when all the images they set aside are gone.
    known_tests = {file_hash: part for file_hash, part in known.items() if part == "test"}
    for earlier in (known, known_tests, {}):
        clusters = [_start(members, earlier, has_val=has_val) for members in ranked]
        _halve([cluster for cluster in clusters if cluster.in_val])
        splitter = _Splitter(clusters)
        # With a given val, train gives up images only to a part that val could not fill.
        splitter.fill([part for part in SET_ASIDE if not (has_val and splitter.held[part])])
        if not (lack := splitter.lack()):
            parts = {image.slot: cluster.part for cluster in clusters for image in cluster.images}
            return [parts[image.slot] for image in images]
    raise DataError(
        f"The data set cannot be split: {lack}. Duplicates and the rows of a group stay together, "
        "and training needs every class, with something left over for each of tuning and check. "
        "Add images from more groups, or use finer groups."
    )


def halve(images: Sequence[Image], known: Mapping[str, str]) -> list[Part]:
    """Divide images that nothing learned from between tuning and check, as a given val is."""
    clusters = []
    for members in sorted(find_clusters(images), key=rank):
        earlier = {known.get(image.file_hash) for image in members}
        # One that was ever tested on, or tuned on, cannot go back to being checked on.
        settled: list[Part] = [part for part in ("test", *SET_ASIDE) if part in earlier]
        labels = Counter(image.sample.label for image in members)
        part = settled[0] if settled else "check"
        clusters.append(_Cluster(members, labels, part, bool(settled), in_val=part != "test"))
    _halve([cluster for cluster in clusters if cluster.in_val])
    parts = {image.slot: cluster.part for cluster in clusters for image in cluster.images}
    return [parts[image.slot] for image in images]


def rank(members: list[Image]) -> tuple[str, str]:
    """A group ranks by its name, so that it stays where it is when it gains images."""
    first_file = min(image.file_hash for image in members)
    name = min(filter(None, map(group_of, members)), default=first_file)
    # Hashed again, or large clusters would come first: they have the smallest minimum.
    return hash_bytes(name.encode()), first_file


def _start(members: list[Image], known: Mapping[str, Part], *, has_val: bool) -> _Cluster:
    """A cluster in the part that it is bound to, or else unsettled in its default part."""
    given = {image.sample.split for image in members}
    earlier = {known[image.file_hash] for image in members if image.file_hash in known}
    allowed: tuple[Part, ...]
    if "test" in given or ("test" in earlier and given == {None}):
        allowed = ("test",)
    elif "val" in given:
        allowed = ("check", "tuning")
    elif has_val:
        allowed = ("train",)
    else:
        allowed = ("train", *SET_ASIDE)
    settled = len(earlier) == 1 and earlier <= set(allowed)
    # Feedback has the hard cases: they teach the most, and would skew a figure.
    settled |= not earlier and all(image.sample.is_feedback for image in members)
    return _Cluster(
        images=members,
        labels=Counter(image.sample.label for image in members),
        part=earlier.pop() if settled and earlier else allowed[0],
        settled=settled,
        in_val="val" in given,
    )


def _halve(val: list[_Cluster]) -> None:
    """Move half of each class of a given val from check, where it starts, to tuning."""
    # The nudges make classes take turns in giving their odd image to tuning.
    nudged = zip(sorted(_class_counts(val).items()), cycle([0.25, -0.25]))
    quotas = {label: size / 2 + nudge for (label, size), nudge in nudged}
    tuning = _class_counts([cluster for cluster in val if cluster.part == "tuning"])
    unsettled = [cluster for cluster in val if not cluster.settled]
    left_in_check = sum(cluster.part == "check" for cluster in val)
    for cluster in unsettled:
        last_chance = not tuning and left_in_check == 2
        if left_in_check > 1 and (last_chance or _comes_closer(tuning, cluster, quotas)):
            cluster.part = "tuning"
            tuning.update(cluster.labels)
            left_in_check -= 1


class _Splitter:
    """Moves unsettled clusters out of train, counting each class in each part as it goes."""

    def __init__(self, clusters: list[_Cluster]) -> None:
        self.held = {
            part: _class_counts([cluster for cluster in clusters if cluster.part == part])
            for part in get_args(Part)
        }
        self._labels = sorted(_class_counts(clusters))
        self._sizes = self.held["train"] + self.held["tuning"] + self.held["check"]
        self._quotas = {
            label: max(1, round(size * SET_ASIDE_SHARE)) for label, size in self._sizes.items()
        }
        self._unsettled = [cluster for cluster in clusters if not cluster.settled]

    def fill(self, parts: list[Part]) -> None:
        # Each step serves both parts before the next, so that scarce clusters are shared.
        for step in (self._take_first, self._take_quotas, self._take_missing_classes):
            for part in parts:
                step(part)

    def lack(self) -> str | None:
        """Why this split will not do, if it will not."""
        for label in self._labels:
            if not self.held["train"][label]:
                return f"no image of {label!r} is left to learn from"
        for part in SET_ASIDE:
            if not self.held[part]:
                return f"no image is left for {part}"
        return None

    def _take_first(self, part: Part) -> None:
        """An empty part takes what suits it or, failing that, the least that train can lose."""
        if self.held[part]:
            return
        candidates = self._candidates(part)
        suitable = (cluster for cluster in candidates if self._suits(cluster, part))
        possible = (cluster for cluster in candidates if self._can_spare(cluster, share_kept=0))
        if cluster := next(suitable, None) or min(possible, key=len, default=None):
            self._move(cluster, part)

    def _take_quotas(self, part: Part) -> None:
        for cluster in self._candidates(part):
            if self._suits(cluster, part):
                self._move(cluster, part)

    def _take_missing_classes(self, part: Part) -> None:
        """Groups too large for the quotas are still better than a class that is never measured."""
        for cluster in sorted(self._candidates(part), key=len):
            if cluster.labels.keys() - self.held[part].keys() and self._can_spare(cluster):
                self._move(cluster, part)

    def _candidates(self, part: Part) -> list[_Cluster]:
        in_train = [cluster for cluster in self._unsettled if cluster.part == "train"]
        return in_train if part == "tuning" else in_train[::-1]

    def _suits(self, cluster: _Cluster, part: Part) -> bool:
        return _comes_closer(self.held[part], cluster, self._quotas) and self._can_spare(cluster)

    def _can_spare(self, cluster: _Cluster, share_kept: float = 0.5) -> bool:
        return all(
            self.held["train"][label] - size >= max(1, int(self._sizes[label] * share_kept))
            for label, size in cluster.labels.items()
        )

    def _move(self, cluster: _Cluster, part: Part) -> None:
        self.held["train"].subtract(cluster.labels)
        self.held[part].update(cluster.labels)
        cluster.part = part


def _comes_closer(held: Counter[str], cluster: _Cluster, quotas: Mapping[str, float]) -> bool:
    """Whether adding `cluster` lowers the squared relative distance from the quotas."""
    labels = sorted(cluster.labels)

    def distance(added: Counter[str]) -> float:
        return sum(((held[label] + added[label]) / quotas[label] - 1) ** 2 for label in labels)

    return distance(cluster.labels) < distance(Counter())


def _class_counts(clusters: list[_Cluster]) -> Counter[str]:
    return Counter(image.sample.label for cluster in clusters for image in cluster.images)


def group_by[Key: Hashable](
    images: Iterable[Image], key: Callable[[Image], Key]
) -> dict[Key, list[Image]]:
    gathered = defaultdict(list)
    for image in images:
        gathered[key(image)].append(image)
    return dict(gathered)


def group_of(image: Image) -> str | None:
    return image.sample.group_key


def find_clusters(
    images: Sequence[Image], *, by_group: bool = True, by_likeness: bool = True
) -> list[list[Image]]:
    """The sets of images that are linked, at any remove, as copies, near-duplicates or a group.

    Equal files decode to equal pixels, so they need no link of their own.
    """
    first: dict[tuple[int, object], int] = {}

    def keys(image: Image) -> tuple[object, ...]:
        group = group_of(image) if by_group else None
        return image.pixel_hash, group, image.near_duplicates if by_likeness else None

    links = (
        (n, first.setdefault((kind, key), n))
        for n, image in enumerate(images)
        for kind, key in enumerate(keys(image))
        if key is not None
    )
    return [[images[n] for n in own] for own in connect(range(len(images)), links)]
