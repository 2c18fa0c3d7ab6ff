"""An ensemble at a glance, as the CLI and the server list it."""

import contextlib
from collections.abc import Mapping
from datetime import datetime
from typing import Literal, get_args

from pydantic import BaseModel, Field

from polyvote.common.errors import InvalidInputError
from polyvote.common.options import Mode
from polyvote.ensembling.metrics import MeasuredOn, Metrics
from polyvote.inference.replies import Problem, Runtime
from polyvote.models.manifest import Manifest
from polyvote.registry import AliasMove, EnsembleEntry
from polyvote.registry.queries import PairedComparison


class LoadState(BaseModel):
    state: Literal["unloaded", "loading", "loaded", "failed"] = "unloaded"
    runtime: Runtime | None = None
    reason: str | None = None
    """Why that runtime was chosen."""
    error: Problem | None = None


class VersionSummary(BaseModel):
    version: int
    aliases: list[str]
    created_at: datetime
    members: int
    classes: int
    fusion: str
    mode: Mode
    rules: dict[str, list[Mode]] = Field(
        description="The fusion rules that a request may choose, each with its modes."
    )
    metrics: Mapping[MeasuredOn, Metrics]
    load: LoadState | None = None
    """Only a server knows it."""


class EnsembleSummary(BaseModel):
    name: str
    aliases: dict[str, int]
    versions: list[VersionSummary]
    history: list[AliasMove]
    rollback_version: int | None = Field(description="The one that a rollback would make live.")
    comparisons: list[PairedComparison]


def summarise(entry: EnsembleEntry) -> EnsembleSummary:
    versions = [
        VersionSummary(
            version=manifest.version,
            aliases=[
                alias for alias, number in entry.aliases.items() if number == manifest.version
            ],
            created_at=manifest.created_at,
            members=len(manifest.members),
            classes=len(manifest.labels),
            fusion=manifest.fusion.rule,
            mode=manifest.mode,
            rules=_rules(manifest),
            metrics=manifest.metrics,
        )
        for manifest in entry.versions
    ]
    return EnsembleSummary(
        name=entry.name,
        aliases=entry.aliases,
        versions=versions,
        history=entry.history,
        rollback_version=entry.rollback_version,
        comparisons=entry.comparisons,
    )


def _rules(manifest: Manifest) -> dict[str, list[Mode]]:
    rules: dict[str, list[Mode]] = {}
    for rule in manifest.fusion.usable_rules:
        for mode in get_args(Mode):
            with contextlib.suppress(InvalidInputError):
                allowed = manifest.choose_mode(mode, rule)
                rules.setdefault(rule, []).append(allowed)
    return rules
