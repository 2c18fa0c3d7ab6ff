"""From a user's folders or CSV to checked, decoded and split images. Needs no torch."""

from polyvote.training.datasets.dataset import Dataset, prepare
from polyvote.training.datasets.listing import list_samples
from polyvote.training.datasets.samples import Listing, Sample, Split
from polyvote.training.datasets.splits import Part
from polyvote.training.datasets.walking import find_images

__all__ = [
    "Dataset",
    "Listing",
    "Part",
    "Sample",
    "Split",
    "find_images",
    "list_samples",
    "prepare",
]
