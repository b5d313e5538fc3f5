import json
import subprocess
import sys

import numpy as np
import pytest

from tests.programs import branching, contrastive, scripts
from tests.support.oracle import assert_as_plain
from tests.support.runs import Project

LOAD = """
import json, sys
sys.modules["shardpoint"] = None
import tensorflow as tf
model = tf.saved_model.load(sys.argv[1])
print(json.dumps(model(tf.constant(json.loads(sys.argv[2]))).numpy().tolist()))
"""


@pytest.mark.soak
def test_fit_killed_mid_epoch_stops_on_the_same_epoch_with_the_same_weights(tmp_path, cluster, bucket):
    def project(name):
        checkpoint = {"every": 4, "keep": {"last": 1, "best": {"metric": "val_loss"}}}
        params, store = {"export": f"{bucket.url}/{name}-model"}, (f"{bucket.url}/{name}", bucket.options)
        return Project(
            tmp_path / name, "fitting", cluster.address, store, steps=500, params=params, checkpoint=checkpoint
        )

    whole, killed = project("whole"), project("killed")
    whole.run()
    first, second = whole.ending()
    assert first["history"] == second["history"]
    assert first["step"] == 5 * (first["stopped"] + 1) < 500
    assert len(set(first["history"]["learning_rate"])) == 2
    assert [info.step for info in whole.checkpoints()] == [
        5 + 5 * np.argmin(first["history"]["val_loss"]),
        first["step"],
    ]

    step = first["step"] - 6  # the plateau is about to act, and an epoch later the stop
    saved = step // 4 * 4
    killed.order({step: ["pause", 0]})
    with killed.running():
        killed.reaches(step)
        killed.says(f"Saved step {saved} ")
    assert f"Resumed at step {saved} " in killed.run()
    assert killed.ending() == whole.ending()

    bucket.fs.get(f"{bucket.name}/killed-model", str(tmp_path / "model"), recursive=True)
    loaded = subprocess.run(
        [sys.executable, "-c", LOAD, tmp_path / "model", json.dumps(first["inputs"])], capture_output=True, check=True
    )
    np.testing.assert_allclose(json.loads(loaded.stdout), first["outputs"], atol=1e-6)


def assert_as_plain_keras(project, names, kills, workers):
    run = project("scripts:train", steps=None, params={"names": names, "kills": kills}, workers={"count": workers})
    log = run.run("recovery.snapshot_every=1")
    assert log.count("Recovering") == len(kills)
    for rank in range(workers):
        for name, outcome in json.loads((run.out / f"outcomes-{rank}.json").read_text()).items():
            assert_as_plain(name, outcome)


def test_scripts_give_what_plain_keras_gives_on_two_workers_with_kills(project):
    names = ["transfer_learning", "loss_and_metrics_of_the_whole_batch", "vae", "batch_hooks"]
    assert_as_plain_keras(project, names, kills=[9], workers=2)


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(30, 35))
def test_a_random_script_gives_what_plain_keras_gives_through_a_kill_and_a_resize(project, seed):
    name, (first, second) = f"random {seed}", [(2, 3), (3, 2)][seed % 2]
    run = project("scripts:train", steps=None, params={"names": [name], "kills": [2]}, workers={"count": first})
    assert "Recovering" in run.run("recovery.snapshot_every=1", "steps=4")
    assert "Resumed at step 4 " in run.run(f"workers.count={second}")
    for rank in range(second):
        assert_as_plain(name, json.loads((run.out / f"outcomes-{rank}.json").read_text())[name])


@pytest.mark.soak
@pytest.mark.parametrize("first", range(2))
def test_methods_give_what_plain_keras_gives_on_real_workers(project, first):
    """These have inputs that workers exchange on the host, state that the step writes, and replicas that meet often."""
    names = ["text_classifier", "bags_of_ragged_ids", "sparse_inputs", "graph_network", "fixmatch", "image_classifier"]
    names += ["a_large_memory_bank", "eager_step_with_numpy", "compiled_with_dropout", "simclr", "language_model"]
    names += ["plain_variables_and_a_generator", "wgan_with_a_gradient_penalty", "stateful_forecaster"]
    assert_as_plain_keras(project, names[first::2], kills=[], workers=2 + first)


@pytest.mark.soak
def test_workers_may_take_different_branches_and_gather_rows(project):
    run = project("branching:train", workers={"count": 3})
    for name, expected in (("eager", None), ("traced", None), ("gathering", contrastive.plain())):
        run.run(f"checkpoint.url={run.out / name}", f"params.name={name}", f"steps={2 if expected else 6}")
        for rank in range(3):
            found = json.loads((run.out / f"weights-{rank}.json").read_text())
            for weight, wanted in zip(found, expected or branching.plain(branching.decaying()), strict=True):
                np.testing.assert_allclose(weight, wanted, atol=2e-5)


@pytest.mark.soak
@pytest.mark.parametrize("first", range(5))
def test_every_script_gives_what_plain_keras_gives_on_real_workers(project, first):
    workers, kills = [(2, [7, 22, 37, 52, 67]), (3, [44]), (1, [22])][first % 3]
    assert_as_plain_keras(project, list(scripts.SCRIPTS)[first::5], kills, workers)


@pytest.mark.soak
def test_workers_draw_the_same_numbers_and_only_the_first_writes_files(project):
    run = project("scripted", steps=None)
    run.order({5: ["die", 1]})
    log = run.run("recovery.snapshot_every=1")
    drawn = {(note["step"], note["rank"]): note for note in run.notes("drawn")}.values()  # a step may be done again
    assert len({number for note in drawn for number in note["own"]}) == len(drawn)
    shared = {(note["step"], note["rank"]): note["shared"] for note in drawn}
    assert all(numbers == shared[step, 0] for (step, _), numbers in shared.items())
    assert len({number for numbers in shared.values() for number in numbers}) == 2 * len(shared)
    first, second = run.ending()
    assert (first["step"], first["loss"]) == (second["step"], second["loss"])
    assert first["step"] == 11
    assert [line[0] for line in (run.out / "log.csv").read_text().splitlines()] == list("e012")
    assert "Epoch 3/9 - loss: " in log


@pytest.mark.soak
def test_a_tf_keras_script_equals_its_own_fit_through_a_kill_and_a_resize(project, tmp_path):
    from tests.programs.legacy import with_callbacks

    run = project("tf_keras_script", steps=12, job={"env_vars": {"TF_USE_LEGACY_KERAS": "1"}})
    run.order({7: ["die", 0], 16: ["die", 1]})
    assert "of which 1 kept running" in run.run()
    assert "going from 2 workers to 3" in run.run("steps=100", "workers.count=3")
    expected = {name: pytest.approx(values, rel=2e-4, abs=1e-5) for name, values in with_callbacks(tmp_path).items()}
    assert [{name: note[name] for name in expected} for note in run.last("end")] == [expected] * 3
    assert (run.out / "log.csv").read_text().count("\n") == 5 and (run.out / "best.h5").exists()
