import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.fft import dctn
from scipy.ndimage import gaussian_filter
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA

from polyvote.common.errors import InvalidInputError
from polyvote.training.augmentations import (
    AUGMENTATIONS,
    augment,
    contact_sheet,
    for_fine_tuning,
    growth,
    spectral,
)
from polyvote.training.augmentations.symmetry import find_symmetries


@dataclass
class InMemory:
    images: np.ndarray
    targets: np.ndarray

    def pixels(self, indices, epoch=0):
        return self.images[indices]


def noisy(count, height=16, width=24, classes=2):
    """Mid-grey, so that no augmentation's result is clipped."""
    images = np.random.default_rng(0).integers(96, 160, (count, height, width, 3), np.uint8)
    return InMemory(images, np.arange(count) % classes)


def repeated(image, count=200):
    return InMemory(np.repeat(image[None], count, axis=0), np.zeros(count, int))


def everything(images, epoch=0):
    return images.pixels(np.arange(len(images.targets)), epoch)


def made(images, name, kind):
    blocks = everything(augment(images, name, seed=1)).reshape(-1, *images.images.shape)
    return blocks[AUGMENTATIONS[name].kinds.index(kind)].astype(float)


def centres(planes):
    """Of mass, as x + iy."""
    rows, columns = np.indices(planes.shape[1:]) + 0.5
    return (planes * (columns + 1j * rows)).sum(axis=(1, 2)) / planes.sum(axis=(1, 2))


def moved_spot(name, kind, x, y, side=64):
    """Where a spot at (x, y) from the centre lands in each of many draws, as x + iy."""
    width = side if name == "turns" else side + 16
    image = np.zeros((side, width, 3), np.uint8)
    row, column = side // 2 + y, width // 2 + x
    image[row - 2 : row + 2, column - 2 : column + 2] = 255
    return centres(made(repeated(image), name, kind)[..., 0]) - (width / 2 + 1j * side / 2)


def span(values):
    return np.min(values), np.max(values)


def test_the_sets_grow_as_published():
    assert [growth(name, True) for name in AUGMENTATIONS] == [1, 1, 1, 4, 7, 5, 4, 4, 4, 1, 1, 1]
    assert [growth(name, False) for name in AUGMENTATIONS] == [1, 1, 1, 2, 5, 3, 4, 4, 4, 1, 1, 1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", AUGMENTATIONS)
@given(st.integers(1, 7), st.integers(1, 9), st.integers(1, 9), st.integers(1, 3), st.booleans())
def test_an_image_is_the_same_in_any_batch_however_small_the_set(
    name, count, height, width, classes, flips
):
    images = noisy(count, height, width, classes)
    seen = augment(images, name, seed=3, flips=flips)
    whole = everything(seen, epoch=2)
    assert seen.targets.tolist() == images.targets.tolist() * growth(name, flips)
    assert whole.shape == (len(seen.targets), height, width, 3)
    assert np.isfinite(whole).all()
    for indices in np.array([0]), np.array([len(whole) - 1, 0, len(whole) - 1]):
        batch = seen.pixels(indices, 2)
        assert batch.dtype == (np.float32 if name == "app4" else np.uint8)
        assert np.allclose(batch, whole[indices], atol=1e-3)


@pytest.mark.parametrize("name", [name for name in AUGMENTATIONS if name != "none"])
def test_the_seed_decides_the_images_and_only_some_change_with_the_epoch(name):
    images = noisy(12)
    seen = augment(images, name, seed=1)
    first = everything(seen)
    with ThreadPoolExecutor(4) as pool:
        again = pool.map(everything, [augment(images, name, seed=1)] * 4)
    assert all(np.array_equal(first, other) for other in again)
    assert not np.array_equal(first, everything(augment(images, name, seed=2)))
    assert np.array_equal(first, everything(seen, epoch=1)) == name.startswith("app")
    assert np.array_equal(first[:12], images.images) == name.startswith("app")


@pytest.mark.parametrize("name", ["flips", "turns", "app1", "app2", "app3", "affine"])
def test_nothing_is_mirrored_without_flips(name):
    spots = np.zeros((32, 32, 3), np.uint8)
    spots[10:14, 10:14, 0] = spots[10:14, 18:22, 1] = spots[18:22, 10:14, 2] = 255
    seen = everything(augment(repeated(spots, 30), name, seed=1, flips=False))
    red, green, blue = (centres(seen[..., channel]) for channel in range(3))
    # A mirror reverses the order in which the three go round.
    assert (((blue - red) / (green - red)).imag > 0).all()


@pytest.mark.parametrize(
    ("name", "kind", "places"),
    [
        ("flips", "flips", {9 + 5j, -9 + 5j, 9 - 5j, -9 - 5j}),
        ("turns", "turns", {at * 1j**turn for at in (9 + 5j, 9 - 5j) for turn in range(4)}),
        ("app1", "left-right", {9 + 5j, -9 + 5j}),
        ("app1", "up-down", {9 + 5j, 9 - 5j}),
    ],
)
def test_each_mirror_has_an_even_chance(name, kind, places):
    found, counts = np.unique(moved_spot(name, kind, 9, 5).round(6), return_counts=True)
    assert set(found) == places
    assert counts / 200 == pytest.approx(1 / len(places), abs=0.1)


def test_the_papers_geometry_fills_its_ranges_about_the_centre():
    scale, turn = (moved_spot("app2", kind, 16, 16) / (16 + 16j) for kind in ("scale", "rotate"))
    assert span(abs(scale)) == pytest.approx((1, 1.2), abs=0.01)
    assert span(np.angle(scale, deg=True)) == pytest.approx((0, 0), abs=0.2)
    assert span(abs(turn)) == pytest.approx((1, 1), abs=0.01)
    assert span(np.angle(turn, deg=True)) == pytest.approx((-10, 10), abs=0.5)
    shift, shear = moved_spot("app2", "shift", 0, 0), moved_spot("app2", "shear", 16, 16)
    for axis in np.real, np.imag:
        assert span(axis(shift)) == pytest.approx((-5, 5), abs=0.3)
        assert span(np.degrees(np.arctan(axis(shear) / 16 - 1))) == pytest.approx((0, 30), abs=1)


@pytest.mark.parametrize("side", [32, 96])
def test_the_blogs_shift_grows_with_the_image(side):
    shift = moved_spot("affine", "affine", 0, 0, side)
    assert span(shift.imag / side * 32) == pytest.approx((-2, 2), abs=0.15)
    assert span(shift.real / (side + 16) * 32) == pytest.approx((-2, 2), abs=0.15)


def test_the_colour_changes_follow_their_formulas():
    grey = np.random.default_rng(0).integers(256, size=(20, 20, 1)).repeat(3, axis=2)
    images = repeated(grey.astype(np.uint8), 40)
    contrast = 255 * ((grey / 255 - 0.3) / 0.4).clip(0, 1)
    sharp = 3 * grey - 2 * gaussian_filter(grey * 1.0, (1, 1, 0), mode="nearest", radius=2)
    assert abs(made(images, "app6", "contrast") - contrast).max() <= 0.51
    assert abs(made(images, "app6", "sharpen") - sharp.clip(0, 255)).max() <= 0.51
    tints = [(20, -20, 20), (-20, 20, 20), (5, 0, 50), (50, 0, -10), (50, 0, -100)]
    found = np.unique(made(images, "app6", "tint"), axis=0)
    assert np.array_equal(found, np.unique([(grey + t).clip(0, 255) for t in tints], axis=0))


@pytest.mark.parametrize("name", ["app4", "app5"])
def test_coefficients_are_zeroed_jittered_and_swapped_at_the_published_rates(name):
    images = noisy(60)
    pca = PCA(57, svd_solver="full").fit(images.images[..., 1].reshape(60, -1))

    def coefficients(pixels):
        if name == "app4":
            return pca.transform(pixels[..., 1].reshape(60, -1))
        return dctn(pixels[..., 1] * 1.0, axes=(1, 2), norm="ortho").reshape(60, -1)

    own = coefficients(images.images)
    zero, noise, swap = (coefficients(made(images, name, k)) for k in ("zero", "noise", "swap"))
    clear = abs(own) > 5  # of the error from rounding pixels
    assert np.minimum(abs(zero), abs(zero - own)).max() < 1.5
    assert (abs(zero) < 1.5)[clear].mean() == pytest.approx(0.5, abs=0.03)
    assert ((noise - own) / own.std(axis=1, keepdims=True)).std() == pytest.approx(
        0.5 / 12**0.5, rel=0.05
    )
    assert (abs(swap - own) > 1.2).mean() == pytest.approx(1 - 0.95**5, abs=0.03)


def test_the_dct_keeps_each_channels_mean():
    images = noisy(12)
    images.images += np.arange(12, dtype=np.uint8)[:, None, None, None] * 3
    means = everything(augment(images, "app5", seed=1)).mean(axis=(1, 2)).reshape(4, 12, 3)
    assert abs(means - means[0]).max() < 0.2


@pytest.mark.parametrize("name", ["app4", "app5"])
def test_donors_come_from_the_same_class(name):
    targets = np.array([0] * 8 + [1] * 3 + [2])
    twins = InMemory(noisy(3).images[targets], targets)
    assert np.allclose(made(twins, name, "swap"), twins.images, atol=0.01)


def test_pca_of_a_large_set_stays_near_its_cap_and_keeps_detail(monkeypatch):
    monkeypatch.setattr(spectral, "MAX_PCA_BYTES", 2 << 20)
    images = noisy(3000, 32, 32)
    tracemalloc.start()
    seen = augment(images, "app4", seed=1)
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 2.2 * 2**20
    assert peak < 6 * 2**20
    zeroed = seen.pixels(3000 + np.arange(50))
    assert 0.9 < np.corrcoef(zeroed.ravel(), images.images[:50].ravel())[0, 1] < 0.999


@pytest.mark.parametrize(
    ("name", "flips", "columns"),
    [("none", True, 1), ("flips", True, 6), ("flips", False, 1), ("app4", True, 4)],
)
def test_the_sheet_has_a_captioned_column_for_each_image_and_shows_every_class(
    name, flips, columns
):
    targets = np.array([0] * 30 + [1, 2])
    shades = np.full((32, 8, 8, 3), 100, np.uint8) * targets[:, None, None, None].astype(np.uint8)
    sheet = np.asarray(contact_sheet(InMemory(shades, targets), name, seed=1, flips=flips, rows=4))
    assert sheet.shape == (28 + 4 * 164, 4 + columns * 164, 3)
    assert sheet[100::164, 80, 0].tolist() == [0, 0, 100, 200]
    assert (sheet[:28, 4:].reshape(28, columns, -1).min(axis=(0, 2)) < 128).all()


def test_bad_requests_are_explained():
    with pytest.raises(InvalidInputError, match="none, flips, turns, app1"):
        augment(noisy(2), "app7", seed=1)
    with pytest.raises(InvalidInputError, match="at least one row"):
        contact_sheet(noisy(2), "none", seed=1, rows=0)


def lit(weights):
    """Clouds, brighter where the weights [32, 32] are."""
    clouds = gaussian_filter(np.random.default_rng(0).normal(size=(200, 32, 32)), (0, 2, 2))
    grey = (60 + 100 * clouds + 120 * weights).clip(0, 255).astype(np.uint8)
    return InMemory(np.repeat(grey[..., None], 3, axis=3), np.arange(200) % 2)


ROWS, COLUMNS = np.indices((32, 32))


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        (0 * ROWS, ["left-right", "up-down", "diagonal"]),  # as cells
        (ROWS < 10, ["left-right"]),  # as ultrasound, with the skin at the top
        (abs(ROWS - 15.5) < 4, ["left-right", "up-down"]),  # as a solar cell, with its bus bar
        ((ROWS < 10) & (COLUMNS < 10), []),
    ],
)
def test_only_the_mirrors_that_suit_the_images_are_used(weights, expected):
    assert find_symmetries(lit(weights)) == expected
    assert for_fine_tuning("auto", True, lit(weights)) == (
        "turns" if len(expected) == 3 else "auto"
    )
    assert for_fine_tuning("auto", False, lit(weights)) == "auto"


def test_digits_are_never_mirrored():
    ink, labels = load_digits(return_X_y=True)
    digits = np.repeat(15 * ink.reshape(-1, 8, 8, 1), 3, axis=3).astype(np.uint8)
    assert find_symmetries(InMemory(digits, labels)) == []


@pytest.mark.parametrize("flips", [True, False])
def test_auto_keeps_scans_upright_and_grey_but_still_changes_them(flips):
    scans = lit(ROWS < 14)
    seen = everything(augment(scans, "auto", seed=0, flips=flips))
    assert (seen[:, :4].mean(axis=(1, 2, 3)) > seen[:, -4:].mean(axis=(1, 2, 3))).all()
    assert (seen == seen[..., :1]).all()
    assert (seen != scans.images).any(axis=(1, 2, 3)).all()
