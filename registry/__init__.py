"""Keeps ensembles: versions and aliases in a database, members' files in a store beside it."""

from registry.catalogue import Registry, StoredVersion
from registry.database import storage_errors
from registry.queries import HOW_TO_TRAIN
from registry.rows import AliasMove, EnsembleEntry

__all__ = [
    "HOW_TO_TRAIN",
    "AliasMove",
    "EnsembleEntry",
    "Registry",
    "StoredVersion",
    "storage_errors",
]
