"""Sources on real workers."""

import json
import random

import pytest

from tests.programs import inputs, pipelines
from tests.support.alone import train

IN_CI = ["tf.data, random"]


@pytest.mark.parametrize("name", [n if n in IN_CI else pytest.param(n, marks=pytest.mark.soak) for n in inputs.SOURCES])
def test_a_kill_a_stop_on_two_workers_and_a_resume_on_three_see_the_same_examples(project, tmp_path, name):
    run, whole = project("inputs:train", params={"name": name}), []
    inputs.write_files(run.out)
    run.order({} if name in IN_CI else {random.Random(name).randrange(1, inputs.STEPS): ["die", 1]})
    run.run("steps=11", "recovery.snapshot_every=2")
    assert "going from 2 workers to 3" in run.run(f"steps={inputs.STEPS}", "workers.count=3")
    train(
        lambda alone: whole.extend(ids for ids, _ in inputs.read(alone, name, run.out)),
        tmp_path / "whole",
        inputs.STEPS,
    )
    for step, expected in enumerate(whole):
        assert [
            n for path in sorted(run.out.glob(f"seen-{step:03}-*")) for n in json.loads(path.read_text())
        ] == expected


@pytest.mark.soak
def test_pipelines_of_different_lengths_end_their_pass_together_and_survive_a_kill(project):
    run = project("piped", steps=10, recovery={"snapshot_every": 1})
    run.order({7: ["die", 1]})
    assert "Recovering" in run.run()
    steps = run.examples()
    assert list(map(len, steps)) == [4, 4, 3, 2, 1] * 2
    for epoch in (steps[:5], steps[5:]):
        assert sorted(n for step in epoch for n in step) == [*range(9), *range(100, 105)]


def test_workers_that_read_different_batches_fail(project):
    assert "workers 0 and 1 read different data at batch 1" in project("piped", params={"mistake": True}).run(code=1)


def test_a_preview_on_one_worker_loses_no_example(project):
    run = project("pipelines:previewed", steps=3)
    run.run()
    first, second = pipelines.noted(run)
    assert sorted(first["trained"] + second["trained"]) == list(range(pipelines.COUNT))
    assert first["counts"] == {name: [1] * pipelines.COUNT for name in first["counts"]}


@pytest.mark.soak
def test_a_random_parallel_map_after_a_cache_ends_the_same_through_kills(project):
    run = project("pipelines:augmented", steps=None, recovery={"snapshot_every": 1})
    run.run()
    undisturbed = pipelines.noted(run)
    assert run.run(f"checkpoint.url={run.url}-killed", "params.kills=true").count("Recovering") == 2
    assert pipelines.noted(run) == undisturbed
