"""Chooses how a version runs on this machine, and remembers the choice."""

import contextlib
import dataclasses
import functools
from pathlib import Path

from pydantic import ValidationError

from polyvote.common.concurrency import CrashError, run_isolated
from polyvote.common.errors import EngineError
from polyvote.common.files import atomic_write, hash_bytes, make_home
from polyvote.common.machine import usable_cores
from polyvote.common.options import EngineOptions
from polyvote.engines import Plan
from polyvote.engines.gpu.devices import gpu_key, has_gpu_driver
from polyvote.engines.interface import machine_key
from polyvote.engines.trial import Choice, run_trial
from polyvote.models.gate import LIMITS
from polyvote.models.manifest import Bundle

REFERENCE_OPTIONS = EngineOptions(device="cpu", precision="fp32", engine="onnxruntime")

_DECIDES_ANSWERS = {"fusion", "mode", "calibration", "other_calibrations"}
_TRIAL_TIMEOUT_S = 120
_TRIAL_TIMEOUT_PER_MEMBER_S = 90
_COMPILING_FACTOR = 10


def choose_plan(
    bundle: Bundle,
    options: EngineOptions,
    home: Path,
    cache: Path | None = None,
    *,
    afresh: bool = False,
) -> Choice:
    cores = options.cores or usable_cores()
    if dataclasses.replace(options, cores=None) == REFERENCE_OPTIONS:
        plan = Plan.reference(cores=cores, members=len(bundle.manifest.members))
        return Choice(plan=plan, reason="it was asked for")

    if not afresh and (remembered := remembered_plan(bundle, options, home)):
        return remembered
    choice = _isolated_trial(bundle, options, cores, cache)
    # A read-only home costs only another trial.
    with contextlib.suppress(OSError):
        if choice.settled:
            make_home(home)
            with atomic_write(_memory(bundle, options, home)) as file:
                file.write(choice.model_dump_json().encode())
    return choice


def remembered_plan(bundle: Bundle, options: EngineOptions, home: Path) -> Choice | None:
    with contextlib.suppress(OSError, ValidationError):
        return Choice.model_validate_json(_memory(bundle, options, home).read_bytes())
    return None


def _isolated_trial(
    bundle: Bundle, options: EngineOptions, cores: int, cache: Path | None = None
) -> Choice:
    """Apart, so that a crashing engine spares the server and the losers take no memory here."""
    timeout_s = _TRIAL_TIMEOUT_S + len(bundle.manifest.members) * _TRIAL_TIMEOUT_PER_MEMBER_S
    if options.engine == "torch" or (options.device != "cpu" and has_gpu_driver()):
        timeout_s *= _COMPILING_FACTOR
    try:
        return run_isolated(
            functools.partial(run_trial, bundle, options, cores, cache), timeout_s=timeout_s
        )
    except CrashError as error:
        reason = f"the trial of the engines failed: {error}"
        wishes, offers = ((o.engine, o.device, o.precision) for o in (options, REFERENCE_OPTIONS))
        allowed = all(wish in ("auto", offer) for wish, offer in zip(wishes, offers, strict=True))
        if wishes == offers or not allowed:
            raise EngineError(reason) from error
    # The reference may be what crashed, so it too must get through a trial.
    plan = _isolated_trial(bundle, REFERENCE_OPTIONS, cores).plan
    return Choice(plan=plan, reason=reason, settled=False)


def _memory(bundle: Bundle, options: EngineOptions, home: Path) -> Path:
    """Named after everything that the outcome of a trial depends on."""
    members = [member.id for member in bundle.manifest.members]
    # The gate is on the version's own answers.
    answering = bundle.manifest.model_dump(include=_DECIDES_ANSWERS), LIMITS
    probes = bundle.probes and bundle.probes.name, bundle.has_all_probes
    facts = (
        members,
        probes,
        bundle.variants,
        answering,
        options,
        usable_cores(),
        gpu_key(),
        machine_key(),
    )
    return home / "cache" / "plans" / f"{hash_bytes(repr(facts).encode())}.json"
