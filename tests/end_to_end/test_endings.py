"""However a run ends or is disturbed, it keeps what it has trained, and its exit code tells the truth."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.support import cli
from tests.support.proxy import Proxy
from tests.support.runs import counted_head, descendants, end_all
from tests.support.servers import ROOT, wait_until

EVERY_STEP = {"recovery": {"snapshot_every": 1}, "checkpoint": {"every": "10m"}}
ALONE = {"workers": {"count": 1}}
WITHOUT_NOHUP = "import os, signal as s, sys; s.signal(s.SIGHUP, s.SIG_DFL); os.execv(sys.argv[1], sys.argv[1:])"


def test_a_death_after_the_loop_keeps_the_weights_that_the_first_step_made(project):
    run = project("counting", steps=5, **ALONE)
    run.order({5: ["die", 0]})
    log = run.run()
    assert "Resumed at step 5 from memory" in log
    assert [info.step for info in run.checkpoints()] == [counted_head(run)] == [5]


@pytest.mark.soak
def test_a_death_while_the_coordinator_is_stopped_goes_on_from_the_newest_snapshot(project):
    run = project("counting", steps=70, **{**EVERY_STEP, "recovery": {"snapshot_every": 1, "hang_timeout": "10s"}})
    run.order({1: ["pause", 0], 60: ["die", 0]})
    with run.running() as process:
        run.reaches(1)
        process.send_signal(signal.SIGSTOP)
        run.release(1)
        run.reaches(60)
        time.sleep(11)  # longer than any worker may be silent
        process.send_signal(signal.SIGCONT)
        log = run.exits()
    assert re.search(r"Resumed at step (59|60) from memory", log), log
    assert (log.count("Starting a new run"), log.count("Recovering"), counted_head(run)) == (1, 1, 70)
    assert all(note["plans"] == 2 for note in run.last("end"))  # for the first snapshot and the last, though n changes


def test_a_second_ctrl_c_leaves_while_the_store_is_frozen(project, bucket):
    with Proxy(bucket) as proxy:
        run = project("counting", steps=10**6, store=(bucket.url, proxy.options), **ALONE)
        run.order({"seconds a step": 0.05})
        with run.running() as process:
            run.says("Saved step 10 ")
            proxy.choose = lambda request: "stall"
            run.signal_group(signal.SIGINT)
            run.says("Saving before leaving")
            run.until(lambda: proxy.seen["stall"], "a request")
            run.signal_group(signal.SIGINT)
            assert process.wait(20) == 130  # sooner than any request times out
    assert "Leaving at once" in run.log


@pytest.mark.soak
def test_sighup_stops_the_loop_and_sigterm_the_code_after_it_but_nohup_is_respected(project):
    run = project("counting", steps=20, **ALONE)
    run.order({3: ["pause", 0], 12: ["pause", 0], 20: ["pause", 0], "seconds a step": 0.1})
    with run.running(wrapper=[sys.executable, "-c", WITHOUT_NOHUP]):
        run.reaches(3)
        run.signal_group(signal.SIGHUP)
        run.says("Saving before leaving")
        run.release(3)
        run.exits(75)
    assert counted_head(run) < 12
    with run.running(wrapper=["nohup"]):
        run.reaches(12)
        run.signal_group(signal.SIGHUP)
        run.release(12)
        run.reaches(20)
        assert "Saving before leaving" not in run.log
        run.signal_group()
        run.exits(75)
    assert (counted_head(run), run.notes("end")) == (20, [])
    assert "Finished at step 20" in run.run()
    assert (counted_head(run), len(run.notes("end"))) == (20, 1)


@pytest.mark.soak
def test_output_that_nobody_reads_holds_up_neither_saves_nor_a_signal(project):
    run = project("counting", steps=10**6, params={"prints": 100_000}, **ALONE)
    run.order({"seconds a step": 0.05})
    command = [cli.COMMAND, "run", run.config]
    with subprocess.Popen(command, env=run.environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        try:
            wait_until(lambda: os.path.exists(f"{run.url}/checkpoint"), "a checkpoint")
            process.terminate()
            assert process.wait(120) == 75
        finally:
            end_all(descendants(process.pid) if psutil.pid_exists(process.pid) else [])
    assert counted_head(run) == run.notes("step")[-1]["step"] + 1


def test_the_stored_run_of_the_first_release_is_finished_bit_for_bit(project, tmp_path):
    run = project("stored", steps=8)
    shutil.copytree(ROOT / "tests/stored/format-1", run.url)
    assert "Resumed at step 4 " in run.run("params={}")
    run.run("params={}", f"checkpoint.url={tmp_path}/whole")
    cli.shardpoint("diff", run.url, tmp_path / "whole")
