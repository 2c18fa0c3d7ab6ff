import copy
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.fft import dctn
from torch import nn

from polyvote.common.errors import InvalidInputError
from polyvote.training.perturbations import PERTURBATIONS, add_kernel_noise, perturb, search_sigma

KERNELS = {"0.weight", "3.weight", "4.weight"}


@pytest.fixture
def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(64, 96, 3),
        nn.BatchNorm2d(96),
        nn.PReLU(96),
        nn.Conv2d(96, 96, 3, groups=96),
        nn.Conv2d(96, 32, 1),
        nn.Linear(32, 10),
    )


def changed(before, after):
    old, new = before.state_dict(), after.state_dict()
    return {name for name in old if not torch.equal(old[name], new[name].cpu())}


def perturbed(network, name, seed=1):
    network = copy.deepcopy(network)
    perturb(network, name, seed)
    return network


def kernels(network, name):
    """The first layer's, before and after."""
    return [own[0].weight.detach().double().numpy() for own in (network, perturbed(network, name))]


def spectra(network, name):
    return [dctn(own, axes=(0, 1), norm="ortho") for own in kernels(network, name)]


@pytest.mark.parametrize("name", PERTURBATIONS)
def test_only_convolution_and_linear_weights_change(network, name):
    linear = set() if name.startswith("dct") else {"5.weight"}
    assert changed(network, perturbed(network, name)) == KERNELS | linear


@pytest.mark.parametrize("device", ["cpu", "cuda"][: 1 + torch.cuda.is_available()])
@pytest.mark.parametrize("name", PERTURBATIONS)
def test_the_seed_alone_decides_and_the_weights_stay_where_they_are(network, name, device):
    moved = copy.deepcopy(network).to(device, memory_format=torch.channels_last)
    weight = moved[0].weight
    place = weight.data_ptr(), weight.stride()
    perturb(moved, name, 1)
    assert (moved[0].weight.data_ptr(), moved[0].weight.stride()) == place
    assert not changed(perturbed(network, name), moved)
    assert changed(perturbed(network, name, seed=2), moved) >= KERNELS


@pytest.mark.parametrize("name", [*PERTURBATIONS, "pep"])
def test_frozen_layers_are_left_alone(network, name):
    network[:4].requires_grad_(False)
    other = copy.deepcopy(network)
    if name == "pep":
        add_kernel_noise(other, 0.004, seed=1)
    else:
        perturb(other, name, seed=1)
    assert changed(network, other) - {"5.weight"} == {"4.weight"}


def test_dout_zeroes_one_weight_in_fifty_and_rescales_none(network):
    old, new = kernels(network, "dout")
    assert (new == 0).mean() == pytest.approx(0.02, abs=0.002)
    assert (new == old)[new != 0].all()


def test_dcta_zeroes_one_coefficient_in_33(network):
    old, new = spectra(network, "dcta")
    assert (abs(new) < 1e-7).mean() == pytest.approx(1 / 33, abs=0.002)
    assert np.minimum(abs(new), abs(new - old)).max() < 1e-7


def test_dctb_jitters_by_each_kernel_positions_own_deviation_and_keeps_dc(network):
    network[0].weight.data[:, :, 1, 1] *= 10
    old, new = spectra(network, "dctb")
    jitter = (new - old) / old.std(axis=(0, 1))
    assert jitter.min(axis=(0, 1)) == pytest.approx(-1 / 8, rel=0.01)
    assert jitter.max(axis=(0, 1)) == pytest.approx(1 / 8, rel=0.01)
    assert abs(jitter[0, 0]).max() < 1e-5


def test_pepa_adds_and_pepb_multiplies_unbiased_gaussian_noise(network):
    old, added = kernels(network, "pepa")
    _, scaled = kernels(network, "pepb")
    for noise in (added - old) / 0.002, (scaled / old - 1) / 0.2:
        assert (noise.mean(), noise.std()) == pytest.approx((0, 1), abs=0.02)
        assert (abs(noise) > 2).mean() == pytest.approx(0.0455, abs=0.005)


def test_the_original_pep_touches_kernels_only(network):
    noisy = copy.deepcopy(network)
    add_kernel_noise(noisy, 0.004, seed=1)
    assert changed(network, noisy) == KERNELS
    assert (noisy[0].weight - network[0].weight).std().item() == pytest.approx(0.004, rel=0.02)


@given(st.floats(0, 0.006))
def test_the_search_closes_in_on_the_best_sigma_in_eight_evaluations(best):
    tried = []

    def loss(sigma):
        tried.append(sigma)
        return abs(sigma - best)

    found = search_sigma(loss)
    assert len(tried) == len(set(tried)) == 8
    assert abs(found - best) == min(abs(sigma - best) for sigma in tried)
    assert found == pytest.approx(np.clip(best, 5e-4, 5e-3), abs=1e-4)


def test_the_search_backs_away_from_noise_that_breaks_the_network():
    assert search_sigma(lambda sigma: math.nan if sigma > 1e-3 else -sigma) <= 1e-3


def test_an_unknown_perturbation_lists_the_known_ones(network):
    with pytest.raises(InvalidInputError, match="dout, dcta"):
        perturb(network, "pepc", 1)
