"""Finds the fastest plan that gives float32's answers, by trying the plans out."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterable

import numpy as np

from polyvote.arrays import Pixels, Probabilities
from polyvote.engines import ENGINES, Plan
from polyvote.engines.interface import machine_key
from polyvote.engines.pool import MemberPool
from polyvote.errors import EngineError
from polyvote.manifest import Bundle, Manifest
from polyvote.options import EngineOptions
from polyvote.probes import load_probes
from polyvote.record import Record
from polyvote.stopwatch import Stopwatch
from polyvote.variants import Drift, Variant, load_check, views

# The gate, on the largest change in any probability of an image.
MAX_MEAN_FUSED_CHANGE = 0.01
MAX_MEMBER_CHANGE = 0.1
NEAR_TIE = 0.02

# Timings are noisy, so a plan must be this much faster than the reference to displace it.
_CLEAR_GAIN = 1.05
_TIMED_ROUNDS = 4


class Choice(Record):
    plan: Plan
    reason: str
    rates: dict[str, float] | None = None
    """Member runs a second, for each plan that was timed."""
    settled: bool = True
    """False where a plan failed to run, which may not happen next time."""


def run_trial(bundle: Bundle, options: EngineOptions, cores: int) -> Choice:
    """Time each plan that the options allow, and take the fastest that passes the gate."""
    members = len(bundle.manifest.members)
    plans, notes = _candidates(bundle, options, cores)
    probes = load_probes(bundle.probes)
    rates = _time_plans(bundle, plans, probes, notes)
    reference = Plan.reference(cores=cores, members=members)
    expected = functools.cache(lambda: answers(bundle, reference, probes))

    def merit(plan: Plan) -> float:
        return rates[plan] * (_CLEAR_GAIN if plan == reference else 1)

    for plan in sorted(rates, key=merit, reverse=True):
        try:
            if plan.precision in bundle.variants:
                _check_variant(bundle, plan, bundle.variants[plan.precision])
            elif not plan.is_reference:
                check_parity(expected(), answers(bundle, plan, probes))
        except EngineError as error:
            notes.append(f"{plan} was rejected: {error}")
            continue
        reason = f"of {len(rates)} plan(s) timed, none that matches float32 is clearly faster"
        return Choice(
            plan=plan,
            reason="; ".join([reason, *notes]),
            rates={str(other): round(rate, 1) for other, rate in rates.items()},
            settled=len(rates) == len(plans),
        )
    raise EngineError(
        f"nothing can run with device {options.device}, engine {options.engine} and "
        f"precision {options.precision}: {'; '.join(notes) or 'no engine offers that'}"
    )


def _candidates(bundle: Bundle, options: EngineOptions, cores: int) -> tuple[list[Plan], list[str]]:
    """The plans worth timing, and why other engines offer none."""
    plans: list[Plan] = []
    notes, members = [], len(bundle.manifest.members)
    for (name, device), engine in ENGINES.items():
        if options.engine not in ("auto", name) or options.device not in ("auto", device):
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
            layout = functools.partial(Plan.side_by_side, name, device, precision)
            if device == "cpu":
                plans += [layout(cores=cores, members=members), layout(cores=cores, members=1)]
            else:
                plans.append(layout(cores=1, members=members))
    return list(dict.fromkeys(plans)), notes


def _why_no_int8(bundle: Bundle) -> str | None:
    if variant := bundle.variants.get("int8"):
        return None if variant.files else str(variant)
    return "there is no int8 variant; `polyvote optimize` builds one"


def _check_variant(bundle: Bundle, plan: Plan, variant: Variant) -> None:
    """Integer kernels differ between processors, so each kind must pass the gate itself."""
    if variant.checked_on != machine_key():
        images, expected = load_check(bundle.files[str(variant.probes)])
        found = answers(bundle, plan, views(images, len(expected)))
        if not (drift := Drift.between(expected, found.mean(axis=0))).passes:
            raise EngineError(str(drift))


def _time_plans(
    bundle: Bundle, plans: list[Plan], probes: Pixels, notes: list[str]
) -> dict[Plan, float]:
    """Member runs a second, of each plan that runs, on just enough members to occupy it."""
    workers = max((plan.workers for plan in plans), default=1)
    sample = Manifest.of(bundle.manifest.name, bundle.manifest.members[:workers])
    rates = {}
    for plan in plans:
        try:
            pool = MemberPool(dataclasses.replace(bundle, manifest=sample), plan)
            with contextlib.closing(pool):
                batch = [pool.prepare(probe) for probe in probes[:2]]
                best_ms = min(_time_ms(pool, batch) for _ in range(_TIMED_ROUNDS))
            rates[plan] = 1000 * len(batch) * len(sample.members) / best_ms
        except EngineError as error:
            notes.append(str(error)[:300])
    return rates


def _time_ms(pool: MemberPool, batch: list[tuple[Pixels, ...]]) -> float:
    stopwatch = Stopwatch()
    pool.run(batch)
    return stopwatch.ms


def answers(bundle: Bundle, plan: Plan, probes: Iterable[Pixels]) -> Probabilities:
    """Every member's, of shape [members, probes, classes]."""
    with contextlib.closing(MemberPool(bundle, plan)) as pool:
        prepared, found = map(pool.prepare, probes), []
        while batch := list(itertools.islice(prepared, pool.batch_size)):
            found.append(pool.run(batch).probabilities)
        return np.concatenate(found, axis=1)


def check_parity(expected: Probabilities, found: Probabilities) -> None:
    """Raise `EngineError` unless two sets of [members, images, classes] say the same."""
    fused, expected_fused = found.mean(axis=0), expected.mean(axis=0)
    fused_change = abs(fused - expected_fused).max(axis=1).mean()
    member_change = abs(found - expected).max()
    # Written so that NaN fails.
    if not (fused_change <= MAX_MEAN_FUSED_CHANGE and member_change <= MAX_MEMBER_CHANGE):
        raise EngineError(
            f"its probabilities differ from float32's by {fused_change:.3f} on average "
            f"and by up to {member_change:.3f} in one member"
        )
    chosen = expected_fused[np.arange(len(fused)), fused.argmax(axis=1)]
    if (expected_fused.max(axis=1) - chosen > NEAR_TIE).any():
        raise EngineError("it changes the label of a probe")
