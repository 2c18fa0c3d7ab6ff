"""OME metadata that describes several stage positions, as Micro-Manager writes it."""

from collections import defaultdict
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

_FILE_REFERENCES = ".//{*}TiffData/{*}UUID"


def own_metadata(xml: str, pages: int) -> str | None:
    """The metadata of only the positions in this file, or None if there is nothing to narrow.

    Every file of an acquisition describes all positions, and seldom says which file it is.
    tifffile would go by its name, which an upload lacks, so this goes by its number of `pages`.
    """
    root = ElementTree.fromstring(xml)
    images = root.findall("{*}Image")
    by_file: dict[str, list[Element]] = defaultdict(list)
    for image in images:
        files = {uuid.get("FileName", "") for uuid in image.iterfind(_FILE_REFERENCES)}
        if len(files) == 1:
            by_file[files.pop()].append(image)
    references = root.iterfind(_FILE_REFERENCES)
    named = {uuid.get("FileName", "") for uuid in references if uuid.text == root.get("UUID")}
    fitting = [name for name in named or list(by_file) if _count_planes(by_file[name]) == pages]
    # Where the positions are laid out alike, it does not matter which of them this file is.
    layouts = [[_layout(image) for image in by_file[name]] for name in fitting]
    if len(images) < 2 or not layouts or any(layout != layouts[0] for layout in layouts):
        return None
    root[:] = [each for each in root if each not in images or each in by_file[fitting[0]]]
    for part in root.findall(".//{*}TiffData"):
        del part[:]  # Planes that name no file are in this one.
    return ElementTree.tostring(root, encoding="unicode")


def _count_planes(images: list[Element]) -> int:
    parts = (part for image in images for part in image.iterfind(".//{*}TiffData"))
    return sum(int(part.get("PlaneCount", 1)) for part in parts)


def _layout(image: Element) -> list[dict[str, str]]:
    return [part.attrib for part in image.iterfind(".//{*}TiffData")]
