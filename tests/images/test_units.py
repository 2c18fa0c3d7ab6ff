import numpy as np
import pytest

from polyvote.images import Reading, fit_reading, measure_intensity, read_image
from tests.images.files import assert_refused, tiff

RAMP = np.tile(np.linspace(300, 4000, 64), (64, 1))
DARK_FRAME = np.random.default_rng(0).normal(100, 8, RAMP.shape)
CELLS = DARK_FRAME + np.pad(np.full((12, 12), 3000), 26)


def file(values, dtype="u2"):
    return tiff(values.astype(dtype))


def fitted(*files, **settings):
    reading = Reading(**settings)
    return fit_reading(reading, [measure_intensity(data, reading) for data in files])


@pytest.mark.parametrize("picture", [RAMP, RAMP - 300, CELLS], ids=["ramp", "from 0", "cells"])
@pytest.mark.parametrize(
    ("dtype", "trained", "sent"),
    [
        ("u2", 1, 16),
        ("u2", 16, 1),
        ("u2", 1, 1 / 16),
        ("u2", 1 / 16, 1),
        ("f4", 1, 1 / 4095),
        ("f4", 1 / 4095, 1),
        ("f4", 1 / 16, 1 / 4095),
    ],
)
def test_other_units_are_refused(picture, dtype, trained, sent):
    reading = fitted(file(picture * trained, dtype), file(DARK_FRAME * trained, dtype))
    assert_refused(file(picture * sent, dtype), "intensity_mismatch", "other units", reading)


@pytest.mark.parametrize(("high", "sent"), [(4000, 16), (4000, 4), (64000, 1)])
def test_a_stored_range_alone_refuses_other_units(high, sent):
    reading = Reading(intensity_range=(high * 0.075, high))
    assert_refused(file(RAMP * sent), "intensity_mismatch", reading=reading)


def test_shifted_units_are_refused():
    assert_refused(file(RAMP - 32768, "i2"), "intensity_mismatch", reading=fitted(file(RAMP)))


@pytest.mark.parametrize(
    "honest",
    [RAMP / 10, RAMP * 0, DARK_FRAME, RAMP * 0 + 4095, (RAMP * 8).clip(max=4095), CELLS],
    ids=["dim", "black", "dark frame", "white", "overexposed", "sparse"],
)
@pytest.mark.parametrize("trained", [RAMP, RAMP * 0.6, RAMP - 300])
def test_dark_and_bright_pictures_are_read(honest, trained):
    assert read_image(file(honest), fitted(file(trained))).shape == (64, 64, 3)


def test_faint_cell_on_the_usual_ground_is_read():
    reading = fitted(file(DARK_FRAME + (CELLS > 1000) * 50_000))
    assert read_image(file(DARK_FRAME + (CELLS > 1000) * 900), reading).max() > 0


@pytest.mark.parametrize("window", [None, (0, 50), (0, 4_000_000)])
def test_training_files_are_never_refused(window):
    usual, *odd = (file(RAMP * scale, "i4") for scale in (1, 16, 1 / 16, -1))
    measured = [measure_intensity(data, Reading()) for data in (usual, *odd)]
    reading = fit_reading(Reading(intensity_range=window), measured + measured[:1] * 300)
    for data in (usual, *odd):
        assert read_image(data, reading).shape == (64, 64, 3)


def test_narrow_ct_window_of_an_older_version_still_reads():
    head = np.pad(np.pad(np.full((16, 16), 35), 4, constant_values=1500), 20, constant_values=-1000)
    assert read_image(file(head, "i2"), Reading(intensity_range=(0, 80)))[32, 32, 0] == 112
