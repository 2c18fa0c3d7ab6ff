"""Joins feedback to a data set. Nothing that a colleague has sent may stop a training."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from polyvote.common.labels import spelled_as
from polyvote.training.datasets.check import MIN_CLASS_IMAGES
from polyvote.training.datasets.decoding import BadFile, Image
from polyvote.training.datasets.samples import Listing, Sample, Split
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
    known, sizes = {x.sample.label for x in own}, Counter(x.sample.label for x in latest.values())
    if tiny := [label for label, n in sizes.items() if n < MIN_CLASS_IMAGES and label not in known]:
        notes.append(
            f"Left out the feedback labelled {some(list(map(repr, tiny)))}, since a new class "
            f"needs {MIN_CLASS_IMAGES} images."
        )
        latest = {key: image for key, image in latest.items() if image.sample.label not in tiny}

    corrected = []
    for number, image in enumerate(own):
        if (label := latest.get(image.pixel_hash, image).sample.label) != image.sample.label:
            own[number] = replace(image, sample=replace(image.sample, label=label))
            corrected.append(image.sample.path)
    present = {image.pixel_hash for image in own}
    new = [image for key, image in latest.items() if key not in present]
    if latest:
        changed = f"{count(len(corrected), 'label')} corrected" + f" ({some(corrected)})" * bool(
            corrected
        )
        notes.append(
            f"Took in {count(len(latest), 'feedback image')}: {len(new):,} new, and {changed}."
        )
    return own + new, [file for file in bad_files if not file.sample.is_feedback], notes
