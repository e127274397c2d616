import concurrent.futures
import dataclasses

import jax
import numpy as np
import pytest

from cifar_jax.data import Split
from cifar_jax.inference import feature_cache
from cifar_jax.inference.backbone import Backbone
from cifar_jax.inference.ensemble import Views
from cifar_jax.inference.feature_cache import cached_features

PIXELS = np.random.default_rng(0).integers(256, size=(30, 4, 4, 3), dtype=np.uint8)


def pictures(rows):
    return Split.from_arrays(PIXELS[rows], np.zeros(len(rows), int))


def top_row(pixels):
    return pixels[:, 0, :, 0].astype(np.float32)


class Counting:
    def __init__(self, dies_after=np.inf):
        self.seen, self.dies_after = 0, dies_after

    def __call__(self, pixels):
        if self.seen >= self.dies_after:
            raise KeyboardInterrupt
        self.seen += len(pixels)
        return top_row(pixels)


def computed(rows, identity="net"):
    """How many pictures reach the backbone. The features must be right either way."""
    backbone = Counting()
    features = cached_features(pictures(rows), backbone, identity)
    np.testing.assert_array_equal(features, top_row(PIXELS[rows]))
    return backbone.seen


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CIFAR_JAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(feature_cache, "SHARD_PICTURES", 8)
    return tmp_path / "cache"


def test_only_new_pictures_are_computed():
    assert computed(range(20)) == 20
    assert computed([19, 3, 3, 0]) == 0
    assert computed([25, 7, 25, 21]) == 2
    assert cached_features(pictures(range(0)), Counting(), "net").shape == (0, 0)


def test_each_identity_has_its_own_features():
    assert computed(range(5), {"weights": "a", "precision": "float32"}) == 5
    assert computed(range(5), {"precision": "float32", "weights": "a"}) == 0
    assert computed(range(5), {"weights": "a", "precision": "bfloat16"}) == 5


def test_nets_share_features_unless_their_backbone_or_view_differs(tiny_run, digits, cache):
    net, images = tiny_run.nets[0], digits.test.subset(np.arange(4))
    params, mirror = net.variables["params"], Views("mirror").of(net).windows[1]

    def entries(window=None, **changes):
        other = dataclasses.replace(net, **changes)
        features = Backbone(other).features(images, window)
        np.testing.assert_array_equal(features, other.features(images.take(np.arange(4)), window))
        return len(list((cache / "features").iterdir()))

    def doubled(name):
        changed = {**params, name: jax.tree.map(lambda array: 2 * array, params[name])}
        return {**net.variables, "params": changed}

    assert entries() == entries(variables=doubled("head"), temperature=2.0) == 1
    assert entries(mirror) == 2
    assert entries(variables=doubled(min(params))) == 3
    assert entries(preprocess=net.preprocess.replace(std=2 * net.preprocess.std)) == 4
    assert entries(model=net.model.clone(dtype="bfloat16")) == 5


def test_a_kill_keeps_the_whole_shards():
    with pytest.raises(KeyboardInterrupt):
        cached_features(pictures(range(30)), Counting(dies_after=16), "net")
    assert computed(range(30)) == 14


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:99], lambda b: b[:450] + b[449:]])
def test_a_damaged_shard_is_computed_again(cache, damage):
    computed(range(16))
    shard = next(cache.rglob("*.npz"))
    shard.write_bytes(damage(shard.read_bytes()))
    assert [computed(range(16)), computed(range(16))] == [8, 0]


def test_writers_at_the_same_time_agree():
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(computed, [range(30), range(30), range(5, 25)]))
    assert computed(range(30)) == 0


def test_a_cache_that_cannot_be_written_only_costs_time(cache):
    cache.write_text("in the way")
    assert [computed(range(3)), computed(range(3))] == [3, 3]
