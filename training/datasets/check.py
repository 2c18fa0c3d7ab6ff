"""The one check before training: finds all that is wrong, and what is left without it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from polyvote.common.errors import DataError
from polyvote.training.datasets.decoding import BadFile, Image
from polyvote.training.datasets.splits import find_clusters, group_by, group_of
from polyvote.training.wording import count, section, some

# One image to learn from, one to tune on and one to check on.
MIN_CLASS_IMAGES = 3
MIN_CLASSES = 2

_STRICTNESS = {None: 0, "train": 1, "val": 2, "test": 3}


@dataclass
class _Problem:
    """One kind of fault: a line for each case of it, and the images that it rules out."""

    title: str
    cases: list[str] = field(default_factory=list)
    images: list[Image] = field(default_factory=list)

    def add(self, case: str, images: Sequence[Image] = ()) -> None:
        self.cases.append(case)
        self.images += images

    def __str__(self) -> str:
        return section(f"{self.title} ({len(self.cases):,})", self.cases)


def check_images(
    images: list[Image],
    bad_files: Sequence[BadFile],
    labels: set[str],
    *,
    skip_bad: bool,
) -> tuple[list[Image], list[str]]:
    """The images to go on with and notes on the rest, or one `DataError` with every problem."""
    mislabelled = _conflicting_labels(images)
    images = _without(images, mislabelled.images)
    straddling = _straddling_groups(images)
    images = _without(images, straddling.images)
    leaks: list[Image] = []
    # A copy gives its whole group away. A near-duplicate may be another specimen that is like it.
    for linking in ({"by_likeness": False}, {"by_group": False}):
        these = [x for cluster in find_clusters(images, **linking) for x in _overruled(cluster)]
        leaks, images = leaks + these, _without(images, these)
    # Classes are counted last, so that the report holds no surprise for a run with --skip-bad.
    tiny = _tiny_classes(images, labels)
    images = _without(images, tiny.images)

    problems = [*_unreadable_files(bad_files), mislabelled, straddling, tiny]
    reports = [str(problem) for problem in problems if problem.cases]
    usable = sorted({image.sample.label for image in images})
    if len(usable) < MIN_CLASSES:
        found = f"only {usable[0]!r} is" if usable else "none is"
        verdict = f"Training needs at least {MIN_CLASSES} classes, and {found} usable."
        raise DataError("\n\n".join(["The data set cannot be used.", *reports, verdict]))
    if reports and not skip_bad:
        advice = (
            "Fix these, or pass --skip-bad to leave them out and go on with "
            f"{count(len(images), 'image')} in {count(len(usable), 'class')}."
        )
        raise DataError("\n\n".join(["The data set has problems.", *reports, advice]))

    notes = [f"Skipped. {report}" for report in reports]
    if leaks:
        notes.append(
            f"Left out {count(len(leaks), 'image')} that a given val or test image duplicates, "
            f"exactly, nearly or within a group: {some([image.sample.path for image in leaks])}."
        )
    return images, notes


def _unreadable_files(bad_files: Sequence[BadFile]) -> Iterator[_Problem]:
    """A problem for each error code, so that thousands of one kind do not hide another."""
    for code in sorted({file.code for file in bad_files}):
        cases = [f"{file.sample.path}: {file.reason}" for file in bad_files if file.code == code]
        yield _Problem(f"Bad files, {code}", cases)


def _conflicting_labels(images: Sequence[Image]) -> _Problem:
    problem = _Problem("Identical images under different labels")
    for copies in group_by(images, lambda image: image.pixel_hash).values():
        by_label = group_by(copies, lambda image: image.sample.label)
        if len(by_label) > 1:
            examples = [f"{same[0].sample.path} ({label})" for label, same in by_label.items()]
            problem.add(some(examples), copies)
    return problem


def _straddling_groups(images: Sequence[Image]) -> _Problem:
    problem = _Problem("Rows whose group is also in a held-out split")
    for group, rows in group_by(images, group_of).items():
        if group and (overruled := _overruled(rows)):
            splits = sorted({row.sample.split for row in rows if row.sample.split})
            case = f"group {rows[0].sample.group!r} is in {' and '.join(splits)}"
            problem.add(f"{case}: {some([row.sample.path for row in overruled])}", overruled)
    return problem


def _tiny_classes(images: Sequence[Image], labels: set[str]) -> _Problem:
    problem = _Problem("Empty or tiny classes, with too little to learn from")
    by_label = group_by(images, lambda image: image.sample.label)
    for label in sorted(labels):
        if case := too_few(label, members := by_label.get(label, [])):
            problem.add(case, members)
    return problem


def too_few(label: str, members: Sequence[Image]) -> str | None:
    """Why a class with these images cannot be learned, if it cannot."""
    if not members:
        return f"{label!r} has no usable images"
    if all(image.sample.held_out for image in members):
        return f"{label!r} is in val or test, but not in train"
    distinct = len({image.pixel_hash for image in members if image.sample.split != "test"})
    if distinct < MIN_CLASS_IMAGES:
        return (
            f"{label!r} has {count(distinct, 'distinct image')}; a class needs {MIN_CLASS_IMAGES}"
        )
    return None


def _overruled(linked: Sequence[Image]) -> list[Image]:
    """Of images that belong together, those given a less strict split than another of them."""
    strictest = max(_STRICTNESS[image.sample.split] for image in linked)
    return [image for image in linked if 0 < _STRICTNESS[image.sample.split] < strictest]


def _without(images: Sequence[Image], unwanted: Sequence[Image]) -> list[Image]:
    slots = {image.slot for image in unwanted}
    return [image for image in images if image.slot not in slots]
