"""Which images a version has learned or been fitted from, so that no figure rests on them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from polyvote.common.arrays import Probabilities
from polyvote.common.files import hash_bytes
from polyvote.common.records import Digest, Record
from polyvote.models.manifest import Bundle

_Look = Digest  # a perceptual hash has as many bits


class _Groups(Record):
    """The private part of a provenance."""

    learned: tuple[str, ...] = ()
    fitted: tuple[str, ...] = ()
    learned_looks: tuple[_Look, ...] = ()
    fitted_looks: tuple[_Look, ...] = ()


@dataclass(frozen=True)
class Used:
    hashes: frozenset[str] = frozenset()
    """Of the images' files, and of their pixels."""
    groups: frozenset[str] = frozenset()
    looks: frozenset[str] = frozenset()
    """Perceptual hashes. Private, since a blurred outline of an image can be made from one."""

    def __or__(self, other: Used) -> Used:
        return Used(
            self.hashes | other.hashes, self.groups | other.groups, self.looks | other.looks
        )


@dataclass(frozen=True)
class Provenance:
    learned: Used
    """By any member."""
    fitted: Used
    """The tuning and check images."""

    @classmethod
    def of(cls, bundle: Bundle) -> Self:
        manifest, files = bundle.manifest, bundle.files

        def listed(*digests: str | None) -> frozenset[str]:
            paths = (files[digest] for digest in set(digests) if digest)
            return frozenset(line for path in paths for line in path.read_text().split())

        bundle.verify_provenance()
        groups = _Groups()
        if bundle.groups:
            groups = _Groups.model_validate_json(bundle.groups.read_bytes())
        learned = listed(*(member.learned_from for member in manifest.members))
        return cls(
            Used(learned, frozenset(groups.learned), frozenset(groups.learned_looks)),
            Used(
                listed(manifest.fitted_from),
                frozenset(groups.fitted),
                frozenset(groups.fitted_looks),
            ),
        )

    def record(self, bundle: Bundle, folder: Path) -> Bundle:
        """The bundle with this as its own, in new files in `folder`. Members keep their lists."""
        files = dict(bundle.files)

        def write(content: bytes) -> str:
            digest = hash_bytes(content)
            files[digest] = folder / digest
            files[digest].write_bytes(content)
            return digest

        groups = _Groups(
            learned=sorted(self.learned.groups),
            fitted=sorted(self.fitted.groups),
            learned_looks=sorted(self.learned.looks),
            fitted_looks=sorted(self.fitted.looks - self.learned.looks),
        )
        digests = {
            "fitted_from": write(hash_list(self.fitted.hashes)),
            "groups": write(groups.model_dump_json().encode()) if groups != _Groups() else None,
        }
        manifest = bundle.manifest.model_copy(update=digests)
        return Bundle(manifest, files, bundle.probes, bundle.variants)


def hash_list(hashes: Iterable[str]) -> bytes:
    return "".join(f"{line}\n" for line in sorted(set(hashes))).encode()


def answer_list(answers: Mapping[str, Probabilities]) -> bytes:
    """A line for each image: its file's hash, and then a probability for each label."""
    return hash_list(" ".join([key, *(f"{p:.6g}" for p in row)]) for key, row in answers.items())


def out_of_fold_answers(bundle: Bundle) -> dict[str, Probabilities]:
    """By file hash, [members, classes]: what the members said of an image before learning it.

    The row of a member that never learned the image is zeros, since it can simply be asked.
    """
    manifest = bundle.manifest
    found: dict[str, Probabilities] = {}
    for index, member in enumerate(manifest.members):
        columns = [member.labels.index(label) for label in manifest.labels]
        text = bundle.files[member.out_of_fold].read_text() if member.out_of_fold else ""
        for key, *row in map(str.split, text.splitlines()):
            own = found.setdefault(key, np.zeros((len(manifest.members), len(columns))))
            own[index] = np.array(row, float)[columns]
    for index, member in enumerate(manifest.members):
        learned = bundle.files[member.learned_from].read_text() if member.learned_from else ""
        for key in found.keys() & learned.split():
            if not found[key][index].any():
                del found[key]
    return found
