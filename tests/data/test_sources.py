"""Every source gives each step the same examples over a stop and a change of the layout, and each once an epoch."""

import pytest

from tests.programs import inputs
from tests.support.alone import train


@pytest.mark.parametrize("name", inputs.SOURCES)
def test_a_resume_on_another_layout_sees_the_same_examples(tmp_path, name):
    inputs.write_files(tmp_path)

    def seen(url, legs):
        steps = []

        def function(run):
            steps.extend(ids for ids, _ in inputs.read(run, name, tmp_path))

        for stop, replicas in legs:
            train(function, tmp_path / url, stop, replicas)
        return steps

    whole = seen("whole", [(inputs.STEPS, 1)])
    assert seen("resumed", [(3, 2), (12, 3), (inputs.STEPS, 2)]) == whole
    inputs.assert_each_once_an_epoch(whole, is_shuffled="in order" not in name)


@pytest.mark.parametrize("name", inputs.SOURCES)
def test_an_evaluation_counts_each_example_once(tmp_path, name):
    inputs.write_files(tmp_path)

    def function(run):
        examples, options = inputs.SOURCES[name](tmp_path)
        options.pop("shuffle", None)
        assert run.evaluate(inputs.ids_of, examples, **options) == (inputs.COUNT - 1) / 2
        list(inputs.read(run, name, tmp_path))

    train(function, tmp_path / "run", 1, replicas=3)
