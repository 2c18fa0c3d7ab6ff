"""A version described in Markdown, for whoever is handed its export."""

import re
from collections.abc import Iterable, Iterator, Sequence

from polyvote.ensembling.class_metrics import CLASS_COLUMNS
from polyvote.ensembling.metrics import TITLES
from polyvote.models.manifest import Manifest, Member

_MOST_LABELS = 50


_USING_MEMBERS = (
    "Each member takes normalised float32 `[batch, 3, height, width]` in RGB. `manifest.json` has "
    "its mean and deviation, its labels' order, and any channels or intensity range to read."
)
_USING_ONE_FILE = (
    "`pixels` takes uint8 `[batch, height, width, 3]` in RGB, resized as above; members that read "
    "images in another way take `pixels2` and so on. The outputs are `probabilities`, and "
    "`label`, the position of the answer among the labels. The model's "
    "metadata lists its `labels`, and under `inputs` any channels or intensity range to read."
)


def model_card(manifest: Manifest, *, single_file: bool = False) -> str:
    using = _USING_ONE_FILE if single_file else _USING_MEMBERS
    return "\n\n".join(_paragraphs(manifest, using)) + "\n"


def _paragraphs(manifest: Manifest, using: str) -> Iterator[str]:
    labels, members = manifest.labels, manifest.members
    yield f"# {_text(manifest.reference)}"
    yield (
        f"An image classifier made with Polyvote on {manifest.created_at:%Y-%m-%d}: "
        f"{len(members)} network(s), fused by `{manifest.fusion.rule}`, that choose one of "
        f"{len(labels):,} labels."
    )
    more = " and more" * (len(labels) > _MOST_LABELS)
    yield f"Labels, in order: {', '.join(map(_text, labels[:_MOST_LABELS]))}{more}."
    yield "## Members"
    yield _table(("Member", "Architecture", "Input", "SHA-256"), map(_member_row, members))
    yield using
    yield "## Training"
    if record := manifest.training:
        counts = ", ".join(f"{n:,} {_text(part)}" for part, n in record.images.items() if n)
        yield f"Recipe {_text(record.recipe)}, seed {record.seed}. Images: {counts}."
    elif manifest.unrecorded_members:
        yield (
            "Some members were imported. What they learned from is not recorded, so it may "
            "include any images that are measured below."
        )
    else:
        yield "The members were trained for other versions, and then combined."
    yield "## Measured"
    rows = [
        (
            part,
            f"{found.images:,}",
            f"{found.accuracy:.1%}",
            " to ".join(f"{end:.1%}" for end in found.accuracy_interval),
            f"{found.log_loss:.3f}",
        )
        for part, found in manifest.metrics.items()
    ]
    header = "Split", "Images", "Accuracy", "95% interval", "Log loss"
    yield _table(header, rows) if rows else "Nothing has been measured for this version."
    yield from map(_text, filter(None, (manifest.scope_note, manifest.operating_point_note)))
    for part, found in manifest.metrics.items():
        if found.classes:
            yield f"### {TITLES[part]}, by class"
            rows_by_class = ([_text(label), *cells] for label, *cells in found.class_rows())
            yield _table(CLASS_COLUMNS, rows_by_class)
            yield " ".join(["Brackets hold 95% intervals.", *map(_text, found.class_notes())])
    yield "## Limits"
    flagged = "is marked `unfamiliar`" if manifest.detector else "is not told from the others"
    yield (
        "Any figures hold for images like those that it was measured on: another camera, site or "
        "patient can lower them. Every image gets one of the labels, even if none fits. "
        f"One that is quite unlike the training images {flagged}. "
        "The licences of the starting weights and of the training images may still apply."
    )


def _member_row(member: Member) -> tuple[str, ...]:
    preprocessing = member.preprocessing
    part = (
        f"the central {preprocessing.crop_share:.0%}"
        if preprocessing.crop_share
        else "the whole image"
    )
    if (preprocessing.crop_share or 0) > 1:
        part = f"the central square, padded to {preprocessing.crop_share:.0%},"
    reading = (
        f"{part} at {preprocessing.width} x {preprocessing.height}, {preprocessing.resampling}"
    )
    return _text(member.name), _text(member.architecture or ""), reading, member.sha256[:16]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _text(text: str) -> str:
    """Users' words must not become links, images or HTML."""
    return re.sub(r"[\\`*_\[\]<>|&#!~:@]", r"\\\g<0>", " ".join(text.split()))
