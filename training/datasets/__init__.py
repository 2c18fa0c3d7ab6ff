"""From a user's folders or CSV to checked, decoded and split images. Needs no torch."""

from training.datasets.dataset import Dataset, prepare
from training.datasets.listing import list_samples
from training.datasets.samples import Listing, Sample, Split
from training.datasets.splits import Part
from training.datasets.walking import find_images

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
