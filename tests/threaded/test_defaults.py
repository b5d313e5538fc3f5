"""What a run does with no setting, across starts."""

from tests.programs.defaults import told

ALONE = {"workers": {"count": 1}, "steps": None}


def test_a_warm_start_takes_the_weights_and_nothing_of_how_far_training_was(project):
    run = project("fitted", **ALONE)
    run.run()
    weights = told(run, "ended")
    run.run(f"init_from={run.url}", f"checkpoint.url={run.url}-next", "params.rate=0.25")
    assert told(run, "began") == [0, 0.25, 0.0, 0, weights]
