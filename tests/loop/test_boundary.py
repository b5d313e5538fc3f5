"""A save never holds less than what was restored, and a resize that would fail is warned of."""

import contextlib

import pytest

import shardpoint
from shardpoint.errors import MismatchError
from tests.support.alone import train
from tests.support.tensorflow import tf

WEIGHT = "module/weight/.ATTRIBUTES/VARIABLE_VALUE"


def lazy(run, before=lambda run, state: None, first=lambda run, state: None):
    """Its weight is made by the first step, and counts the steps."""
    module, state = tf.Module(), shardpoint.State(note="")
    run.track(module=module, state=state)
    before(run, state)
    for _ in run.steps():
        if not hasattr(module, "weight"):
            if first(run, state) == "break":
                break
            module.weight = tf.Variable(0)
        module.weight.assign_add(1)


def weights(url):
    steps = [info.step for info in shardpoint.checkpoints(url)]
    return {step: int(shardpoint.open_checkpoint(f"{url}@{step}")[WEIGHT][...]) for step in steps}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"first": lambda run, state: "break"}, {3: 3}),
        ({"before": lambda run, state: run.stop()}, {3: 3}),
        ({"before": lambda run, state: run.save()}, {3: 3, 4: 4, 5: 5}),
    ],
    ids=["break", "stop", "save"],
)
def test_no_save_comes_before_the_step_that_makes_the_restored_variables(tmp_path, changes, expected):
    train(lazy, tmp_path, 3)
    train(lambda run: lazy(run, **changes), tmp_path, 5)
    assert weights(tmp_path) == expected


def test_a_break_that_changes_some_state_before_the_rest_exists_is_an_error(tmp_path):
    train(lazy, tmp_path, 3)
    with pytest.raises(MismatchError, match="module/weight is not made yet, so a save would drop"):
        train(lambda run: lazy(run, first=lambda run, state: state.update(note="changed") or "break"), tmp_path, 5)
    assert weights(tmp_path) == {3: 3}


def test_an_error_of_the_loop_that_the_program_swallows_still_fails_the_run(tmp_path):
    def function(run):
        run.track(module=(module := tf.Module()))
        with contextlib.suppress(Exception):
            for _ in run.steps():
                module.table = tf.Variable(0, name="table")
                module.named = {1: module.table}

    with pytest.raises(shardpoint.ShardpointError, match="cannot be saved"):
        train(function, tmp_path, 3)
    assert shardpoint.checkpoints(tmp_path) == []


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (
            {"workers": {"count": {"min": 1, "max": 8}}},
            ["recovery.afresh_on_resize: [stream]", "Lower workers.count.max to 6"],
        ),
        ({"workers": {"count": {"min": 1, "max": 6}}, "recovery": {"afresh_on_resize": "stream"}}, []),
        ({}, []),
    ],
)
def test_what_a_resize_would_refuse_is_warned_of_at_the_start(tmp_path, caplog, settings, expected):
    def function(run):
        run.track(stream=iter(tf.data.Dataset.range(9)), state=shardpoint.State())
        batches = run.batches(list(range(12)), 6)
        assert [text in message for text, message in zip(expected, caplog.messages, strict=True)] == [True] * len(
            expected
        )
        list(batches)

    train(function, tmp_path, 1, **settings)
