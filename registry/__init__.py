"""Keeps ensembles: versions and aliases in a database, members' files in a store."""

from registry.catalogue import Registry, StoredVersion
from registry.database import storage_errors
from registry.queries import HOW_TO_TRAIN
from registry.rows import AliasMove, EnsembleEntry
from registry.storage import Sharing
from registry.work_folders import AbandonedRun, abandoned_runs

__all__ = [
    "HOW_TO_TRAIN",
    "AbandonedRun",
    "AliasMove",
    "EnsembleEntry",
    "Registry",
    "Sharing",
    "StoredVersion",
    "abandoned_runs",
    "storage_errors",
]
