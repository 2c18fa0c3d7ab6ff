"""Chooses each member's precision on the tuning split, and gates the result on the check split."""

import time
from collections import Counter
from pathlib import Path

import numpy as np
import onnx

from polyvote.common.arrays import Pixels, Probabilities
from polyvote.common.errors import EngineError
from polyvote.common.files import hash_bytes, hash_file
from polyvote.common.machine import usable_cores
from polyvote.engines import INT8, Plan
from polyvote.engines.interface import machine_key
from polyvote.engines.trial import answers, measure_parity
from polyvote.models.gate import COPIES, MAX_PROBES, MIN_IMAGES, augmented, changes
from polyvote.models.graph import Graph
from polyvote.models.manifest import Bundle, Manifest, Member
from polyvote.models.variants import Variant, save_check
from polyvote.training.progress import Progress
from polyvote.training.quantising.balancing import balance
from polyvote.training.quantising.narrowing import find_activations, narrow
from polyvote.training.quantising.observing import Seen, observe
from polyvote.training.quantising.rounding import Method, candidates, round_to_int8

# From the fastest to the most exact. After the last comes floating point.
METHODS = (
    Method("whole", round_shortcuts=True),
    Method("with float shortcuts", round_shortcuts=False),
    Method("with a float first quarter", round_shortcuts=False, float_share=0.25),
)
_CALIBRATION_IMAGES = 32
_TUNING_COPIES = 2
_AIM = 0.8  # of the gate's limits, since the check split will differ


def passes_per_member(images: int) -> int:
    """Roughly what a build costs, in float32 passes, with that many images in each split."""
    return 2 * (COPIES + _TUNING_COPIES) * min(images, MAX_PROBES) + 4 * _CALIBRATION_IMAGES


def build_int8(
    bundle: Bundle, tuning: Pixels, check: Pixels, folder: Path, progress: Progress, deadline: float
) -> tuple[Variant, dict[str, Path]]:
    """A variant, passed or failed, and its files. Raises `EngineError` if none can be gated."""
    if len(check) < MIN_IMAGES:
        raise EngineError(f"the gate needs {MIN_IMAGES} check images, and there are {len(check)}")
    if "int8" not in INT8.precisions():
        raise EngineError("this processor has no int8 kernels")
    builder = _Builder(bundle, tuning, folder)
    builder.tune(progress, deadline)

    progress.note("Checking int8 against float32 on the check split.")
    expected, found = (
        builder.ask(bundle.manifest, precision, check, COPIES) for precision in ("fp32", "int8")
    )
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
        self._seen: dict[str, dict[str, Seen]] = {}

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
            raise EngineError("the members have no convolutions to run in int8")
        expected, found = (
            self.ask(self._manifest, precision, self._tuning, _TUNING_COPIES)
            for precision in ("fp32", "int8")
        )
        while time.monotonic() < deadline:
            parity = measure_parity(self._manifest, expected, found)
            progress.note(
                f"On the tuning split, int8 differs from float32 by {parity.mean_change:.4f} on "
                f"average and {parity.worst_change:.3f} at worst."
            )
            # With over half of the members in floating point, little speed would be left to gain.
            last = len(METHODS) - (2 * (len(self.replaced) - 1) < len(self._steps))
            movable = [n for n, member in enumerate(members) if self._steps[member.sha256] < last]
            if not movable or parity.share_of_limits <= _AIM:
                break
            # Squared, so that a member with a few large changes counts for the worst-case limit.
            errors = (changes(expected, found) ** 2).mean(axis=1)
            worst = members[max(movable, key=lambda n: errors[n])]
            self._make(worst, self._steps[worst.sha256] + 1)
            changed = [n for n, member in enumerate(members) if member.sha256 == worst.sha256]
            only = {"members": tuple(members[n] for n in changed), "early_exit": None}
            alone = self._manifest.model_copy(update=only)
            found[changed] = self.ask(alone, "int8", self._tuning, _TUNING_COPIES)

    def ask(self, manifest: Manifest, precision: str, images: Pixels, each: int) -> Probabilities:
        """The members' answers on `each` augmented copies of every image."""
        plan = Plan.reference(cores=usable_cores(), members=usable_cores())
        files = self.files
        if precision == "int8":
            plan = plan.model_copy(update={"engine": INT8.name, "precision": precision})
            files = files | {old: files[new] for old, new in self.replaced.items()}
        return answers(Bundle(manifest, files), plan, augmented(images, each * len(images)))

    def _make(self, member: Member, step: int) -> None:
        digest = member.sha256
        if old := self.replaced.pop(digest, None):
            self.files[old].unlink(missing_ok=True)
        graph = Graph(onnx.load(self.files[digest], "protobuf"))
        self._steps[digest] = step if candidates(graph) else len(METHODS)
        if self._steps[digest] == len(METHODS):
            return
        activations = find_activations(graph)
        if digest not in self._seen:
            watched = [n.input[0] for n in candidates(graph)] + [a.source for a in activations]
            prepare = member.preprocessing
            pixels = np.stack([prepare.resize(x) for x in self._tuning[:_CALIBRATION_IMAGES]])
            self._seen[digest] = observe(graph, watched, list(prepare.normalise(pixels)))
        seen = dict(self._seen[digest])
        for activation in (each for each in activations if each.source in seen):
            narrow(graph, activation, seen[activation.source])
        balance(graph, seen)
        content = round_to_int8(graph, seen, METHODS[step]).SerializeToString()
        self.replaced[digest] = new = hash_bytes(content)
        self.files[new] = self._folder / new
        self.files[new].write_bytes(content)
