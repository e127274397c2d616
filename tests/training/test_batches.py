import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cifar_jax import metrics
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
        [numbered(40), numbered(20, 40)], Devices.select(devices), parts=parts, kind="streaming"
    )
    index = np.random.default_rng(size).permutation(60)[: 2 * size].reshape(2, size)
    batch = feed.stack(index, index)
    assert (np.diff(batch.mask.astype(int)) <= 0).all()  # a device's real rows come first
    real = np.moveaxis(batch.mask, 0, 2)
    for field in (batch.images[..., 0, 0, 0], batch.labels, batch.view):
        assert np.moveaxis(field, 0, 2)[real].tolist() == index.ravel().tolist()


def test_resident_and_streaming_feeds_give_the_same_batch():
    index = np.array([[3, 41, NOISE, 7, 0]])
    splits, devices = [numbered(40), numbered(20, 40)], Devices.select(3)
    feeds = [Feed(splits, devices, parts=1, kind=kind) for kind in ("auto", "streaming")]
    assert [feed.resident for feed in feeds] == [True, False]
    jax.tree.map(np.testing.assert_array_equal, *(feed.stack(index, 0 * index) for feed in feeds))


def test_scores_match_scikit_learn():
    from sklearn import metrics as reference

    rng = np.random.default_rng(0)
    probabilities, labels = rng.dirichlet(np.ones(9), 103), rng.integers(0, 9, 103)
    predicted = probabilities.argmax(-1)
    expected = {
        "count": 103,
        "loss": reference.log_loss(labels, probabilities),
        "accuracy": reference.accuracy_score(labels, predicted),
        "top5_accuracy": reference.top_k_accuracy_score(labels, probabilities, k=5),
        "mean_class_recall": reference.balanced_accuracy_score(labels, predicted),
    }
    assert metrics.scores(probabilities, labels) == pytest.approx(expected)
    confusion = metrics.confusion_matrix(labels, predicted, 9)
    assert (confusion == reference.confusion_matrix(labels, predicted)).all()

    logits = np.vstack([np.log(probabilities), np.full((2, 9), np.nan)])
    targets = metrics.soft_targets(np.append(labels, [0, 0]), 9)
    on_device = metrics.means(jax.jit(metrics.batch_sums)(logits, targets, np.arange(105) < 103))
    assert on_device == pytest.approx({name: expected[name] for name in on_device})


def test_a_uniform_answer_is_not_counted_right():
    assert metrics.scores(np.full((10, 10), 0.1), np.arange(10))["accuracy"] == 0.1


def test_objectives():
    logits, targets = np.log([[0.5, 0.25, 0.25]]), metrics.soft_targets(np.array([1]), 3)
    squared = metrics.objective(logits, targets, name="squared_error")
    assert squared == pytest.approx([(0.5**2 + 0.75**2 + 0.25**2) / 3])
    smoothed = metrics.objective(logits, targets, name="cross_entropy", label_smoothing=0.3)
    assert smoothed == pytest.approx([-0.1 * np.log(0.5) - 0.9 * np.log(0.25)])
    assert metrics.soft_targets(np.array([-1]), 4).tolist() == [[0.25] * 4]
