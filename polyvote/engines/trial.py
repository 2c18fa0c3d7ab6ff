"""The parity gate: runs a plan on held-out images, and compares it with float32."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from polyvote.common.arrays import Pixels, Probabilities
from polyvote.common.errors import DamagedFileError, EngineError, LoadError
from polyvote.engines import ENGINES, Plan, machine_key
from polyvote.engines.pool import MemberPool
from polyvote.models.gate import (
    COPIES,
    MAX_MEMBER_CHANGE,
    Parity,
    augmented,
    changes,
    synthetic_probes,
)
from polyvote.models.manifest import Bundle, Manifest
from polyvote.models.variants import Variant, load_check

_SPOT_CHECK_IMAGES = 8
_FLOAT32_PROBES = 16  # another engine in float32 is either right or plainly broken


class ParityGate:
    """Compares plans with the reference, whose probabilities are worked out once."""

    def __init__(
        self, bundle: Bundle, probes: Sequence[Pixels], reference: Plan, cache: Path | None
    ) -> None:
        self._bundle, self._cache = bundle, cache
        # Synthetic images serve only for float32, and for a precision that was asked for by name.
        self._probes = [*probes, *synthetic_probes(max(0, _FLOAT32_PROBES - len(probes)))]
        self._expected = functools.cache(
            lambda count: answers(bundle, reference, augmented(self._probes, count))
        )

    def check(self, plan: Plan) -> Parity:
        """How closely the plan matches float32. Raises `EngineError` if not closely enough."""
        if variant := self._bundle.variants.get(plan.precision):
            return self._check_variant(plan, variant)
        count = _FLOAT32_PROBES if plan.precision == "fp32" else COPIES * len(self._probes)
        return self._compare(plan, self._probes, self._expected(count))

    def _check_variant(self, plan: Plan, variant: Variant) -> Parity:
        """Integer kernels differ between processors, so each kind must pass the gate itself."""
        passed = variant.passed_on(machine_key())
        if passed and not self._bundle.has_all_probes:
            return variant.parity
        try:
            self._bundle.verify_variant(plan.precision)
        except DamagedFileError as error:
            raise LoadError(str(error)) from error
        images, expected = load_check(self._bundle.files[str(variant.probes)])
        if passed:
            # It passed with the builder's threads. A few images show a fault that others bring out.
            found = answers(self._bundle, plan, images[-_SPOT_CHECK_IMAGES:], self._cache)
            before = expected[:, : len(images)][:, -_SPOT_CHECK_IMAGES:]
            if changes(before, found).mean(axis=1).max() <= MAX_MEMBER_CHANGE:
                return variant.parity
        return self._compare(plan, list(images), expected)

    def _compare(self, plan: Plan, probes: Sequence[Pixels], expected: Probabilities) -> Parity:
        images = list(augmented(probes, expected.shape[1]))
        # Images repeat until they fill every batch size.
        sizes = ENGINES[plan.engine, plan.device].parity_batch_sizes
        rows = np.resize(np.arange(len(images)), max(len(images), sum(sizes)))
        found = answers(self._bundle, plan, (images[row] for row in rows), self._cache)
        return require_parity(self._bundle.manifest, expected[:, rows], found)


def measure_parity(manifest: Manifest, expected: Probabilities, found: Probabilities) -> Parity:
    """Of the version's calibrated predictions, given two sets of [members, images, classes]."""
    # In full: the least change can make adaptive mode run one member more, in any precision.
    before, after = (manifest.fuse(each, mode="full") for each in (expected, found))
    return Parity.between(before, after, (expected, found))


def require_parity(manifest: Manifest, expected: Probabilities, found: Probabilities) -> Parity:
    if not (parity := measure_parity(manifest, expected, found)).passes:
        raise EngineError(str(parity))
    return parity


def answers(
    bundle: Bundle, plan: Plan, images: Iterable[Pixels], cache: Path | None = None
) -> Probabilities:
    """Every member's probabilities, of shape [members, images, classes]."""
    engine = ENGINES[plan.engine, plan.device]
    with contextlib.closing(MemberPool(bundle, plan, cache)) as pool:
        sizes = itertools.cycle(engine.parity_batch_sizes or [pool.batch_size])
        prepared = map(pool.prepare, images)
        batches = iter(lambda: list(itertools.islice(prepared, next(sizes))), [])
        return np.concatenate([pool.run(batch).probabilities for batch in batches], axis=1)
