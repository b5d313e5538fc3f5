"""Checkpoints under the user's own launcher and MultiWorkerMirroredStrategy, with no Ray."""

import json
import os
import subprocess
import sys

import pytest

import shardpoint
from tests.programs.own_strategy import fit, loop
from tests.support.arrays import flip
from tests.support.servers import ROOT, free_port
from tests.support.tensorflow import tf


def launch(count, urls, out, **orders):
    """Gives the exit codes, and what the workers have printed."""
    cluster, workers = {"worker": [f"127.0.0.1:{free_port()}" for _ in range(count)]}, []
    with open(out / "log", "w") as log:
        try:
            for rank in range(count):
                config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": rank}})
                url = urls[rank] if isinstance(urls, list) else urls
                command = [sys.executable, "-m", "tests.programs.own_strategy", url, out, json.dumps(orders)]
                workers.append(subprocess.Popen(command, cwd=ROOT, env={**os.environ, "TF_CONFIG": config}, stderr=log))
            return [worker.wait(200) for worker in workers], (out / "log").read_text()
        finally:
            for worker in workers:
                worker.kill()


def assert_as_plain(out, count):
    expected = {
        name: pytest.approx(values, rel=1e-4, abs=1e-6)
        for name, values in fit(None, tf.distribute.get_strategy()).items()
    }
    assert [json.loads((out / f"{rank}.json").read_text()) for rank in range(count)] == [expected] * count


def test_two_workers_save_on_a_signal_to_one_and_three_go_on(tmp_path):
    codes, log = launch(2, tmp_path / "run", tmp_path, terminate_at=6)
    assert codes == [75, 75], log
    assert [(one.step, one.workers) for one in shardpoint.checkpoints(tmp_path / "run")] == [(1, 2), (1, 2)]
    codes, log = launch(3, tmp_path / "run", tmp_path)
    assert codes == [0, 0, 0], log
    assert_as_plain(tmp_path, 3)


@pytest.mark.soak
def test_files_that_another_number_of_workers_share_out_begin_their_epoch_again(tmp_path):
    files = [tmp_path / f"{first}.txt" for first in range(6)]
    for first, file in enumerate(files):
        file.write_text("\n".join(map(str, range(first, 48, 6))))
    assert launch(2, tmp_path / "run", tmp_path, terminate_at=2, files=list(map(str, files)))[0] == [75, 75]
    codes, log = launch(3, tmp_path / "run", tmp_path, files=list(map(str, files)))
    assert codes == [0, 0, 0] and "epoch 1 begins again, so that no example is left out: another number" in log, log


@pytest.mark.soak
def test_a_death_in_a_save_commits_nothing_and_all_fall_back_from_damage(tmp_path):
    codes, log = launch(2, tmp_path / "run", tmp_path, die_in_save_after=12)
    assert codes[0] and codes[1] == -9, log
    first, second = shardpoint.checkpoints(tmp_path / "run")
    assert (first.step, second.step) == (1, 2)
    flip(max((tmp_path / "run").glob("step-000000002*/state.data*"), key=lambda path: path.stat().st_size))
    codes, log = launch(2, tmp_path / "run", tmp_path)
    assert codes == [0, 0] and "Trying the one before" in log, log
    assert_as_plain(tmp_path, 2)


@pytest.mark.soak
def test_a_checkpointer_in_a_bucket_goes_from_two_workers_to_three(tmp_path, bucket):
    for count, steps in ((2, 3), (3, 6)):
        codes, log = launch(count, bucket.url, tmp_path, steps=steps, storage_options=bucket.options)
        assert codes == [0] * count, log
    plain = loop(tmp_path / "plain", tf.distribute.get_strategy(), 6)
    expected = {"weights": pytest.approx(plain["weights"], abs=1e-5), "examples": 36}
    assert [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(3)] == [expected] * 3


@pytest.mark.soak
def test_a_folder_for_each_worker_is_refused(tmp_path):
    codes, log = launch(2, [tmp_path / "a", tmp_path / "b"], tmp_path)
    assert codes == [1, 1] and log.count("every worker must give the same URL, as they share the writing: [") == 2
