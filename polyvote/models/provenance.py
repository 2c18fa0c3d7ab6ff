"""Which images a version has learned or been fitted from, so that no figure rests on them."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from polyvote.common.files import hash_bytes
from polyvote.common.records import Record
from polyvote.models.manifest import Bundle


class _Groups(Record):
    learned: tuple[str, ...] = ()
    fitted: tuple[str, ...] = ()


@dataclass(frozen=True)
class Used:
    hashes: frozenset[str] = frozenset()
    """Of the images' files, and of their pixels."""
    groups: frozenset[str] = frozenset()

    def __or__(self, other: "Used") -> "Used":
        return Used(self.hashes | other.hashes, self.groups | other.groups)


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
            Used(learned, frozenset(groups.learned)),
            Used(listed(manifest.fitted_from), frozenset(groups.fitted)),
        )

    def record(self, bundle: Bundle, folder: Path) -> Bundle:
        """The bundle with this as its own, in new files in `folder`. Members keep their lists."""
        files = dict(bundle.files)

        def write(content: bytes) -> str:
            digest = hash_bytes(content)
            files[digest] = folder / digest
            files[digest].write_bytes(content)
            return digest

        groups = _Groups(learned=sorted(self.learned.groups), fitted=sorted(self.fitted.groups))
        digests = {
            "fitted_from": write(hash_list(self.fitted.hashes)),
            "groups": write(groups.model_dump_json().encode()) if groups != _Groups() else None,
        }
        manifest = bundle.manifest.model_copy(update=digests)
        return Bundle(manifest, files, bundle.probes, bundle.variants)


def hash_list(hashes: Iterable[str]) -> bytes:
    return "".join(f"{line}\n" for line in sorted(set(hashes))).encode()
