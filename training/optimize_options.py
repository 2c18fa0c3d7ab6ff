"""What a user can ask of `optimize`."""

from dataclasses import dataclass
from pathlib import Path

from polyvote.common.options import Mode
from polyvote.ensembling.operating_point import Sensitivity
from polyvote.training.datasets import AS_FOUND, ListOptions


@dataclass(frozen=True)
class StudentOptions:
    architecture: str
    weights: str
    size: int
    seconds: float
    unlabelled: tuple[Path, ...]
    alone: bool
    """Whether it is a version of its own. Otherwise it goes first, in adaptive mode."""


@dataclass(frozen=True)
class OptimizeOptions:
    max_members: int | None = None
    budget_ms: float | None = None
    mode: Mode | None = None
    int8: bool = True
    promote: bool = False
    listing: ListOptions = AS_FOUND
    sensitivity: Sensitivity | None = None
    student: StudentOptions | None = None
