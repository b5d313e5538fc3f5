"""Where a run stands in a Ray dataset, and when it executes one. tests/end_to_end has Ray's own execution."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardpoint.errors import MismatchError, UsageError
from tests.data.test_changes import epochs, seen_in
from tests.data.test_hooks import constant_model
from tests.support.alone import train
from tests.support.blocks import Blocks, stand_in


@pytest.fixture(autouse=True)
def _without_a_cluster(monkeypatch):
    stand_in(monkeypatch)


def numbers(ids, batch_size=2, inputs=()):
    return lambda: (Blocks({"id": list(ids)}, inputs), {"batch_size": batch_size})


@settings(max_examples=15)
@given(st.integers(1, 40), st.lists(st.tuples(st.integers(1, 24), st.integers(1, 5)), min_size=2, max_size=3))
def test_each_row_comes_once_an_epoch_whatever_the_batch_sizes(tmp_path_factory, count, legs):
    url, stops = tmp_path_factory.mktemp("run"), np.cumsum([steps for _, steps in legs]).tolist()
    seen = [
        n for (size, _), stop in zip(legs, stops, strict=True) for n in seen_in(url, numbers(range(count), size), stop)
    ]
    assert len(seen) == sum(size * steps for size, steps in legs)
    assert all(
        len(set(seen[start : start + count])) == len(seen[start : start + count])
        for start in range(0, len(seen), count)
    )


def test_other_rows_are_refused_unless_the_files_have_changed_or_the_pass_may_begin_again(tmp_path):
    for name, inputs, config in (("files", ["new"], {}), ("allowed", [], {"recovery": {"afresh_on_resize": "input"}})):
        seen_in(tmp_path / name, numbers(range(40)), 12)
        with pytest.raises(MismatchError, match="does not give the 24 rows that pass 1 has trained on"):
            seen_in(tmp_path / name, numbers([1, 0, *range(2, 40)]), 13)
        assert epochs(seen_in(tmp_path / name, numbers(range(1, 41), inputs=inputs), 32, **config), 40) == [
            list(range(1, 41))
        ]


@pytest.mark.parametrize("steps", [None, 2])
def test_fit_executes_it_once_for_each_pass_and_maps_after_the_hooks(tmp_path, steps):
    def function(run):
        with run.strategy.scope():
            model = constant_model()
        hook = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: stages.append(100 * epoch))
        options = {"map": lambda row, _: ([0.0], row["y"] + stages[-1]), "callbacks": [hook], "steps_per_epoch": steps}
        assert run.fit(model, data, batch_size=5, epochs=4, **options).history["loss"] == [1, 101, 201, 301]

    data, stages = Blocks({"y": np.ones(18)}), [0]
    train(function, tmp_path, replicas=2)
    assert data.executions == (2 if steps else 4)


def test_a_dataset_without_rows_and_a_null_are_named(tmp_path):
    with pytest.raises(UsageError, match="has no rows in pass 1"):
        seen_in(tmp_path / "empty", numbers([]), 1)
    with pytest.raises(UsageError, match=r"the column id has a null in row . of pass 1 over the Ray dataset"):
        seen_in(tmp_path / "null", numbers([1, None]), 1)


def test_a_sort_key_with_ties_does_not_prove_the_order(tmp_path):
    def data(ids):
        dataset = Blocks({"id": ids, "label": [0] * 4 + [1] * 4})
        dataset.plan = dataset.plan._replace(calls_python=True, sorted_by=["label"])
        return lambda: (dataset, {"batch_size": 2})

    seen_in(tmp_path, data(list(range(8))), 1)
    with pytest.raises(MismatchError, match="does not give the 2 rows"):
        seen_in(tmp_path, data([3, 2, 1, 0, 4, 5, 6, 7]), 2)
