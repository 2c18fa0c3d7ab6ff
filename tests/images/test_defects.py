import numpy as np
import pytest

from polyvote.images import Reading, fit_reading, measure_intensity, read_image
from tests.images.files import GREY, RGB, assert_shows, deepen, dicom, png, tiff

RAMP = np.tile(np.linspace(300, 4000, 64), (64, 1)).round()
NOISE = np.random.default_rng(0).integers(300, 4000, (64, 64))
WRITERS = {
    "png": lambda values: png(values.astype("u2"), 16),
    "tiff": lambda values: tiff(values.astype("u2")),
    "negative": lambda values: tiff(values.astype("u2"), photometric="miniswhite"),
    "signed": lambda values: tiff(values.astype("i4")),
    "float": lambda values: tiff((values / 4095).astype("f4")),
    "dicom": lambda values: dicom(values.astype("u2")),
    "rescaled dicom": lambda values: dicom(values.astype("u2"), RescaleIntercept=-1024),
}
HOT = {
    "one": ([5], [5], 65535),
    "corner": ([0], [0], 20000),
    "several": ([1, 9, 30, 31, 63], [1, 60, 7, 40, 20], [65535, 30000, 50000, 65535, 41000]),
    "cluster": ([20, 20, 21], [8, 9, 8], 65535),
}


def assert_ignored(write, clean, down, across, levels):
    flawed = clean.copy()
    flawed[down, across] = levels
    differs = (read_image(write(flawed)) != read_image(write(clean))).any(axis=-1)
    differs[down, across] = False
    assert not differs.any()
    assert fitted_range(write(flawed)) == pytest.approx(fitted_range(write(clean)), rel=0.02)


def fitted_range(*files):
    measured = [measure_intensity(data, Reading()) for data in files]
    return fit_reading(Reading(), measured).intensity_range


def spots(count, blur, seed=0):
    random = np.random.default_rng(seed)
    field = random.normal(100, 5, (128, 128))
    down, across = np.indices(field.shape)
    places = random.permutation(np.mgrid[4:128:12, 4:128:12].reshape(2, -1).T)[:count]
    for (y, x), level in zip(places, np.geomspace(3000, 600, count), strict=True):
        field += level * np.exp(-((down - y) ** 2 + (across - x) ** 2) / (2 * blur**2))
    return field.round()


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("hot", HOT)
@pytest.mark.parametrize("clean", [RAMP, NOISE], ids=["ramp", "noise"])
def test_hot_pixels_change_nothing_else(kind, hot, clean):
    assert_ignored(WRITERS[kind], clean, *HOT[hot])


@pytest.mark.parametrize("kind", ["signed", "float"])
@pytest.mark.parametrize("levels", [0, -32768, [-9999, 65535]])
def test_dead_pixels_change_nothing_else(kind, levels):
    assert_ignored(WRITERS[kind], RAMP + 1000, [7, 40], [30, 50], levels)


def test_square_of_pixels_stuck_at_full_scale():
    assert_ignored(WRITERS["png"], RAMP, [20, 20, 21, 21], [8, 9, 8, 9], 65535)


def test_a_sensor_with_many_hot_pixels_does_not_set_the_range():
    blank = spots(60, 0.1)
    cell = blank + np.pad(np.full((6, 6), 200), ((6, 116), (6, 116)))
    assert fitted_range(*map(WRITERS["tiff"], [blank, cell]))[1] < 320


def test_pixel_just_over_the_depth_of_a_smooth_picture():
    assert_ignored(WRITERS["png"], RAMP, [5], [5], 5000)


def test_hot_pixel_in_one_colour_or_in_every_slice():
    colour, stack = deepen(RGB, 12), deepen(np.stack([GREY] * 40), 12)
    colour[0, -1, 0] = stack[:, -1, -1] = 65535
    assert_shows(tiff(colour), RGB)
    assert_shows(tiff(stack), GREY, Reading(stack="max"))


@pytest.mark.parametrize(("count", "blur"), [(1, 0.6), (3, 1), (20, 0.1), (60, 0.1), (60, 2)])
@pytest.mark.parametrize("hot", [False, True])
def test_spots_on_a_dark_ground_are_kept(count, blur, hot):
    field = spots(count, blur)
    as_counts, as_floats = field / 4095 * 255, (field - field.min()) / np.ptp(field) * 255
    if hot:
        field[10, 10], as_counts[10, 10], as_floats[10, 10] = 65535, 255, 255
    assert_shows(WRITERS["png"](field), as_counts)
    assert_shows(WRITERS["float"](field), as_floats)


@pytest.mark.parametrize("blur", [0.1, 0.5])
def test_range_fitted_on_tiny_spots_keeps_their_brightness(blur):
    files = [WRITERS["tiff"](spots(count, blur, seed=count)) for count in (0, 0, 20, 30)]
    assert fitted_range(*files) == pytest.approx((90, 3100), rel=0.05)
