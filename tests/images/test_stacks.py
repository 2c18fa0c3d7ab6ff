import numpy as np
import pytest

from polyvote.images import Reading
from tests.images.files import (
    GREY,
    RGB,
    assert_refused,
    assert_shows,
    deepen,
    dicom,
    saved,
    tiff,
)

ZCYX = np.random.default_rng(0).integers(256, size=(3, 4, 10, 12), dtype=np.uint8)
ZYX, CYX = ZCYX[:, 0], ZCYX[0]
STACKS = {
    "plain": tiff(ZYX, photometric="minisblack", metadata=None),
    "page by page": tiff(*ZYX),
    "imagej": tiff(deepen(ZYX), imagej=True, metadata={"axes": "ZYX"}),
    "imagej, one header": tiff(ZYX, imagej=True, truncate=True, metadata={"axes": "ZYX"}),
    "ome": tiff(ZYX, ome=True, photometric="minisblack", metadata={"axes": "TYX"}),
    "dicom": dicom(deepen(ZYX, 12), bits=12),
}
CHANNELS = {
    "plain": tiff(CYX, photometric="minisblack", metadata=None),
    "planar": tiff(CYX, photometric="minisblack", planarconfig="separate"),
    "interleaved": tiff(np.dstack(CYX), photometric="minisblack", planarconfig="contig"),
    "imagej": tiff(deepen(CYX), imagej=True, metadata={"axes": "CYX"}),
    "ome": tiff(CYX, ome=True, photometric="minisblack", metadata={"axes": "CYX"}),
}
HYPERSTACKS = {
    "imagej": tiff(ZCYX, imagej=True, metadata={"axes": "ZCYX"}),
    "ome": tiff(ZCYX.swapaxes(0, 1), ome=True, photometric="minisblack", metadata={"axes": "CZYX"}),
    "unnamed": tiff(ZCYX, photometric="minisblack"),
}


@pytest.mark.parametrize("kind", STACKS)
def test_stack_is_projected_only_when_asked(kind):
    assert_refused(STACKS[kind], "multi_page", r"3 slices.*--stack max\|mean")
    assert_shows(STACKS[kind], ZYX.max(0), Reading(stack="max"))
    assert_shows(STACKS[kind], ZYX.mean(0), Reading(stack="mean"))


@pytest.mark.parametrize("kind", CHANNELS)
def test_channels_are_read_only_when_chosen(kind):
    data = CHANNELS[kind]
    assert_refused(data, "multi_page", "--channels")
    assert_shows(data, CYX[3], Reading(channels=(3,)))
    assert_shows(data, np.dstack([CYX[0], CYX[2], 0 * CYX[0]]), Reading(channels=(0, 2)))
    assert_shows(data, np.dstack(CYX[[3, 1, 0]]), Reading(channels=(3, 1, 0)))
    assert_refused(data, "unsupported", "channel 4.*only 4", Reading(channels=(4,)))


@pytest.mark.parametrize("kind", HYPERSTACKS)
def test_hyperstack_needs_both_settings(kind):
    data = HYPERSTACKS[kind]
    assert_refused(data, "multi_page", reading=Reading(stack="max"))
    assert_refused(data, "multi_page", reading=Reading(channels=(0,)))
    assert_shows(data, ZCYX[:, 2].max(0), Reading(stack="max", channels=(2,)))


@pytest.mark.parametrize("format_name", ["TIFF", "PNG"])
def test_fourth_dye_saved_as_alpha_can_be_chosen(format_name):
    data = saved(np.dstack(CYX), format_name)
    assert_shows(data, np.dstack(CYX[[0, 1, 3]]), Reading(channels=(0, 1, 3)), within=0)


def test_single_picture_is_a_stack_of_one():
    assert_shows(tiff(RGB), RGB, Reading(stack="mean"), within=0)


def test_colour_stack():
    assert_shows(tiff(RGB, 255 - RGB), np.maximum(RGB, 255 - RGB), Reading(stack="max"))


@pytest.mark.parametrize(
    "data",
    [
        tiff(GREY, GREY[:20, :21]),
        tiff(GREY, GREY, ome=True),
        tiff(ZCYX, imagej=True, metadata={"axes": "TZYX"}),
    ],
    ids=["two sizes", "two positions", "time and depth"],
)
def test_unrelated_pictures_are_never_projected(data):
    assert_refused(data, "multi_page", reading=Reading(stack="max"))


def micro_manager(planes, *files):
    """One of the `files` of an acquisition with three slices at each position."""
    images = "".join(
        f'<Image ID="Image:{position}"><Pixels DimensionOrder="XYZCT" Type="uint8" SizeX="12" '
        'SizeY="10" SizeZ="3" SizeC="1" SizeT="1">'
        + "".join(
            f'<TiffData FirstZ="{z}" IFD="{3 * files[:position].count(name) + z}" PlaneCount="1">'
            f'<UUID FileName="{name}.ome.tif">urn:uuid:{name}</UUID></TiffData>'
            for z in range(3)
        )
        + "</Pixels></Image>"
        for position, name in enumerate(files)
    )
    xml = f'<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06">{images}</OME>'
    imagej = (271, "s", 0, f"ImageJ=1.53\nimages={3 * len(files)}\nslices=3\nframes=2\n")
    first = planes[0], {"description": xml, "extratags": [imagej]}
    # tifffile will not write a second description (270), so another text tag is renumbered.
    return tiff(first, *planes[1:], metadata=None).replace(b"\x0f\x01\x02\0", b"\x0e\x01\x02\0", 1)


@pytest.mark.parametrize("reading", [Reading(), Reading(stack="max")])
def test_two_positions_in_one_file_are_called_separate_images(reading):
    data = micro_manager([*ZYX, *ZYX], "both", "both")
    assert_refused(data, "multi_page", "2 separate images", reading)


def test_one_position_is_read_without_the_files_of_the_others():
    data = micro_manager(ZYX, "first", "second")
    assert_refused(data, "multi_page", "3 slices")
    assert_shows(data, ZYX.max(0), Reading(stack="max"))
