import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from cifar_jax.data import Split
from cifar_jax.parallel import Devices
from cifar_jax.training.batches import NOISE, Feed, Order

quick = settings(derandomize=True, deadline=None, max_examples=40, database=None)


def numbered(count, first=0):
    """Images whose pixels and label are their own number."""
    numbers = first + np.arange(count)
    return Split.from_arrays(np.tile(numbers.astype("u1")[:, None, None, None], (2, 2, 3)), numbers)


@quick
@given(
    shape=st.sampled_from([(12, 1), (6, 2), (1, 12)]),
    size=st.integers(1, 20),
    seed=st.integers(0, 9),
)
def test_an_epoch_shows_every_view_of_every_image_in_full_batches(shape, size, seed):
    images, views = shape
    index, view = Order(seed, images, views, size).epoch(3)
    assert index.shape == (-(-12 // min(size, 12)), min(size, 12))
    assert sorted((index * views + view).ravel()[:12]) == list(range(12))


def test_the_order_depends_on_seed_and_epoch_only():
    def order(seed, epoch, size):
        return Order(seed, 12, 1, size).epoch(epoch)[0].ravel().tolist()

    assert order(0, 1, 3) == order(0, 1, 4)
    assert order(0, 2, 3) != order(0, 1, 3) != order(1, 1, 3)


def test_extra_and_noise_slots_lengthen_the_epoch_and_advance():
    index, _ = Order(0, 12, 1, 6, extra_images=12, extra_slots=2, noise_slots=1).epoch(0)
    assert sorted(index[:, :3].ravel()) == list(range(12))
    assert len(set(index[:, 3:5].ravel()) & set(range(12, 24))) == 8
    assert (index[:, 5] == NOISE).all()


@quick
@given(size=st.integers(3, 30), devices=st.integers(1, 8), parts=st.integers(1, 3))
def test_padding_keeps_each_example_once_and_in_order(size, devices, parts):
    feed = Feed(
        [numbered(40), numbered(20, 40)],
        Devices.select(devices),
        microbatches=parts,
        kind="streaming",
    )
    index = np.random.default_rng(size).permutation(60)[: 2 * size].reshape(2, size)
    batch = feed.stack(index, index)
    assert (np.diff(batch.weights) <= 0).all()  # a device's real rows come first
    real = np.moveaxis(batch.weights > 0, 0, 2)
    for field in (batch.images[..., 0, 0, 0], batch.labels, batch.view):
        assert np.moveaxis(field, 0, 2)[real].tolist() == index.ravel().tolist()


def test_resident_and_streaming_feeds_give_the_same_batch():
    index = np.array([[3, 41, NOISE, 7, 0]])
    splits, devices = [numbered(40), numbered(20, 40)], Devices.select(3)
    feeds = [Feed(splits, devices, microbatches=1, kind=kind) for kind in ("auto", "streaming")]
    assert [feed.resident for feed in feeds] == [True, False]
    jax.tree.map(np.testing.assert_array_equal, *(feed.stack(index, 0 * index) for feed in feeds))
