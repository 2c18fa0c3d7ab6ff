"""Keeps ensembles: versions and aliases in a database, members' files in a store."""

from polyvote.registry.database import storage_errors
from polyvote.registry.feedback import Answer, Feedback, FeedbackStore, Submission
from polyvote.registry.queries import HOW_TO_TRAIN, AliasMove, EnsembleEntry
from polyvote.registry.registry import Registry, StoredVersion
from polyvote.registry.storage import Sharing
from polyvote.registry.work_folders import AbandonedRun, abandoned_runs

__all__ = [
    "HOW_TO_TRAIN",
    "AbandonedRun",
    "AliasMove",
    "Answer",
    "EnsembleEntry",
    "Feedback",
    "FeedbackStore",
    "Registry",
    "Sharing",
    "StoredVersion",
    "Submission",
    "abandoned_runs",
    "storage_errors",
]
