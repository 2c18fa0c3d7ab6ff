"""What earlier releases stored still opens. Each folder here was written by its release."""

import contextlib
import shutil
import sqlite3
from pathlib import Path

import pytest

from polyvote import Ensemble
from polyvote.common.options import EngineOptions
from polyvote.common.records import Reference
from polyvote.engines.selection import REFERENCE_OPTIONS
from polyvote.exchange.exports import read_export
from polyvote.registry import Registry
from tests.support.models import RED, expected, picture


def restore(schema, tmp_path):
    """The release's folder, and its registry."""
    release = Path(__file__).with_name(f"release-schema-{schema}")
    home = Path(shutil.copytree(release / "home", tmp_path / "home"))
    with contextlib.closing(sqlite3.connect(home / "registry.db")) as database:
        database.executescript((home / "registry.sql").read_text())
    return release, Registry(home)


def test_schema_0001_opens_whole_and_answers_as_before(tmp_path):
    release, registry = restore("0001", tmp_path)
    assert registry.describe("colours").aliases == {"live": 2}
    assert registry.placements("colours") == {"a" * 64: "check"}
    stored = registry.resolve(Reference("colours", 1)).bundle
    assert (stored.manifest.metrics["check"].images, stored.probes.is_file()) == (9, True)
    for bundle in (stored, read_export(release / "export")):
        with Ensemble(bundle, REFERENCE_OPTIONS) as ensemble:
            [prediction] = ensemble.predict(picture(RED))
            assert ensemble.predict(picture(RED), fusion="ridge")[0].label == "red"
        assert prediction.probabilities == pytest.approx(expected(RED, (1, 2)), abs=1e-5)
    registry.add_version(stored)
    assert len(registry.members()) == 2  # their ids are the same as they were


def test_schema_0003_keeps_its_calibration_and_its_int8_variant(tmp_path):
    release, registry = restore("0003", tmp_path)
    assert registry.describe("colours").aliases == {"live": 2}
    stored = registry.resolve(Reference("colours")).bundle
    recorded = {"red": 0.546031, "green": 0.312097, "blue": 0.141872}
    for bundle in (stored, read_export(release / "export")):
        for options, tolerance in (
            (REFERENCE_OPTIONS, 1e-5),
            (EngineOptions(precision="int8"), 0.02),
        ):
            with Ensemble(bundle, options) as ensemble:
                [prediction] = ensemble.predict(picture((140, 125, 100)))
                assert ensemble.runtime.precision == options.precision
            assert prediction.probabilities == pytest.approx(recorded, abs=tolerance)
            assert prediction.prediction_set == ["red"]
    registry.add_version(stored)
    assert len(registry.members()) == 2


def test_a_stored_calibration_of_vote_shares_is_not_passed_off_as_one_of_probabilities(tmp_path):
    _, registry = restore("0003", tmp_path)
    with Ensemble(registry.resolve(Reference("votes")).bundle, REFERENCE_OPTIONS) as ensemble:
        [prediction] = ensemble.predict(picture((140, 125, 100)))
    assert (prediction.label, prediction.prediction_set, prediction.needs_review) == (
        "red",
        None,
        True,
    )
    assert prediction.confidence == pytest.approx((0.500176 + 0.518) / 2, abs=1e-5)


def test_the_files_that_a_killed_release_marked_are_collected_unless_in_use(tmp_path):
    _, registry = restore("0003", tmp_path)
    store, bundle = registry.home / "store", registry.resolve(Reference("colours")).bundle
    used, orphan, unmarked = bundle.manifest.members[0].sha256, "a" * 64, "b" * 64
    for name in (orphan, unmarked, f"{orphan}.doubt", f"{used}.doubt"):
        (store / name).touch()
    registry.add_version(bundle)
    assert [(store / name).exists() for name in (used, orphan, unmarked)] == [True, False, True]
    assert not list(store.glob("*.doubt"))
