"""What a new user runs first."""

import contextlib
import os
import pty
import re
import shutil
import subprocess

import pytest

import shardpoint
from tests.support import cli
from tests.support.runs import Project, descendants, titled
from tests.support.servers import KEY, ROOT, SECRET
from tests.support.tensorflow import tf


def test_what_init_writes_runs_and_shows_a_bar_on_a_terminal(tmp_path, cluster):
    cli.shardpoint("init", cwd=tmp_path)
    assert "already here" in cli.shardpoint("init", cwd=tmp_path, code=2).stderr
    (config,) = tmp_path.glob("*.yaml")
    ours, theirs = pty.openpty()
    environment = {**os.environ, "RAY_ADDRESS": cluster.address, "TERM": "xterm", "COLUMNS": "120"}
    shown = b""
    with subprocess.Popen(
        [cli.COMMAND, "run", config, "--set=steps=150"], stdout=theirs, stderr=theirs, env=environment, cwd=tmp_path
    ) as process:
        os.close(theirs)
        with open(ours, "rb", 0) as terminal, contextlib.suppress(OSError):
            while data := terminal.read(4096):
                shown += data
    assert process.returncode == 0, shown
    assert re.search(r"step 150/150 .*loss 0\.\d+  last checkpoint: 150", shown.decode())
    assert [info["step"] for info in cli.as_json("list", config)] == [100, 150]


@pytest.fixture
def run_config(tmp_path, cluster, bucket):
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    store = {
        "S3_BUCKET": bucket.name,
        "S3_ENDPOINT": bucket.endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
    }

    def run(name, *overrides):
        sets = (f"--set={override}" for override in (*overrides, "recovery.standby=off"))
        environment = {**os.environ, **store, "RAY_ADDRESS": cluster.address}
        return cli.shardpoint("run", tmp_path / "configs" / name, *sets, env=environment, cwd=tmp_path).stdout

    return run


@pytest.mark.soak
def test_the_language_model_is_fine_tuned_under_a_new_head(run_config, tmp_path):
    small = "params.depth=1", "workers.count=1"
    run_config("lm.yaml", "steps=3", *small)
    log = run_config("lm-finetune.yaml", "steps=1", "params.learning_rate=0.0", *small)
    assert re.search(r"Loaded 22 values .*\nSkipped \(\d+\):\n  head/_kernel \(next_byte", log)
    before, after = (
        {a.name: a for a in shardpoint.open_checkpoint(tmp_path / "runs" / name).values()}
        for name in ("lm", "lm-finetune")
    )
    weights = [name for name in before if name.startswith("body/") and "seed" not in name]
    assert len(weights) == 20
    assert all((before[name][...] == after[name][...]).all() for name in weights)


@pytest.mark.soak
def test_the_other_configs(run_config, tmp_path):
    assert "Finished at step 20" in run_config("lm-s3.yaml", "steps=20")
    run_config("digits.yaml")
    assert max(info.metrics["val_accuracy"] for info in shardpoint.checkpoints(tmp_path / "runs/digits")) > 0.9
    model = tf.saved_model.load(tmp_path / "runs/digits-model")
    assert model(tf.zeros((1, 8, 8, 1))).shape == (1, 10)
    run_config("ray-data.yaml")
    assert shardpoint.checkpoints(tmp_path / "runs/ray-data")[-1].metrics["val_accuracy"] > 0.85
    run_config("word-vectors.yaml")
    assert shardpoint.checkpoints(tmp_path / "runs/word-vectors")[-1].metrics["loss"] < 0.62
    model = tf.saved_model.load(tmp_path / "runs/word-vectors-model")
    assert model.embed(tf.constant([1000], tf.int64)).shape == (1, 32)
    run_config("wide-softmax.yaml")
    assert shardpoint.checkpoints(tmp_path / "runs/wide-softmax")[-1].metrics["loss"] < 3  # by chance it is 11.5


@pytest.mark.soak
def test_gpt2_survives_a_kill_on_two_workers_and_learns_on_after_a_resume_on_one(tmp_path):
    run = Project(tmp_path)
    run.config, run.url = ROOT / "configs/gpt2-lora.yaml", str(tmp_path / "run")
    settings = f"checkpoint.url={run.url}", "checkpoint.every=6", "checkpoint.keep.last=9"
    with run.running(*settings) as process:
        run.says("Saved step 6 ")
        busy = [one for one in titled(descendants(process.pid), "Worker") if one.memory_info().rss > 1.2e9]
        busy[-1].kill()
        run.says("Recovered in")
        run.says("Saved step 12 ")
        run.signal_group()
        run.exits(75)
    assert "going from 2 workers to 1" in run.run(*settings, "workers.count=1")
    first, second = (info.metrics for info in run.checkpoints() if "val_loss" in info.metrics)
    print(first, second)
    assert second["epoch_loss"] < first["epoch_loss"] - 0.1
    assert second["val_loss"] < first["val_loss"]
