"""`optimize`: fits, prunes and quantises a registered version, on images that it has not seen."""

import dataclasses
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path

from polyvote.calibration import MOST_CHECK_IMAGES
from polyvote.ensemble import Ensemble
from polyvote.fitting import Answered, fit_version
from polyvote.manifest import Bundle, Manifest
from polyvote.names import LIVE, Reference
from polyvote.options import EngineOptions, Mode
from polyvote.probes import MAX_PROBES, save_probes
from polyvote.pruning import Size, members_to_keep, rank_sizes
from polyvote.record import Record
from polyvote.replies import Failure
from polyvote.variants import Variant
from registry import Registry, StoredVersion, storage_errors
from training.datasets.splits import SET_ASIDE
from training.progress import Progress
from training.quantising import MOST_IMAGES, with_int8
from training.unseen import Unseen, gather_unseen


@dataclass(frozen=True)
class Wishes:
    max_members: int | None = None
    budget_ms: float | None = None
    mode: Mode | None = None
    int8: bool = True
    promote: bool = False


class Optimised(Record):
    source: str
    images: dict[str, int]
    """In each of the two splits."""
    left_out: int
    """Images that a member learned from, and the others of their groups."""
    unrecorded_members: int
    failures: tuple[Failure, ...]
    sizes: list[Size]
    new_version: Manifest | None
    variant: Variant | None


def optimise(
    registry: Registry,
    reference: Reference,
    data: Path,
    wishes: Wishes,
    options: EngineOptions,
    progress: Progress,
) -> Optimised:
    stored = registry.resolve(reference)
    bundle = dataclasses.replace(stored.bundle, variants={})
    source = bundle.manifest
    source.choose_mode(wishes.mode)
    with Ensemble(bundle, options, registry.home) as ensemble:
        known = registry.placements(reference.name)
        unseen = gather_unseen(ensemble, bundle.learned_hashes(), data, known, progress)
    sizes, manifest = _refit(source, unseen, wishes)
    changed, same_members = manifest is not source, manifest.members == source.members

    tuning, check = (unseen.pixels(part, MOST_IMAGES) for part in SET_ASIDE)
    bundle = dataclasses.replace(bundle, manifest=manifest)
    with storage_errors(registry.home), tempfile.TemporaryDirectory(dir=registry.home) as scratch:
        if wishes.int8:
            bundle = with_int8(bundle, tuning, check, Path(scratch), progress)
        variant = bundle.variants.get("int8")
        if same_members:
            bundle = _share_variant(registry, stored, bundle, changed)
        if not bundle.probes:
            save_probes(tuning[:MAX_PROBES], probes := Path(scratch, "probes"))
            bundle = dataclasses.replace(bundle, probes=probes)
        made = registry.add_version(bundle, promote=wishes.promote) if changed else None
    live = registry.describe(source.name).aliases.get(LIVE)
    if wishes.promote and not made and live != source.version:
        registry.move_alias(source.name, LIVE, source.version)
    return Optimised(
        source=source.reference,
        images={part: len(found.targets) for part, found in unseen.parts.items()},
        left_out=unseen.left_out,
        unrecorded_members=source.unrecorded_members,
        failures=unseen.failures,
        sizes=sizes,
        new_version=made,
        variant=variant,
    )


def _refit(source: Manifest, unseen: Unseen, wishes: Wishes) -> tuple[list[Size], Manifest]:
    """The best ensemble of each size, and the version to make: `source` if none is needed."""
    budget_ms, mode, parts = wishes.budget_ms or math.inf, wishes.mode or source.mode, unseen.parts
    sizes = rank_sizes(
        source.member_names, unseen.costs_ms, parts["tuning"], parts["check"], budget_ms
    )
    names = members_to_keep(sizes, wishes.max_members or math.inf, budget_ms)
    kept = [index for index, name in enumerate(source.member_names) if name in names]
    checked_on = len(source.calibration.truths) if source.calibration else 0
    more_to_learn = min(len(parts["check"].targets), MOST_CHECK_IMAGES) > checked_on
    if source.fitted and not more_to_learn and (len(kept), mode) == (len(sizes), source.mode):
        return sizes, source
    members = tuple(source.members[index] for index in kept)
    bare = Manifest(
        name=source.name, labels=source.labels, members=members, training=source.training
    )
    own = {name: Answered(part.members[kept], part.targets) for name, part in parts.items()}
    return sizes, fit_version(bare, own, source.fusion.rule, mode)


def _share_variant(registry: Registry, old: StoredVersion, new: Bundle, changed: bool) -> Bundle:
    """Versions with the same members can use one variant. A failure never replaces a pass."""

    def passed_on(variant: Variant) -> Variant:
        # It was gated on the other version's answers, so this one checks before it serves.
        return variant.model_copy(update={"checked_on": None}) if changed else variant

    had, built = old.bundle.variants.get("int8"), new.variants.get("int8")
    if built and (built.files or not (had and had.files)):
        registry.attach(old.id, passed_on(built), new.files)
        return new
    kept = {precision: passed_on(each) for precision, each in old.bundle.variants.items()}
    return dataclasses.replace(old.bundle, manifest=new.manifest, variants=kept)
