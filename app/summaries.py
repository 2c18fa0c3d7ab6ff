"""An ensemble at a glance, as the CLI and the server list it."""

from collections.abc import Mapping
from datetime import datetime
from typing import Literal

from pydantic import BaseModel

from polyvote.ensembling.metrics import MeasuredOn, Metrics
from polyvote.inference.replies import Problem, Runtime
from polyvote.registry import AliasMove, EnsembleEntry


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
    metrics: Mapping[MeasuredOn, Metrics]
    load: LoadState | None = None
    """Only a server knows it."""


class EnsembleSummary(BaseModel):
    name: str
    aliases: dict[str, int]
    versions: list[VersionSummary]
    history: list[AliasMove]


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
            metrics=manifest.metrics,
        )
        for manifest in entry.versions
    ]
    return EnsembleSummary(
        name=entry.name, aliases=entry.aliases, versions=versions, history=entry.history
    )
