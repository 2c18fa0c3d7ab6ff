"""From a user's folders or CSV to checked, decoded and split images. Needs no torch."""

from polyvote.training.datasets.dataset import Dataset, ImageSet, Subset, prepare
from polyvote.training.datasets.listing import list_samples
from polyvote.training.datasets.samples import (
    AS_FOUND,
    Listing,
    ListOptions,
    Sample,
    Split,
    find_images,
)
from polyvote.training.datasets.splits import Part

__all__ = [
    "AS_FOUND",
    "Dataset",
    "ImageSet",
    "ListOptions",
    "Listing",
    "Part",
    "Sample",
    "Split",
    "Subset",
    "find_images",
    "list_samples",
    "prepare",
]
