import pytest
import timm
import torch

from polyvote.training.checkpoints import MAPS_FILE, open_checkpoints
from polyvote.training.feature_cache import FeatureCache
from polyvote.training.networks.freezing import CachedFrozenStages, freeze


class Doubling:
    images = 0

    def __call__(self, images):
        self.images += len(images)
        return [2 * images, images.sum(dim=1, keepdim=True)]


def test_only_what_is_new_is_computed(tmp_path):
    images, compute = torch.randn(6, 100), Doubling()
    FeatureCache(tmp_path / "cache", 1 << 20).through("a", images[::2], compute)
    later = FeatureCache(tmp_path / "cache", 1 << 20)
    assert all(
        map(torch.equal, later.through("a", images, compute), Doubling()(images), strict=True)
    )
    assert compute.images == 6
    later.through("other layers", images, compute)
    assert compute.images == 12


def test_the_oldest_entries_make_room(tmp_path):
    cache, compute = FeatureCache(tmp_path / "cache", 1 << 20), Doubling()
    batches = torch.randn(40, 20, 1000)
    for images in batches:
        cache.through("a", images, compute)
    assert cache.path.stat().st_size < 1.2 * cache.max_bytes
    cache.through("a", batches[-1], compute)
    assert compute.images == 800
    cache.through("a", batches[0], compute)
    assert compute.images == 820


def test_a_damaged_cache_only_costs_time(tmp_path):
    (tmp_path / "cache").write_bytes(b"not a database" * 100)
    images = torch.randn(2, 3)
    doubled, _ = FeatureCache(tmp_path / "cache", 1 << 20).through("a", images, Doubling())
    assert torch.equal(doubled, 2 * images)


def test_feature_maps_do_not_outlast_a_training_whose_other_files_are_kept(tmp_path):
    with open_checkpoints(tmp_path / "run", None, keep=True) as checkpoints:
        checkpoints.write(MAPS_FILE, b"maps")
        checkpoints.write("answers", b"answers")
    assert [path.name for path in checkpoints.folder.iterdir()] == ["answers"]


@pytest.mark.parametrize("architecture", ["test_resnet", "test_convnext", "test_vit"])
def test_cached_stages_answer_as_the_network_does_and_run_once(tmp_path, architecture):
    torch.manual_seed(0)
    network, images = timm.create_model(architecture).eval(), torch.randn(2, 3, 160, 160)
    expected, runs = network(images), []
    assert freeze(network, 8)
    stem = next(each for each in network.modules() if isinstance(each, torch.nn.Conv2d))
    stem.register_forward_hook(lambda *_: runs.append(1))
    cached = CachedFrozenStages(network, 8, FeatureCache(tmp_path / "cache", 1 << 26), "a")
    first, second = cached(images), cached(images)
    assert (first - expected).abs().max() < 0.02 * expected.std()
    assert (torch.equal(first, second), len(runs), second.requires_grad) == (True, 1, True)
