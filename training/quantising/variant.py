"""Builds a version's int8 variant: tuned on the tuning split, and gated on the check split.

Stopping this loses nothing but the variant.
"""

import dataclasses
import math
import time
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from polyvote.common.arrays import Pixels, Probabilities
from polyvote.common.errors import DamagedFileError, EngineError
from polyvote.common.files import hash_bytes, hash_file
from polyvote.common.machine import usable_cores
from polyvote.common.records import Reference
from polyvote.engines import INT8, Plan, machine_key
from polyvote.engines.specs import model_specs
from polyvote.engines.validation import measure_parity, predict_members
from polyvote.models.gate import (
    COPIES,
    MAX_PROBES,
    MIN_IMAGES,
    MIN_ORIGINALS,
    augmented,
    changes,
    with_composites,
)
from polyvote.models.graph import load_graph
from polyvote.models.manifest import Bundle, Manifest, Member
from polyvote.models.variants import Variant, save_check
from polyvote.registry import Registry
from polyvote.training.progress import Progress
from polyvote.training.quantising.activations import find_activations, simplify_activation
from polyvote.training.quantising.equalisation import equalise
from polyvote.training.quantising.qdq import ChannelStats, Method, candidates, observe, quantise

# From the fastest to the most exact. After the last comes floating point.
METHODS = (
    Method("whole", int8_shortcuts=True),
    Method("with float shortcuts", int8_shortcuts=False),
    Method("with a float first quarter", int8_shortcuts=False, float_share=0.25),
)
_CALIBRATION_IMAGES = 32
_TUNING_COPIES = 2
_AIM = 0.8  # of the gate's limits, since the check split will differ


def passes_per_member(images: int) -> int:
    """Roughly what a build costs, in float32 passes, with that many images in each split."""
    probes = min(max(images, MIN_IMAGES), MAX_PROBES)
    return 2 * (COPIES + _TUNING_COPIES) * probes + 4 * _CALIBRATION_IMAGES


def build_int8(
    bundle: Bundle, tuning: Pixels, check: Pixels, folder: Path, progress: Progress, deadline: float
) -> tuple[Variant, dict[str, Path]]:
    """A variant, passed or failed, and its files. Raises `EngineError` if none can be gated."""
    if len(check) < MIN_ORIGINALS:
        raise EngineError(
            f"the gate needs {MIN_ORIGINALS} check images, and there are {len(check)}"
        )
    if "int8" not in INT8.precisions():
        raise EngineError("this processor has no int8 kernels")
    builder, check = _Builder(bundle, with_composites(tuning), folder), with_composites(check)
    builder.tune(progress, deadline)

    progress.note("Checking int8 against float32 on the check split.")
    expected = _run(bundle, "fp32", check, COPIES)
    found = _run_int8(builder.bundle, builder.replaced, check, COPIES, expected)
    parity = measure_parity(bundle.manifest, expected, found)
    variant = Variant(precision="int8", method=builder.method, parity=parity)
    if not variant.parity.passes:
        return variant, {}
    save_check(check, expected, probes := folder / "check")
    passed = {"files": builder.replaced, "probes": hash_file(probes), "checked_on": machine_key()}
    variant = variant.model_copy(update=passed)
    return variant, {**builder.files, str(variant.probes): probes}


class _Builder:
    def __init__(self, bundle: Bundle, tuning: Pixels, folder: Path) -> None:
        self._manifest, self._tuning, self._folder = bundle.manifest, tuning, folder
        self.files = dict(bundle.files)
        self.replaced: dict[str, str] = {}
        self._steps: dict[str, int] = {}  # each member's place in METHODS, by its file's hash
        self._stats: dict[str, dict[str, ChannelStats]] = {}
        self._sharing = [spec.members for spec in model_specs(bundle, "fp32") if spec.writes]

    @property
    def bundle(self) -> Bundle:
        """With the int8 files so far in place of the members' own."""
        stand_ins = {old: self.files[new] for old, new in self.replaced.items()}
        return Bundle(self._manifest, self.files | stand_ins)

    @property
    def method(self) -> str:
        names = [*(f"int8 {method.name}" for method in METHODS), "in floating point"]
        counts = Counter(self._steps[member.sha256] for member in self._manifest.members)
        return "members: " + ", ".join(f"{n} {names[step]}" for step, n in sorted(counts.items()))

    def tune(self, progress: Progress, deadline: float) -> None:
        """Start with the fastest method, and make the member that differs most more exact."""
        members = self._manifest.members
        for done, member in enumerate(members):
            progress.update("Building int8", done, len(members))
            self._make(member, 0)
        if not self.replaced:
            raise EngineError("no member is made mostly of convolutions that can run in int8")
        eligible, images = len(self.replaced), (self._tuning, _TUNING_COPIES)
        expected = _run(Bundle(self._manifest, self.files), "fp32", *images)
        found = _run_int8(self.bundle, self.replaced, *images, expected)
        while time.monotonic() < deadline:
            parity = measure_parity(self._manifest, expected, found)
            detail = f"worst change {parity.worst_change:.3f}"
            progress.update(
                "Tuning int8", sum(self._steps.values()), len(METHODS) * len(members), detail
            )
            movable = [n for n, member in enumerate(members) if self._can_move(member, eligible)]
            if not movable or parity.share_of_limits <= _AIM:
                break
            # Squared, so that a member with a few large changes counts for the worst-case limit.
            errors = (changes(expected, found) ** 2).mean(axis=1)
            worst = members[max(movable, key=lambda n: errors[n])]
            changed = self._moves_with(worst)
            step = self._steps[worst.sha256] + 1
            for member in {members[n].sha256: members[n] for n in changed}.values():
                self._make(member, step)
            alone = _only(self.bundle, changed)
            found[changed] = _run_int8(alone, self.replaced, *images, expected[changed])

    def _moves_with(self, member: Member) -> list[int]:
        """Members that share layers get one method, so that they still share them in int8."""
        members = self._manifest.members
        own = {n for n, other in enumerate(members) if other.sha256 == member.sha256}
        return sorted(own.union(*(group for group in self._sharing if own.intersection(group))))

    def _can_move(self, member: Member, eligible: int) -> bool:
        """With over half of the `eligible` members in floating point, little would be gained."""
        moved = {self._manifest.members[n].sha256 for n in self._moves_with(member)}
        last = len(METHODS) - (2 * len(self.replaced.keys() - moved) < eligible)
        return self._steps[member.sha256] < last

    def _make(self, member: Member, step: int) -> None:
        digest = member.sha256
        if old := self.replaced.pop(digest, None):
            self.files[old].unlink(missing_ok=True)
        graph = load_graph(self.files[digest])
        self._steps[digest] = step if candidates(graph) else len(METHODS)
        if self._steps[digest] == len(METHODS):
            return
        activations = find_activations(graph)
        if digest not in self._stats:
            watched = [n.input[0] for n in candidates(graph)] + [a.source for a in activations]
            prepare = member.preprocessing
            pixels = np.stack([prepare.resize(x) for x in self._tuning[:_CALIBRATION_IMAGES]])
            self._stats[digest] = observe(graph, watched, list(prepare.normalise(pixels)))
        stats = dict(self._stats[digest])
        for activation in (each for each in activations if each.source in stats):
            simplify_activation(graph, activation, stats[activation.source])
        equalise(graph, stats)
        content = quantise(graph, stats, METHODS[step]).SerializeToString()
        self.replaced[digest] = new = hash_bytes(content)
        self.files[new] = self._folder / new
        self.files[new].write_bytes(content)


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
            if not variant.files and _earlier_one_passes(stored.bundle, with_composites(check)):
                reference = stored.bundle.manifest.reference
                progress.note(
                    f"The earlier int8 variant passes on these images; {reference} keeps it."
                )
            else:
                registry.attach(stored.id, variant if stored is first else variant.unchecked, files)
    return variant


def _earlier_one_passes(bundle: Bundle, check: Pixels) -> bool:
    if not ((earlier := bundle.variants.get("int8")) and earlier.files):
        return False
    try:
        bundle.verify_variant("int8", probes=False)
    except DamagedFileError:
        return False
    expected = _run(bundle, "fp32", check, COPIES)
    found = _run_int8(bundle, earlier.files, check, COPIES, expected)
    return measure_parity(bundle.manifest, expected, found).passes


def _run_int8(
    bundle: Bundle, quantised: Collection[str], images: Pixels, copies: int, exact: Probabilities
) -> Probabilities:
    """The members that are not `quantised` run in bf16 if there is any, or else stay `exact`."""
    members, in_bf16 = bundle.manifest.members, "bf16" in INT8.precisions()
    found = exact.copy()
    if rows := [n for n, member in enumerate(members) if in_bf16 or member.sha256 in quantised]:
        found[rows] = _run(_only(bundle, rows), "int8", images, copies)
    return found


def _only(bundle: Bundle, rows: Sequence[int]) -> Bundle:
    chosen = {
        "members": tuple(bundle.manifest.members[n] for n in rows),
        "early_exit": None,
        "detector": None,
    }
    return dataclasses.replace(bundle, manifest=bundle.manifest.model_copy(update=chosen))


def _run(bundle: Bundle, precision: str, images: Pixels, copies: int) -> Probabilities:
    """The members' answers on that many augmented copies of every image."""
    plan = Plan.reference(cores=usable_cores(), members=usable_cores())
    if precision == "int8":
        plan = plan.model_copy(update={"engine": INT8.name, "precision": precision})
    return predict_members(bundle, plan, augmented(images, copies * len(images)))
