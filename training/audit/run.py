"""The steps of an audit, and the cleaned table that it can leave."""

import csv
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from polyvote.common.errors import DataError
from polyvote.common.options import Device
from polyvote.images import Reading
from polyvote.images.preprocessing import Preprocessing
from polyvote.inference.csv_export import spreadsheet_text
from polyvote.inference.replies import Failure, Problem
from polyvote.training.audit.features import doubt, out_of_fold, outlier_scores, pooled_features
from polyvote.training.audit.results import Audit, Suspect
from polyvote.training.audit.shortcuts import find_shortcuts
from polyvote.training.datasets import Listing
from polyvote.training.datasets.check import check_images
from polyvote.training.datasets.decoding import (
    Image,
    PixelCache,
    decode_all,
    link_near_duplicates,
    usual_side,
)
from polyvote.training.datasets.folds import assign_folds
from polyvote.training.datasets.samples import COPIES
from polyvote.training.datasets.splits import find_clusters, group_by
from polyvote.training.datasets.table import COLUMNS
from polyvote.training.hardware import set_up_hardware
from polyvote.training.networks import Backbones
from polyvote.training.progress import Progress
from polyvote.training.recipes import Recipe, find_recipe

_KIND = "dinov2-small"
_SMALL_SIDE, _LARGE_SIDE = 128, 168  # two of `default`'s, so that it finds their features cached
_SUSPECT_SHARE = 0.1


@dataclass(frozen=True)
class Audited:
    audit: Audit
    reading: Reading
    kept: list[Image]
    """The images that `train` can use, each once."""


def audit_data(
    listing: Listing,
    reading: Reading,
    network: dict[str, object],
    device: Device,
    home: Path,
    progress: Progress,
) -> Audited:
    """`network` has any settings that replace those of the frozen DINOv2-S."""
    small = usual_side(listing.samples, reading, _LARGE_SIDE) <= _SMALL_SIDE
    recipe = find_recipe("default", mix=[f"{_KIND}:{_SMALL_SIDE if small else _LARGE_SIDE}"])
    own = {"kinds": {_KIND: recipe.kinds[_KIND] | network}}
    settings = Recipe.model_validate(dict(recipe) | own).settings_of(0)
    backbone, side = Backbones(progress.note)[settings], settings.size

    with closing(PixelCache(home, side, side)) as cache:
        fitted, images, bad_files = decode_all(
            listing.samples,
            Preprocessing(height=side, width=side, reading=reading),
            cache,
            lambda done, total: progress.update("Reading images", done, total),
        )
        if not images:
            first = bad_files[0]
            raise DataError(
                f"no image can be read; the first is {first.sample.path}: {first.reason}"
            )
        images = link_near_duplicates(images, cache.pixels_of)
        labels, targets = np.unique([image.sample.label for image in images], return_inverse=True)
        # Every image is judged, whatever its split: no version comes of this.
        unsplit = [replace(image, sample=replace(image.sample, split=None)) for image in images]
        folds = assign_folds(unsplit, ["train"] * len(images))
        shortcuts = list(find_shortcuts(images, folds, cache, fitted.reading))
        notes, suspects, outliers = listing.notes, [], []
        if len(labels) > 1 and len(np.unique(folds)) > 1:
            hardware = set_up_hardware(device)
            with pooled_features(images, cache, settings, backbone, hardware, home, progress) as (
                features,
                widths,
            ):
                rivals, scores = doubt(out_of_fold(features, widths, targets, folds), targets)
                strangeness = outlier_scores(features, folds)
            shown = max(math.ceil(_SUSPECT_SHARE * len(images)), (scores > 0.5).sum())
            suspects = [
                Suspect(
                    path=str(images[n].sample.path),
                    label=images[n].sample.label,
                    suggested=str(labels[rivals[n]]),
                    score=scores[n],
                )
                for n in np.argsort(-scores, kind="stable")[:shown]
            ]
            outliers = [images[n] for n in np.argsort(-strangeness) if strangeness[n] > 1]
        else:
            notes.append("Wrong labels and outliers need two classes, and two groups.")

    try:
        kept, objections = check_images(images, [], set(labels.tolist()), skip_bad=True)
    except DataError as error:
        kept, objections = [], [str(error)]
    copies = [own for own in find_clusters(images, by_group=False) if len(own) > 1]
    audit = Audit(
        classes=dict.fromkeys(listing.empty_classes, 0) | Counter(x.sample.label for x in images),
        masks=list(map(str, listing.masks)),
        unreadable=[
            Failure(filename=str(x.sample.path), error=Problem(code=x.code, message=x.reason))
            for x in bad_files
        ],
        near_duplicates=list(map(_paths, copies)),
        conflicts=[_paths(own) for own in copies if len({x.sample.label for x in own}) > 1],
        suspects=suspects,
        outliers=_paths(outliers),
        shortcuts=shortcuts,
        notes=[*notes, *objections],
    )
    distinct = [same[0] for same in group_by(kept, lambda image: image.pixel_hash).values()]
    return Audited(audit, fitted.reading, distinct)


def _paths(images: Sequence[Image]) -> list[str]:
    return [str(image.sample.path) for image in images]


def write_clean_table(audited: Audited, path: Path) -> None:
    """Suspects and outliers stay, with a note: only a person can say that they are wrong."""
    if not audited.kept:
        raise DataError(f"{path} was not written, since too little of the data set is usable")
    notes = dict.fromkeys(audited.audit.outliers, "outlier")
    notes |= {each.path: f"maybe {each.suggested}" for each in audited.audit.doubted}
    groups = {
        image.slot: f"{COPIES}{min(x.pixel_hash for x in own)[:8]}"
        for own in find_clusters(audited.kept, by_group=False)
        for image in own
        if len(own) > 1
    }
    folder = path.parent.resolve()
    # With a byte-order mark, without which Excel misreads accents.
    with path.open("x", newline="", encoding="utf-8-sig") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_ALL)
        writer.writerow([*COLUMNS, "note"])
        for image in audited.kept:
            sample = image.sample
            place = sample.path.parent.resolve() / sample.path.name
            inside = place.relative_to(folder) if place.is_relative_to(folder) else place
            group, note = sample.group or groups.get(image.slot), notes.get(str(sample.path))
            cells = inside.as_posix(), sample.label, sample.split, sample.fold, group, note
            writer.writerow(spreadsheet_text(cell or "") for cell in cells)
