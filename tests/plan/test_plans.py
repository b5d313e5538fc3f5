import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardpoint.data.shuffle import example_indices, example_seeds
from shardpoint.errors import DivergedError
from shardpoint.format.dtypes import DTYPES, all_finite, raw_bytes
from shardpoint.format.placement import REPLICATED, Reduction, Sharded
from shardpoint.format.replicas import from_primary, to_primary
from shardpoint.format.slices import Slice, tiles
from shardpoint.format.values import Value, encode
from shardpoint.plan.reports import assemble, differing
from shardpoint.plan.writes import Spec, plan_files
from tests.support.arrays import reports_of

shapes = st.lists(st.integers(0, 3000), max_size=3).map(tuple)


@given(
    st.lists(st.tuples(shapes, st.sampled_from(["float32", "float16", "int8"]), st.integers(0, 4)), max_size=6),
    st.integers(1, 9),
)
def test_the_workers_write_each_element_once(tensors, workers):
    specs = [
        Spec(str(n), dtype, shape, Sharded(shape, axis, workers) if axis < len(shape) else REPLICATED, axis % 2 == 0)
        for n, (shape, dtype, axis) in enumerate(tensors)
    ]
    items = [item for rank in range(workers) for file in plan_files(specs, rank, workers) for item in file]
    for spec in specs:
        slices = [item.piece.slice for item in items if item.key == spec.key]
        assert slices
        assert tiles(slices, spec.shape)


def test_shares_are_equal_and_files_are_few():
    specs = [Spec(str(n), "float32", (50_000, 1000)) for n in range(500)]
    plans = [plan_files(specs, rank, 7) for rank in range(7)]
    sizes = [sum(item.piece.size for file in plan for item in file) for plan in plans]
    assert max(sizes) - min(sizes) < 10_000
    assert 400 < sum(map(len, plans)) < 512


def test_frozen_tensors_make_the_same_files_and_equal_shares_on_any_small_group():
    specs = [Spec(str(n), "float32", (3000, 1000), is_frozen=True) for n in range(5)]

    def files(rank, workers):
        return {tuple((item.key, item.piece.slice) for item in file) for file in plan_files(specs, rank, workers)}

    for workers in (2, 3, 4):
        shares = [files(rank, workers) for rank in range(workers)]
        assert set().union(*shares) == files(0, 1)
        assert {len(share) for share in shares} == {12 // workers}


@given(st.lists(st.tuples(*[st.integers(0, 3)] * 4), max_size=5))
def test_tiling_agrees_with_counting(boxes):
    slices, counts = [Slice(box[:2], box[2:]) for box in boxes], np.zeros((6, 6), int)
    for part in slices:
        counts[part.index_in(Slice.whole((6, 6)))] += 1
    assert tiles(slices, (2, 3)) == ((counts[:2, :3] == 1).all() and counts.sum() == 6)


def test_a_gap_in_the_rows_is_an_error():
    shares, _ = reports_of({"table": np.zeros((103, 4), np.float32)}, 1, 3, sharded=["table"])
    shares[1].items, shares[1].checksums = [], []
    with pytest.raises(DivergedError, match="table leave a gap"):
        assemble(shares)


def test_more_workers_than_rows():
    assert [Sharded((3, 2), 0, 5).box(rank).shape[0] for rank in range(5)] == [1, 1, 1, 0, 0]


def test_the_order_of_examples_never_changes():
    assert example_indices(0, 10, np.arange(20)).tolist() == [
        4,
        2,
        9,
        1,
        0,
        6,
        5,
        3,
        7,
        8,
        3,
        0,
        5,
        9,
        4,
        6,
        7,
        8,
        1,
        2,
    ]
    assert example_indices(7, 10**12, 10**15 + np.arange(3)).tolist() == [226073249589, 799079541379, 494519267454]
    assert example_seeds(7, np.arange(5, 8)).tolist() == [852629770, 707025243, 51615160]


@given(st.integers(0, 99), st.integers(1, 700))
def test_each_epoch_has_each_example_once(seed, length):
    for epoch in example_indices(seed, length, np.arange(3 * length)).reshape(3, length):
        assert sorted(epoch) == list(range(length))


def test_the_shuffle_is_even():
    firsts = np.bincount(example_indices(1, 10, np.arange(20_000))[::10])
    assert firsts.min() > 150


def test_totals_and_means_survive_another_layout():
    total, _ = to_primary(Reduction.SUM, "int32", [np.array(n, np.int32) for n in (3, 3, 4)])
    assert [from_primary(Reduction.SUM, total, replica, True) for replica in range(4)] == [10, 0, 0, 0]
    assert to_primary(Reduction.MEAN, "float32", [np.float32([1, 2]), np.float32([2, 6])])[0].tolist() == [1.5, 4]
    seeds = [tuple(from_primary(Reduction.SEED, np.array([5, 9]), replica, False)) for replica in range(4)]
    assert seeds[0] == (5, 9)
    assert len(set(seeds)) == 4


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_finding_what_is_not_finite(dtype):
    for value, position in itertools.product([np.nan, -np.nan, np.inf, -np.inf, -60000.0, 60000.0], [0, 99]):
        array = np.linspace(-1, 1, 100).astype(DTYPES[dtype].numpy)
        array[position] = value
        assert all_finite(raw_bytes(array), dtype) == np.isfinite(value)


def test_a_value_that_differs_by_worker_is_named_if_a_resize_would_refuse_it():
    reports, _ = reports_of({"x": np.zeros(3)}, 1, 2)
    reports[0].outline.bound.update({"same/": "same", "own/": "own"})
    for rank, report in enumerate(reports):
        values = {"same/value": 0, "own/value": rank, "afresh/value": rank}
        report.own = {key: encode(Value("int64", np.array(value))) for key, value in values.items()}
    assert differing(reports) == {"own"}
