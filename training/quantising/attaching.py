"""Gives registered versions their int8 variant. Stopping this loses nothing but the variant."""

import dataclasses
import math
from collections.abc import Sequence

from polyvote.common.arrays import Pixels
from polyvote.common.errors import EngineError
from polyvote.common.records import Reference
from polyvote.models.manifest import Manifest
from polyvote.models.variants import Variant
from polyvote.registry import Registry
from polyvote.training.progress import Progress
from polyvote.training.quantising.building import build_int8


def attach_int8(
    registry: Registry,
    versions: Sequence[Manifest],
    tuning: Pixels,
    check: Pixels,
    progress: Progress,
    deadline: float = math.inf,
) -> Variant | None:
    """It is gated for the first of `versions`. The others must have the same members."""
    first, *others = (registry.resolve(Reference(each.name, each.version)) for each in versions)
    plain = dataclasses.replace(first.bundle, variants={})
    with registry.scratch() as scratch:
        try:
            variant, files = build_int8(plain, tuning, check, scratch, progress, deadline)
        except EngineError as error:
            progress.note(f"No int8 variant was built: {error}.")
            return None
        for stored in (first, *others):
            had = stored.bundle.variants.get(variant.precision)
            if variant.files or not (had and had.files):  # a failure never replaces a pass
                registry.attach(stored.id, variant if stored is first else variant.unchecked, files)
    return variant
