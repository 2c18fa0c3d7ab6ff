"""Which images must stay on the same side of every split."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from polyvote.training.datasets.decoding import Image

Key = TypeVar("Key", bound=Hashable)


def gather(images: Iterable[Image], key: Callable[[Image], Key]) -> dict[Key, list[Image]]:
    gathered = defaultdict(list)
    for image in images:
        gathered[key(image)].append(image)
    return dict(gathered)


def group_of(image: Image) -> str | None:
    return image.sample.group_key


def find_clusters(images: Sequence[Image]) -> list[list[Image]]:
    """The sets of images that are linked, at any remove, by equal pixels or by a group.

    Equal files decode to equal pixels, so they need no link of their own.
    """
    parents = {image.pixel_hash: image.pixel_hash for image in images}

    def root(node: str) -> str:
        while parents[node] != node:
            parents[node] = parents[parents[node]]
            node = parents[node]
        return node

    first_of_group: dict[str, str] = {}
    for image in images:
        if group := group_of(image):
            first = first_of_group.setdefault(group, image.pixel_hash)
            parents[root(image.pixel_hash)] = root(first)
    return list(gather(images, lambda image: root(image.pixel_hash)).values())
