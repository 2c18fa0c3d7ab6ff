import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from polyvote.common.errors import InvalidInputError
from polyvote.images import Reading, fit_reading, measure_intensity, read_image
from tests.images.files import (
    GREY,
    RGB,
    assert_refused,
    assert_shows,
    deepen,
    saved,
    tiff,
)


def cell(brightness, side=64):
    field = np.full((side, side), 100, np.uint16)
    field[20:26, 20:26] = brightness
    return field


def fitted(*files, **settings):
    reading = Reading(**settings)
    return fit_reading(reading, (measure_intensity(data, reading) for data in files))


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_unfitted_data_is_scaled_by_the_smallest_depth_that_fits(bits):
    assert_shows(tiff(deepen(GREY * 0.8, bits)), GREY * 0.8)


@pytest.mark.parametrize("side", [32, 512])
def test_dim_cell_stays_dimmer_however_little_of_the_field_it_covers(side):
    dim, bright = tiff(cell(600, side)), tiff(cell(2100, side))
    reading = fitted(dim, bright)
    assert [read_image(data, reading).max() for data in (dim, bright)] == [64, 255]


def test_sensor_defects_do_not_set_the_range():
    field = cell(900)
    field[[3, 40, 40, 41], [9, 50, 51, 50]] = 65535
    field[60, 60] = 0
    assert fitted(tiff(field)).intensity_range == (100, 900)


def test_one_overexposed_file_does_not_set_the_range():
    usual, odd = (measure_intensity(tiff(cell(level)), Reading()) for level in (900, 65535))
    assert fit_reading(Reading(), [usual] * 200 + [odd]).intensity_range == (100, 900)


def test_only_the_chosen_channels_are_measured():
    data = tiff(np.stack([cell(900), cell(5000)]), imagej=True)
    assert fitted(data, channels=(0,)).intensity_range == (100, 900)


@given(value=st.floats(-1e30, 1e30), side=st.integers(1, 4))
def test_blank_files_fit_a_range_that_can_be_stored(value, side):
    reading = fitted(tiff(np.full((side, side), value)))
    assert Reading.model_validate_json(reading.model_dump_json()) == reading


def test_given_range_is_kept():
    assert fitted(tiff(cell(900)), intensity_range=(0, 50)).intensity_range == (0, 50)


def test_8_bit_files_are_refused_only_if_training_saw_none():
    deep, shallow = tiff(cell(900)), saved(GREY, "PNG")
    assert fitted(shallow) == Reading()
    assert_shows(shallow, GREY, fitted(deep, shallow), within=0)
    assert_shows(tiff(GREY), GREY, fitted(deep, shallow), within=0)
    assert_refused(shallow, "intensity_mismatch", "--intensity-range LOW,HIGH", fitted(deep))


def test_8_bit_file_is_measured_from_its_header():
    assert measure_intensity(saved(RGB, "PNG")[:100], Reading()) is None


@pytest.mark.parametrize("format_name", ["PNG", "TIFF"])
def test_8_bit_copy_with_a_stated_range_matches_the_original(format_name):
    reading = Reading(intensity_range=(500, 2000), accepts_8bit=False)
    original = read_image(tiff(GREY.astype(np.uint16) * 10 + 200), reading)
    assert_shows(saved(GREY, format_name), original, reading, stated_range=(200, 2750))


@pytest.mark.parametrize("bad", [(5, 5), (9, 1), (0, np.inf), (np.nan, 1)])
def test_range_must_be_finite_and_rise(bad):
    with pytest.raises(ValidationError):
        Reading(intensity_range=bad)
    with pytest.raises(InvalidInputError, match="LOW < HIGH"):
        read_image(tiff(GREY), stated_range=bad)


@pytest.mark.parametrize("channels", [(), (-1,), (0, 1, 2, 3)])
def test_one_to_three_channels_can_be_chosen(channels):
    with pytest.raises(ValidationError):
        Reading(channels=channels)
