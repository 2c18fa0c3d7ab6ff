"""Finds the fastest plan that gives float32's answers, by trying the plans out."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from polyvote.common.arrays import Pixels, Probabilities
from polyvote.common.errors import DamagedFileError, EngineError, InferenceError, LoadError
from polyvote.common.machine import Stopwatch
from polyvote.common.options import EngineOptions
from polyvote.common.records import Record
from polyvote.engines import ENGINES, Plan
from polyvote.engines.gpu.devices import gpu_names
from polyvote.engines.gpu.engine import BATCH_SIZES
from polyvote.engines.interface import machine_key
from polyvote.engines.pool import MemberPool
from polyvote.models.gate import (
    COPIES,
    MIN_IMAGES,
    PROBES_ELSEWHERE,
    Parity,
    augmented,
    load_probes,
    synthetic_probes,
)
from polyvote.models.manifest import Bundle, Manifest
from polyvote.models.variants import Variant, load_check

# Timings are noisy, so a plan must be this much faster than the reference to displace it.
_CLEAR_GAIN = 1.05
_TIMED_ROUNDS = 4
_FLOAT32_PROBES = 16  # another engine in float32 is either right or plainly broken
_TIMED_IMAGES = {"cpu": 2, "cuda": 32}


class Choice(Record):
    plan: Plan
    reason: str
    rates: dict[str, float] | None = None
    """Member runs a second, for each plan that was timed."""
    settled: bool = True
    """False where the CPU won and a plan failed to run, which may not happen next time."""


def run_trial(
    bundle: Bundle, options: EngineOptions, cores: int, cache: Path | None = None
) -> Choice:
    """Time each plan that the options allow, and take the fastest that passes the gate."""
    probes = load_probes(bundle.probes)
    plans, notes = _candidates(bundle, options, cores, len(probes))
    rates = _time_plans(bundle, plans, synthetic_probes(1)[0], notes, cache)
    all_ran = len(rates) == len(plans)
    reference = Plan.reference(cores=cores, members=len(bundle.manifest.members))
    gate, rejected = _Gate(bundle, probes, reference, cache), set()

    def merit(plan: Plan) -> float:
        return rates[plan] * (_CLEAR_GAIN if plan == reference else 1)

    for plan in sorted(rates, key=merit, reverse=True):
        if (kind := (plan.engine, plan.device, plan.precision)) in rejected:
            continue
        try:
            evidence = gate.check(plan)
        except EngineError as error:
            all_ran &= not isinstance(error, LoadError | InferenceError)
            notes.append(f"{plan} was rejected: {error}")
            rejected.add(kind)
            continue
        reason = f"it is the fastest of {len(rates)} plan(s) that passes the gate: {evidence}"
        if plan.is_reference:
            reason = "no other plan both matches float32 and is clearly faster"
        return Choice(
            plan=plan,
            reason="; ".join([reason, *notes]),
            rates={str(other): round(rate, 1) for other, rate in rates.items()},
            settled=all_ran or plan.device == "cuda",
        )
    raise EngineError(
        f"nothing can run with device {options.device}, engine {options.engine} and "
        f"precision {options.precision}: {'; '.join(notes) or 'no engine offers that'}"
    )


def _candidates(
    bundle: Bundle, options: EngineOptions, cores: int, probes: int
) -> tuple[list[Plan], list[str]]:
    """The plans worth timing, and why other engines offer none."""
    plans: list[Plan] = []
    notes, members = [], len(bundle.manifest.members)
    for (name, device), engine in ENGINES.items():
        if options.engine not in ("auto", name) or options.device not in ("auto", device):
            continue
        if options.engine == "auto" and not engine.automatic:
            continue
        if options.device == "auto" and device == "cuda" and not gpu_names():
            notes.append("the driver shows no NVIDIA GPU")
            continue
        try:
            offered = engine.precisions()
        except EngineError as error:
            notes.append(f"{name} on {device}: {error}")
            continue
        if options.precision not in ("auto", *offered):
            notes.append(f"{name} on {device} has no {options.precision} on this machine")
        for precision in (p for p in offered if options.precision in ("auto", p)):
            if precision == "int8" and (lack := _why_no_int8(bundle)):
                notes.append(lack)
                continue
            if precision not in ("fp32", "int8", options.precision) and probes < MIN_IMAGES:
                notes.append(_why_no_probes(bundle, precision, probes))
                continue
            plans += engine.plans(precision, cores=cores, members=members)
    return list(dict.fromkeys(plans)), list(dict.fromkeys(notes))


def _why_no_int8(bundle: Bundle) -> str | None:
    if not (variant := bundle.variants.get("int8")):
        return "there is no int8 variant; `polyvote optimize` builds one"
    if not variant.files:
        return str(variant)
    if not variant.passed_on(machine_key()) and not bundle.files[str(variant.probes)].is_file():
        return f"int8 has yet to be checked on this processor, and {PROBES_ELSEWHERE}"
    return None


def _why_no_probes(bundle: Bundle, precision: str, probes: int) -> str:
    if not probes and bundle.probes:
        return f"{precision} cannot be checked, since {PROBES_ELSEWHERE}"
    return (
        f"{precision} must be checked on {MIN_IMAGES} held-out images, and this version has "
        f"{probes}; `polyvote optimize` adds more"
    )


class _Gate:
    """Compares plans with the reference, whose answers are worked out once."""

    def __init__(
        self, bundle: Bundle, probes: Sequence[Pixels], reference: Plan, cache: Path | None
    ) -> None:
        self._bundle, self._cache, self._held_out = bundle, cache, len(probes)
        # Made-up pictures serve only for float32, and for a precision that was asked for by name.
        self._probes = [*probes, *synthetic_probes(max(0, _FLOAT32_PROBES - len(probes)))]
        self._expected = functools.cache(
            lambda count: answers(bundle, reference, augmented(self._probes, count))
        )

    def check(self, plan: Plan) -> str:
        """What shows that the plan matches float32. Raises `EngineError` if it does not."""
        if plan.is_reference:
            return "it is the reference"
        if variant := self._bundle.variants.get(plan.precision):
            return self._check_variant(plan, variant)
        count = _FLOAT32_PROBES if plan.precision == "fp32" else COPIES * len(self._probes)
        evidence = self._compare(plan, self._probes, self._expected(count))
        if plan.precision != "fp32" and self._held_out < MIN_IMAGES:
            evidence += f", but only {self._held_out} of the originals are held-out images"
        return evidence

    def _check_variant(self, plan: Plan, variant: Variant) -> str:
        """Integer kernels differ between processors, so each kind must pass the gate itself."""
        if variant.passed_on(machine_key()):
            return str(variant.parity)
        try:
            self._bundle.verify_variant(plan.precision)
        except DamagedFileError as error:
            raise LoadError(str(error)) from error
        images, expected = load_check(self._bundle.files[str(variant.probes)])
        return self._compare(plan, list(images), expected)

    def _compare(self, plan: Plan, probes: Sequence[Pixels], expected: Probabilities) -> str:
        images, rows = list(augmented(probes, expected.shape[1])), np.arange(expected.shape[1])
        if plan.device == "cuda":  # enough of them to fill every batch size
            rows = np.resize(rows, max(len(rows), sum(BATCH_SIZES)))
        found = answers(self._bundle, plan, (images[row] for row in rows), self._cache)
        return str(require_parity(self._bundle.manifest, expected[:, rows], found))


def measure_parity(manifest: Manifest, expected: Probabilities, found: Probabilities) -> Parity:
    """Of the version's calibrated answers, given two sets of [members, images, classes]."""
    # In full: the least change can make adaptive mode ask one member more, in any precision.
    before, after = (manifest.fuse(each, mode="full") for each in (expected, found))
    return Parity.between(before, after, (expected, found))


def require_parity(manifest: Manifest, expected: Probabilities, found: Probabilities) -> Parity:
    if not (parity := measure_parity(manifest, expected, found)).passes:
        raise EngineError(str(parity))
    return parity


def _time_plans(
    bundle: Bundle, plans: list[Plan], image: Pixels, notes: list[str], cache: Path | None
) -> dict[Plan, float]:
    """Member runs a second, of each plan that runs, on just enough members to occupy it."""
    rates = {}
    # Those that run in int8 first, or its timing would be floating point's.
    members = sorted(bundle.manifest.members, key=lambda m: bundle.runs_as(m, "int8") == m.sha256)
    for plan in plans:
        workers = max(other.workers for other in plans if other.device == plan.device)
        sample = Manifest.of(bundle.manifest.name, members[:workers])
        try:
            slow_to_build = cache if plan.device == "cuda" else None
            pool = MemberPool(dataclasses.replace(bundle, manifest=sample), plan, slow_to_build)
            with contextlib.closing(pool):
                batch = [pool.prepare(image)] * _TIMED_IMAGES[plan.device]
                best_ms = min(_time_ms(pool, batch) for _ in range(_TIMED_ROUNDS))
            rates[plan] = 1000 * len(batch) * len(sample.members) / best_ms
        except EngineError as error:
            notes.append(str(error)[:300])
    return rates


def _time_ms(pool: MemberPool, batch: list[tuple[Pixels, ...]]) -> float:
    stopwatch = Stopwatch()
    pool.run(batch)
    return stopwatch.ms


def answers(
    bundle: Bundle, plan: Plan, probes: Iterable[Pixels], cache: Path | None = None
) -> Probabilities:
    """Every member's, of shape [members, probes, classes]."""
    with contextlib.closing(MemberPool(bundle, plan, cache)) as pool:
        # On a GPU each batch size has kernels and a graph of its own.
        sizes = itertools.cycle(BATCH_SIZES if plan.device == "cuda" else [pool.batch_size])
        prepared = map(pool.prepare, probes)
        batches = iter(lambda: list(itertools.islice(prepared, next(sizes))), [])
        return np.concatenate([pool.run(batch).probabilities for batch in batches], axis=1)
