"""Every source gives each step the same examples through kills and changes of the layout, and each once an epoch."""

import contextlib
import random

import pytest

from tests.programs import inputs
from tests.support import blocks
from tests.support.alone import train

SOURCES = {
    **inputs.SOURCES,
    "Ray Data": inputs.indexed(lambda _: blocks.Blocks({"id": inputs.IDS})),
    "Ray Data in order": inputs.indexed(lambda _: blocks.Blocks({"id": inputs.IDS}), shuffle=False),
}


class Killed(BaseException):
    pass


@pytest.fixture(autouse=True)
def _with_ray_data(monkeypatch):
    monkeypatch.setattr(inputs, "SOURCES", SOURCES)
    blocks.stand_in(monkeypatch)


@pytest.mark.parametrize("name", SOURCES)
def test_any_history_of_kills_and_resizes_sees_the_same_examples(tmp_path, name):
    inputs.write_files(tmp_path)
    chance = random.Random(name)

    def seen(url, deaths):
        steps = {}

        def function(run):
            for ids, step in inputs.read(run, name, tmp_path):
                if step == death:
                    raise Killed
                assert steps.setdefault(step, ids) == ids

        for death in deaths:  # noqa: B007
            with contextlib.suppress(Killed):
                train(function, tmp_path / url, inputs.STEPS, chance.randint(1, 3), checkpoint={"every": 3})
        return list(steps.values())

    whole = seen("whole", [None])
    assert seen("resumed", [*sorted(chance.sample(range(inputs.STEPS), 3)), None]) == whole
    inputs.assert_each_once_an_epoch(whole, is_shuffled="in order" not in name)


@pytest.mark.parametrize("name", SOURCES)
def test_an_evaluation_counts_each_example_once(tmp_path, name):
    inputs.write_files(tmp_path)

    def function(run):
        examples, options = inputs.SOURCES[name](tmp_path)
        options.pop("shuffle", None)
        assert run.evaluate(inputs.ids_of, examples, **options) == (inputs.COUNT - 1) / 2
        list(inputs.read(run, name, tmp_path))

    train(function, tmp_path / "run", 1, replicas=3)
