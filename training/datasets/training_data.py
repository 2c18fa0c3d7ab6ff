"""A data set as training uses it: in parts, in a fixed order, and at every size that is needed."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, get_args

import numpy as np

from polyvote.common.arrays import Floats, Indices, Probabilities
from polyvote.images import Reading
from polyvote.images.inputs import read_file
from polyvote.images.preprocessing import Preprocessing
from polyvote.models.detector import MAX_IMAGES, Detector
from polyvote.models.fitting import LabelledOutputs
from polyvote.training.datasets.dataset import Dataset, Subset, by_turns, prepare
from polyvote.training.datasets.folds import NOT_LEARNED, related
from polyvote.training.datasets.samples import Listing
from polyvote.training.datasets.splits import SET_ASIDE, Part
from polyvote.training.progress import Progress
from polyvote.training.wording import count, some

HELD_OUT: tuple[Part, ...] = ("tuning", "check", "test")
_PARITY_IMAGES = 6
_FEW_DETECTOR_IMAGES, _FEW_DETECTOR_GROUPS = 60, 10


class TrainingData:
    def __init__(self, dataset: Dataset, *, learn_from_check: bool) -> None:
        self.dataset = dataset
        self._datasets = {dataset.preprocessing.height: dataset}
        # In the order of their hashes, so that moving or renaming files changes nothing.
        self.parts: dict[Part, Indices] = {
            part: np.array(sorted(dataset.indices(part), key=dataset.file_hashes.__getitem__), int)
            for part in get_args(Part)
        }
        if learn_from_check:
            self.parts["train"] = np.concatenate([self.parts["train"], self.parts["check"]])
            self.parts["check"] = self.parts["check"][:0]
        self.held_out = np.concatenate([self.parts[part] for part in HELD_OUT])
        # Members may be compared on these, unlike on the images that are only reported on.
        self.compared = np.concatenate([self.parts["tuning"], self.parts["train"]])
        self.parity_images = self.parts["tuning"][:_PARITY_IMAGES]
        # Read now: hours later, the drive that holds them may be gone.
        self.parity_files = [read_file(dataset.samples[i].path) for i in self.parity_images]

    @property
    def counts(self) -> tuple[int, int]:
        """Of the images to learn from, and of those held out."""
        return len(self.parts["train"]), len(self.held_out)

    @property
    def has_val(self) -> bool:
        """Whether the user gave the images to tune and check on."""
        return any(sample.split == "val" for sample in self.dataset.samples)

    def facts(self) -> dict[str, Any]:
        """The fields of a `TrainingRecord` that describe the images."""
        return {
            "data_fingerprint": self.dataset.fingerprint,
            "images": {part: len(found) for part, found in self.parts.items()},
            "grouped": self.dataset.is_grouped,
            "skipped_labels": self.dataset.skipped_labels,
            "skipped_files": self.dataset.skipped_files,
            "feedback_labels": tuple(sorted(set(self.dataset.labels) - self.dataset.listed_labels)),
        }

    def summary(self) -> str:
        parts = [f"{len(found):,} {part}" for part, found in self.parts.items() if len(found)]
        sizes = zip(self.dataset.labels, np.bincount(self.dataset.targets).tolist(), strict=True)
        ordered = sorted(sizes, key=lambda each: each[1])  # the rarest are the ones to know of
        classes = some([f"{label} ({size:,})" for label, size in ordered], 12)
        return f"Classes: {classes}. Images: {', '.join(parts)}."

    def folds_summary(self) -> str:
        folds = self.dataset.folds[self.dataset.folds != NOT_LEARNED]
        return (
            f"The members' heads learn from {len(folds):,} images, and are cross-validated in "
            f"{count(len(set(folds)), 'fold')}."
        )

    def detector_images(self, *, frozen: bool) -> Indices:
        """Those that show a network's usual features. Ones that it learned do only in need."""
        samples, images = self.dataset.samples, np.concatenate([self.parts[p] for p in SET_ASIDE])
        groups = len(np.unique(related([samples[index] for index in images])))
        if frozen or len(images) < _FEW_DETECTOR_IMAGES or groups < _FEW_DETECTOR_GROUPS:
            images = np.concatenate([images, self.parts["train"]])
        # Each class of each group in turn, so that no one patient stands for all.
        images, first = np.random.default_rng(0).permutation(images), dict[object, int]()
        kinds = [
            first.setdefault((samples[i].label, samples[i].group_key), len(first)) for i in images
        ]
        return images[by_turns(np.array(kinds))][:MAX_IMAGES]

    def fit_detector(self, images: Indices, features: Floats) -> Detector | None:
        return Detector.fit(features, related([self.dataset.samples[i] for i in images]))

    def add_sizes(self, sizes: Iterable[int], scratch: Path) -> None:
        """Decode the images at each size that is new."""
        for size in set(sizes) - self._datasets.keys():
            self._datasets[size] = self.dataset.at_size(size, scratch)

    def close(self) -> None:
        for dataset in self._datasets.values():
            dataset.close()

    def images(self, size: int, chosen: Indices) -> Subset:
        return Subset(self._datasets[size], chosen)

    def learned_hashes(self, size: int, learned: Indices) -> frozenset[str]:
        return self._datasets[size].used(learned).hashes

    def by_part(self, held_out: Iterable[Probabilities]) -> dict[str, LabelledOutputs]:
        ends = np.cumsum([len(self.parts[part]) for part in HELD_OUT])
        answers = np.split(np.stack(list(held_out)), ends[:-1], axis=1)
        return {
            part: LabelledOutputs(own, self.dataset.targets[self.parts[part]])
            for part, own in zip(HELD_OUT, answers, strict=True)
        }


@contextmanager
def load_training_data(
    listing: Listing,
    sizes: set[int],
    progress: Progress,
    *,
    reading: Reading,
    skip_bad: bool,
    scratch: Path,
    known: Mapping[str, Part] | None = None,
    learn_from_check: bool = False,
) -> Iterator[TrainingData]:
    """The largest size decides the check and the split, so that all members share them."""
    side = max(sizes)
    dataset = prepare(
        listing,
        Preprocessing(height=side, width=side, reading=reading),
        scratch=scratch,
        skip_bad=skip_bad,
        known=known or {},
        on_progress=functools.partial(progress.update, "Reading images"),
    )
    with dataset, closing(TrainingData(dataset, learn_from_check=learn_from_check)) as data:
        for note in dataset.notes:
            progress.note(note)
        data.add_sizes(sizes, scratch)
        yield data
