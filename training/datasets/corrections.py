"""Joins feedback to a data set. Nothing that a colleague has sent may stop a training."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from polyvote.common.labels import spelled_as
from polyvote.training.datasets.check import MIN_CLASS_IMAGES, too_few
from polyvote.training.datasets.decoding import BadFile, Image
from polyvote.training.datasets.samples import Listing, Sample, Split
from polyvote.training.datasets.splits import group_by
from polyvote.training.wording import count, some


def with_feedback(listing: Listing, sent: Sequence[Sample], confirmed: Collection[str]) -> Listing:
    """A label that the data set lacks must be among those `confirmed`. The newest come last."""
    known = {sample.label for sample in listing.samples}
    # Without a split, a near-duplicate of a test image would join the test.
    split: Split | None = "train" if any(sample.split for sample in listing.samples) else None
    taken, unknown = [], Counter[str]()
    for sample in sent:
        if label := spelled_as(sample.label, known) or spelled_as(sample.label, confirmed):
            taken.append(Sample(sample.path, label, split, is_feedback=True))
        else:
            unknown[sample.label] += 1
    remarks = (
        f"Left out {count(images, 'feedback image')} labelled {label!r}, which is no class of the "
        "data set. If it is a new one, name it with --new-label."
        for label, images in unknown.items()
    )
    return replace(
        listing, samples=(*listing.samples, *taken), remarks=(*listing.remarks, *remarks)
    )


def apply_feedback(
    images: Sequence[Image], bad_files: Sequence[BadFile]
) -> tuple[list[Image], list[BadFile], list[str]]:
    """The images with their latest labels, the data set's own bad files, and notes.

    An image that the data set has already keeps its split and its group.
    """
    latest = {image.pixel_hash: image for image in images if image.sample.is_feedback}
    own = [image for image in images if not image.sample.is_feedback]
    notes = []
    if unreadable := [file.reason for file in bad_files if file.sample.is_feedback]:
        notes.append(f"Left out {count(len(unreadable), 'feedback image')}: {unreadable[0]}.")
    listed, present = {x.sample.label for x in own}, {x.pixel_hash for x in own}
    while True:
        relabelled = [_labelled_as(image, latest.get(image.pixel_hash, image)) for image in own]
        new = [image for key, image in latest.items() if key not in present]
        added = {image.sample.label for image in latest.values()} - listed
        if not (short := (_learnable(own) | added) - _learnable(relabelled + new)):
            break
        notes.append(
            f"Left out feedback with which {some(list(map(repr, sorted(short))))} would be a class "
            f"of fewer than {MIN_CLASS_IMAGES} images to learn from."
        )
        for image in (*own, *latest.values()):
            if image.sample.label in short:
                latest.pop(image.pixel_hash, None)

    if latest:
        pairs = zip(own, relabelled, strict=True)
        corrected = [old.sample.path for old, now in pairs if old.sample != now.sample]
        examples = f" ({some(corrected)})" if corrected else ""
        notes.append(
            f"Took in {count(len(latest), 'feedback image')}: {len(new):,} new, and "
            f"{count(len(corrected), 'label')} corrected{examples}."
        )
    return relabelled + new, [file for file in bad_files if not file.sample.is_feedback], notes


def _labelled_as(image: Image, other: Image) -> Image:
    return replace(image, sample=replace(image.sample, label=other.sample.label))


def _learnable(images: Sequence[Image]) -> set[str]:
    by_label = group_by(images, lambda image: image.sample.label)
    return {label for label, own in by_label.items() if not too_few(label, own)}
