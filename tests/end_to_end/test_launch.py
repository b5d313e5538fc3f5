"""`shardpoint.launch`, from a script and from Ray Tune."""

import functools
import json
import linecache
import re
import subprocess
import sys
import threading
from datetime import timedelta

import numpy as np
import pytest

import shardpoint
from tests.support import cli
from tests.support.servers import ROOT, wait_until


@pytest.mark.soak
def test_on_log_stops_a_run_which_then_fails_with_its_traceback_and_finishes(
    project, cluster, bucket, monkeypatch, capsys
):
    keys = {"AWS_ACCESS_KEY_ID": bucket.options["key"], "AWS_SECRET_ACCESS_KEY": bucket.options["secret"]}
    where = {"store": (bucket.url, {"endpoint_url": bucket.endpoint}), "job": {"env_vars": keys}}
    run = project("counting", steps=100_000, workers={"count": 1}, recovery={"snapshot_every": 1}, **where)
    run.options = bucket.options
    run.order({"seconds a step": 0.02})
    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    monkeypatch.chdir(run.folder)
    seen = []

    def on_log(step, metrics):
        seen.append((step, metrics))
        if step == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        shardpoint.launch(run.config, on_log=on_log)
    assert seen == [(step, {"number": step}) for step in (1, 2, 3)]
    stopped = run.checkpoints()[-1].step
    assert stopped == len(run.notes("step")) and f"Step {stopped} is saved" in capsys.readouterr().out

    config = json.loads(run.config.read_text())
    overrides = {"steps": np.int64(stopped + 2), "checkpoint.every": timedelta(hours=1), "params.out": run.out}
    run.order({stopped + 2: ["raise", 0]})  # after the loop
    with pytest.raises(shardpoint.TrainingError, match=r"(?s)worker 0.*endings.py.*in counting.*ValueError: a bug"):
        shardpoint.launch(config, overrides)
    for _ in range(2):
        result = shardpoint.launch(config, overrides)
        assert (result.state, result.step, result.metrics) == ("finished", stopped + 2, {"number": stopped + 2})
    stored = shardpoint.open_checkpoint(result.checkpoint, storage_options=bucket.options)
    assert stored["module/weights/.ATTRIBUTES/VARIABLE_VALUE"][0] == result.step


@pytest.mark.parametrize(
    ("config", "overrides", "message"),
    [
        ({"train": "a:b"}, None, "the config: checkpoint: this key is required"),
        ({"train": functools.partial(print, threading.Lock())}, None, "cannot be sent to the workers"),
        ({"train": "a:b", "checkpoint": {"url": "x"}}, {"workers.cont": 2}, "overrides: workers.cont: .* mean count"),
        ({"train": "a:b"}, ["steps=2"], "overrides map dotted keys"),
        ("absent.yaml", None, "cannot read the config"),
    ],
)
def test_a_wrong_config_raises_before_anything_starts(config, overrides, message):
    with pytest.raises(shardpoint.UsageError, match=message):
        shardpoint.launch(config, overrides)


@pytest.mark.soak
def test_asha_stops_the_poor_trial_of_the_example_early(tmp_path):
    command = [sys.executable, "-m", "examples.tune", tmp_path, "3e-3", "1e-6"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    epochs = {rate: int(count) for rate, count in re.findall(r"rate (\S+): .* after (\d+) epochs", result.stdout)}
    assert epochs["1e-06"] == 2 < epochs["0.003"]
    wait_until(lambda: cli.as_json("status", tmp_path / "rate-1e-06/run")["state"] == "stopped", "the save")
    assert 50 <= shardpoint.checkpoints(tmp_path / "rate-1e-06/run")[-1].step < 1000
    assert not (tmp_path / "rate-1e-06/model").exists() and (tmp_path / "rate-0.003/model").exists()


CELL = """
import dataclasses, keras, numpy as np, tensorflow as tf, shardpoint

@dataclasses.dataclass
class Tally:
    batches: int = 0

class Counting(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.tally = Tally()

    def on_train_batch_end(self, batch, logs=None):
        self.tally.batches += 1

X = np.ones((8, 2), np.float32)

@tf.function
def clipped(x):
    if x > 1:  # AutoGraph needs the cell's source for this.
        x = tf.ones_like(x)
    return x

def train(run, rate):
    with run.strategy.scope():
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(rate), "mse")
    run.fit(model, X, X[:, 0], batch_size=2, callbacks=[counting := Counting()], verbose=0)
    run.log(batches=counting.tally.batches, clipped=clipped(tf.constant(5.0)))
"""


def test_a_function_from_a_notebooks_cell_trains(cluster, tmp_path, monkeypatch):
    """IPython keeps a cell's source in linecache, under the name of a file that does not exist."""
    name, names = f"{tmp_path}/ipykernel_1/123.py", {"__name__": "__main__"}
    monkeypatch.setitem(linecache.cache, name, (len(CELL), None, CELL.splitlines(keepends=True), name))
    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    monkeypatch.chdir(tmp_path)
    exec(compile(CELL, name, "exec"), names)
    config = {"train": names["train"], "params": {"rate": 0.1}, "checkpoint": {"url": "run", "every": 1}}
    result = shardpoint.launch(config, {"steps": 3, "recovery.standby": False})
    assert (result.step, result.metrics["batches"], result.metrics["clipped"]) == (3, 3, 1)
