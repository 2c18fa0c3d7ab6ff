"""Selects the engine and precision that a version runs with on this machine.

Every plan that the options allow is benchmarked, and the fastest that passes the parity gate is
selected. The selection is cached in the home until anything that it depends on changes.
"""

import contextlib
import dataclasses
import functools
import math
from pathlib import Path

from pydantic import ValidationError

from polyvote.common.concurrency import CrashError, run_isolated
from polyvote.common.errors import EngineError, InferenceError, LoadError
from polyvote.common.files import atomic_write, hash_bytes, make_home
from polyvote.common.machine import Stopwatch, usable_cores
from polyvote.common.options import EngineOptions
from polyvote.common.records import Record
from polyvote.engines import ENGINES, Engine, Plan, check_engine_name, machine_key
from polyvote.engines.pool import MemberPool, Prepared
from polyvote.engines.validation import ParityGate
from polyvote.models.gate import (
    LIMITS,
    MIN_IMAGES,
    PROBES_ELSEWHERE,
    Parity,
    load_probes,
    synthetic_probes,
)
from polyvote.models.manifest import Bundle, Manifest, Member

REFERENCE_OPTIONS = EngineOptions(device="cpu", precision="fp32", engine="onnxruntime")

_FUSION_FIELDS = {"fusion", "mode", "calibration", "other_calibrations", "operating_point"}
_TIMEOUT_S, _TIMEOUT_PER_MEMBER_S = 120, 90
_COMPILING_FACTOR = 10
# Timings are noisy, so a plan must be this much faster than the reference to displace it.
_MIN_SPEEDUP = 1.05
_TIMED_ROUNDS = 4


class Selection(Record):
    plan: Plan
    reason: str
    """For users: why this plan, and why any other could not be used."""
    throughput: dict[str, float] | None = None
    """Member runs a second, for each plan that was timed."""
    cacheable: bool = True
    """False where the CPU won and a plan failed to run, which may not happen next time."""


def select_plan(
    bundle: Bundle,
    options: EngineOptions,
    home: Path,
    cache: Path | None = None,
    *,
    refresh: bool = False,
) -> Selection:
    """The cached selection, or a new one. Engines may keep compiled members in `cache`."""
    check_engine_name(options.engine)
    cores = options.cores or usable_cores()
    if dataclasses.replace(options, cores=None) == REFERENCE_OPTIONS:
        plan = Plan.reference(cores=cores, members=len(bundle.manifest.members))
        return Selection(plan=plan, reason="it was asked for")

    if not refresh and (cached := cached_selection(bundle, options, home)):
        return cached
    selection = _benchmark_in_subprocess(bundle, options, cores, cache)
    # A read-only home costs only another benchmark.
    with contextlib.suppress(OSError):
        if selection.cacheable:
            make_home(home)
            with atomic_write(_cache_path(bundle, options, home)) as file:
                file.write(selection.model_dump_json().encode())
    return selection


def cached_selection(bundle: Bundle, options: EngineOptions, home: Path) -> Selection | None:
    with contextlib.suppress(OSError, ValidationError):
        return Selection.model_validate_json(_cache_path(bundle, options, home).read_bytes())
    return None


def _cache_path(bundle: Bundle, options: EngineOptions, home: Path) -> Path:
    """Named after everything that the selection depends on."""
    key = (
        [member.id for member in bundle.manifest.members],
        bundle.probes and bundle.probes.name,
        bundle.has_all_probes,
        bundle.variants,
        bundle.manifest.model_dump(include=_FUSION_FIELDS),  # the gate is on fused predictions
        LIMITS,
        options,
        usable_cores(),
        {entry: engine.driver_key() for entry, engine in ENGINES.items()},
        machine_key(),
    )
    return home / "cache" / "plans" / f"{hash_bytes(repr(key).encode())}.json"


def _benchmark_in_subprocess(
    bundle: Bundle, options: EngineOptions, cores: int, cache: Path | None = None
) -> Selection:
    """Apart, so that a crashing engine spares the server and the losers take no memory here."""
    timeout_s = _TIMEOUT_S + len(bundle.manifest.members) * _TIMEOUT_PER_MEMBER_S
    if any(e.compiles_slowly and e.driver_key() is not None for e in _allowed_engines(options)):
        timeout_s *= _COMPILING_FACTOR
    try:
        return run_isolated(
            functools.partial(benchmark_engines, bundle, options, cores, cache), timeout_s=timeout_s
        )
    except CrashError as error:
        reason = f"the speed test of the engines failed: {error}"
        requested, fallback = (
            (o.engine, o.device, o.precision) for o in (options, REFERENCE_OPTIONS)
        )
        allowed = all(a in ("auto", b) for a, b in zip(requested, fallback, strict=True))
        if requested == fallback or not allowed:
            raise EngineError(reason) from error
    # The reference may be what crashed, so it too must get through a benchmark.
    plan = _benchmark_in_subprocess(bundle, REFERENCE_OPTIONS, cores).plan
    return Selection(plan=plan, reason=reason, cacheable=False)


def benchmark_engines(
    bundle: Bundle, options: EngineOptions, cores: int, cache: Path | None = None
) -> Selection:
    """Time each plan that the options allow, and take the fastest that passes the gate."""
    probes = load_probes(bundle.probes)
    plans, notes = _candidates(bundle, options, cores, len(probes))
    throughput, failures = _time_plans(bundle, plans, cache)
    notes, all_ran = (
        [*dict.fromkeys(notes), *dict.fromkeys(" ".join(each.split()) for each in failures)],
        not failures,
    )
    reference = Plan.reference(cores=cores, members=len(bundle.manifest.members))
    gate, rejected = ParityGate(bundle, probes, reference, cache), set()

    def score(plan: Plan) -> float:
        return throughput[plan] * (_MIN_SPEEDUP if plan == reference else 1)

    for plan in sorted(throughput, key=score, reverse=True):
        if (kind := (plan.engine, plan.device, plan.precision)) in rejected:
            continue
        try:
            parity = None if plan.is_reference else gate.check(plan)
        except EngineError as error:
            all_ran &= not isinstance(error, LoadError | InferenceError)
            notes.append(f"{plan} was rejected: {error}")
            rejected.add(kind)
            continue
        compared = len(set(map(str, throughput))) > 1
        return Selection(
            plan=plan,
            reason="; ".join([_why_selected(bundle, plan, parity, len(probes), compared), *notes]),
            throughput={
                f"{each}, {each.workers} workers x {each.threads} threads": round(rate, 1)
                for each, rate in throughput.items()
            },
            cacheable=all_ran or plan.device != reference.device,
        )
    raise EngineError(
        f"nothing can run with device {options.device}, engine {options.engine} and "
        f"precision {options.precision}: {'; '.join(notes) or 'no engine offers that'}"
    )


def _allowed_engines(options: EngineOptions) -> list[Engine]:
    return [
        engine
        for engine in ENGINES.values()
        if options.device in ("auto", engine.device)
        and (engine.automatic if options.engine == "auto" else options.engine == engine.name)
    ]


def _candidates(
    bundle: Bundle, options: EngineOptions, cores: int, probes: int
) -> tuple[list[Plan], list[str]]:
    """The plans worth timing, and why other engines offer none."""
    plans: list[Plan] = []
    notes, members = [], len(bundle.manifest.members)
    for engine in _allowed_engines(options):
        label = f"{engine.name} on {engine.device}"
        try:
            if options.device == "auto":  # one note then stands for all of a device's engines
                engine.require_hardware()
        except EngineError as error:
            notes.append(str(error))
            continue
        try:
            offered = engine.precisions()
        except EngineError as error:
            notes.append(f"{label}: {error}")
            continue
        if options.precision not in ("auto", *offered):
            notes.append(f"{label} has no {options.precision} on this machine")
        for precision in (p for p in offered if options.precision in ("auto", p)):
            if precision == "int8" and (problem := _why_no_int8(bundle)):
                notes.append(problem)
            elif precision not in ("fp32", "int8", options.precision) and probes < MIN_IMAGES:
                notes.append(_why_no_probes(bundle, precision, probes))
            else:
                plans += engine.plans(precision, cores=cores, members=members)
    return list(dict.fromkeys(plans)), notes


def _time_plans(
    bundle: Bundle, plans: list[Plan], cache: Path | None
) -> tuple[dict[Plan, float], list[str]]:
    """Member runs a second, on a sample of the members, and why any plan failed."""
    throughput, failures, image = {}, [], synthetic_probes(1)[0]
    for plan in plans:
        engine = ENGINES[plan.engine, plan.device]
        workers = max(other.workers for other in plans if other.device == plan.device)
        sample = Manifest.of(bundle.manifest.name, _sample(bundle, workers))
        try:
            compiled = cache if engine.compiles_slowly else None
            pool = MemberPool(dataclasses.replace(bundle, manifest=sample), plan, compiled)
            with contextlib.closing(pool):
                batch = [pool.prepare(image)] * engine.benchmark_batch_size
                best_ms = min(_time_ms(pool, batch) for _ in range(_TIMED_ROUNDS))
            throughput[plan] = 1000 * len(batch) * len(sample.members) / best_ms
        except EngineError as error:
            failures.append(str(error)[:300])
    return throughput, failures


def _sample(bundle: Bundle, workers: int) -> list[Member]:
    """One member of each kind, since an engine that suits ResNets need not suit transformers, and
    as many more as it takes to occupy the workers."""

    def kind(member: Member) -> tuple[object, ...]:
        # The same architecture gives much the same size, whatever its activations.
        size = round(math.log2(bundle.files[member.sha256].stat().st_size))
        return size, member.preprocessing.height, bundle.runs_as(member, "int8") == member.sha256

    members = bundle.manifest.members
    first = [*{kind(member): member for member in reversed(members)}.values()]
    others = [member for member in members if member not in first]
    return [*first, *others][: max(workers, len(first))]


def _time_ms(pool: MemberPool, batch: list[Prepared]) -> float:
    stopwatch = Stopwatch()
    pool.run(batch)
    return stopwatch.ms


def _why_selected(
    bundle: Bundle, plan: Plan, parity: Parity | None, probes: int, compared: bool
) -> str:
    if parity is None:  # the reference
        if not compared:
            return "it is the only option with these settings"
        return "no other option both agrees with float32 and is clearly faster"
    reason = "it is the fastest option that agrees" if compared else "it agrees"
    reason += f" with float32 ({parity.agreement:.1%} of labels match on {parity.images} images"
    if plan.precision not in ("fp32", *bundle.variants) and probes < MIN_IMAGES:
        reason += f", but only {probes} of the originals are held-out images"
    return f"{reason})"


def _why_no_int8(bundle: Bundle) -> str | None:
    if not (variant := bundle.variants.get("int8")):
        return "there is no int8 variant (`polyvote optimize` builds one)"
    if not variant.files:
        return "int8 failed its gate: its results differed too much from float32's"
    if not variant.passed_on(machine_key()) and not bundle.files[str(variant.probes)].is_file():
        return f"int8 has yet to be checked on this processor, and {PROBES_ELSEWHERE}"
    return None


def _why_no_probes(bundle: Bundle, precision: str, probes: int) -> str:
    if not probes and bundle.probes:
        return f"{precision} cannot be checked, since {PROBES_ELSEWHERE}"
    return (
        f"{precision} must be checked on {MIN_IMAGES} held-out images, and this version has "
        f"{probes} (`polyvote optimize` adds more)"
    )
