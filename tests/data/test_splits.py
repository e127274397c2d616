import dataclasses

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from cifar_jax.data import Dataset, Decoding, Split, load_dataset, split_dataset
from cifar_jax.errors import UserError

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)
class_sizes = st.lists(st.integers(1, 3) | st.integers(1, 60), min_size=2, max_size=8)


def dataset(sizes, *, negatives=0, own_val=0):
    labels = np.repeat(np.arange(-1, len(sizes)), [negatives, *sizes])
    labels = np.concatenate([np.random.default_rng(0).permutation(labels), [0] * own_val])
    distinct = np.arange(len(labels), dtype="<u4").view(np.uint8).reshape(-1, 1, 1, 4)[..., :3]
    whole = Split.from_arrays(distinct, labels)
    is_val = np.arange(len(labels)) >= len(labels) - own_val
    names = tuple(map(str, range(len(sizes))))
    val = whole.subset(is_val) if own_val else None
    return Dataset(names, whole.subset(~is_val), val, None, "", Decoding(1))


def counts(split, sizes):
    return np.bincount(split.labels, minlength=len(sizes))


@seeded
@given(class_sizes, st.floats(0.01, 0.95))
def test_hold_out_is_disjoint_complete_and_leaves_every_class_to_train(sizes, fraction):
    assume(max(sizes) > 1)
    data = split_dataset(dataset(sizes), validation=fraction)
    assert sorted([*data.train.rows, *data.val.rows]) == list(range(sum(sizes)))
    assert counts(data.train, sizes).min() >= 1
    assert len(data.val) == min(max(1, round(sum(sizes) * fraction)), sum(sizes) - len(sizes))


@seeded
@given(st.lists(st.integers(12, 90), min_size=2, max_size=8), st.floats(0.1, 0.8))
def test_hold_out_is_stratified(sizes, fraction):
    val = split_dataset(dataset(sizes), validation=fraction).val
    assert np.abs(counts(val, sizes) - np.array(sizes) * len(val) / sum(sizes)).max() < 1


@seeded
@given(class_sizes, st.integers(2, 10))
def test_folds_validate_each_image_once_and_are_stratified(sizes, folds):
    assume(folds <= sum(sizes))
    parts = [split_dataset(dataset(sizes), validation=0, folds=folds, fold=k) for k in range(folds)]
    everything = list(range(sum(sizes)))
    assert sorted(row for part in parts for row in part.val.rows) == everything
    assert all(sorted([*part.train.rows, *part.val.rows]) == everything for part in parts)
    assert np.ptp([counts(part.val, sizes) for part in parts], axis=0).max() <= 1
    assert np.ptp([len(part.val) for part in parts]) <= 1


@seeded
@given(class_sizes, st.integers(1, 200))
def test_limit_counts_training_images_and_keeps_rare_classes(sizes, limit):
    assume(max(sizes) > 1)
    full = split_dataset(dataset(sizes), validation=0.2)
    data = split_dataset(dataset(sizes), validation=0.2, limit=limit)
    assert len(data.train) == min(limit, len(full.train))
    assert set(data.train.rows) <= set(full.train.rows)
    assert np.count_nonzero(counts(data.train, sizes)) == min(limit, len(sizes))


@pytest.mark.parametrize(("limit", "val_size"), [(9000, 1000), (100, 500), (18000, 2000)])
def test_limit_shrinks_a_hold_out_in_proportion(limit, val_size):
    data = split_dataset(dataset([15000, 5000]), validation=0.1, limit=limit)
    assert np.bincount(data.val.labels).tolist() == [val_size * 3 // 4, val_size // 4]
    assert np.bincount(data.train.labels).tolist() == [limit * 3 // 4, limit // 4]


def test_own_validation_is_kept_whole_or_trained_on():
    source = dataset([900, 900], own_val=700)
    assert split_dataset(source, validation=0.1, limit=10).val is source.val
    assert len(split_dataset(source, validation=0.1).train) == 1800
    everything = split_dataset(source, validation=0)
    assert (len(everything.train), everything.val) == (2500, None)
    assert everything.train.pixels is source.train.pixels


def test_the_split_is_the_same_in_every_release():
    assert split_dataset(dataset([10, 10]), validation=0.2).val.rows.tolist() == [1, 9, 16, 17]


@pytest.mark.parametrize("options", [{"validation": 0.5}, {"validation": 0, "folds": 2}])
def test_negatives_only_train(options):
    data = split_dataset(dataset([4, 4], negatives=9), **options)
    assert sorted(data.val.labels) == [0, 0, 1, 1]
    assert (data.train.labels == -1).sum() == 9


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ([1, 1], {}, "data.validation=0"),
        ([9], {}, "at least two"),
        ([2, 2], {"folds": 5}, "data.folds"),
        ([2, 2], {"folds": 2, "fold": 2}, "0 to 1"),
    ],
)
def test_impossible_splits_are_refused(sizes, options, message):
    with pytest.raises(UserError, match=message):
        split_dataset(dataset(sizes), validation=0.1, **options)


def with_columns(data, **columns):
    columns = {name: np.asarray(values, np.uint64) for name, values in columns.items()}
    return dataclasses.replace(data, train=dataclasses.replace(data.train, **columns))


def test_folds_of_unequal_groups_are_balanced_and_keep_each_group_whole():
    groups = np.repeat(np.arange(1, 31), np.arange(1, 31))
    source = with_columns(dataset([200, 265]), groups=groups)
    parts = [split_dataset(source, validation=0, folds=3, fold=k) for k in range(3)]
    assert sorted(row for part in parts for row in part.val.rows) == list(range(465))
    assert all(not set(part.val.groups) & set(part.train.groups) for part in parts)
    assert all(135 <= len(part.val) <= 175 for part in parts)


def test_a_group_that_dwarfs_the_others_is_never_the_hold_out():
    for others in range(2, 12):
        groups = [1] * (100 - others) + list(range(2, 2 + others))
        data = split_dataset(with_columns(dataset([50, 50]), groups=groups), validation=0.5)
        assert 1 not in data.val.groups


def test_a_copy_joins_two_groups():
    source = dataset([4, 4])
    chained = with_columns(
        source, groups=[1, 1, 2, 2, 3, 3, 4, 4], origins=[1, 2, 2, 3, 4, 5, 6, 7]
    )
    sides = [split_dataset(chained, validation=0, folds=3, fold=k).val.rows for k in range(3)]
    assert sorted(side.tolist() for side in sides) == [[0, 1, 2, 3], [4, 5], [6, 7]]


def test_format_1_divides_by_position_whatever_the_copies():
    source = with_columns(dataset([10, 10]), origins=np.arange(20) // 2)
    old = dataclasses.replace(source, decoding=Decoding.format_1(1))
    assert split_dataset(old, validation=0.2).val.rows.tolist() == [1, 9, 16, 17]
    assert len(set(split_dataset(source, validation=0.2).val.origins)) == 2


def test_cifar_10_is_divided_as_in_format_1(real_data):
    source = load_dataset(real_data / "cifar-10-batches-py", 32)
    old = dataclasses.replace(source, decoding=Decoding.format_1(32))
    for options in ({"validation": 0.1}, {"validation": 0.1, "limit": 5000, "folds": 5, "fold": 3}):
        now, then = split_dataset(source, **options), split_dataset(old, **options)
        for name in ("train", "val", "test"):
            np.testing.assert_array_equal(now.splits[name].rows, then.splits[name].rows)
    assert [len(s) for s in split_dataset(source, validation=0.1).splits.values()] == [
        45000,
        5000,
        10000,
    ]
