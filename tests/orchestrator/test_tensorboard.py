"""TensorBoard itself reads the event files of a long run."""

import json
import resource
import subprocess
import sys
import urllib.request
from urllib.error import URLError

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from shardpoint.stores.store import open_store
from shardpoint_orchestrator.report import tensorboard
from shardpoint_orchestrator.report.journal import Journal
from tests.support.servers import free_port, wait_until


def command(run, claim, first, last):
    """Each step is a flush, and logs the claim."""
    journal = Journal(open_store(run))
    journal.claim = claim
    journal.add("attempt", step=first, workers=1, source="checkpoint")
    for step in range(first + 1, last + 1):
        journal.add("step", step=step, seconds=1.0, waited=0.0, logs={"loss": claim})
        journal._write()


def curve(accumulator):
    return [(event.step, event.tensor_proto.float_val[0]) for event in accumulator.Reload().Tensors("loss")]


def reader(run):
    return EventAccumulator(str(run / "events"), size_guidance={"tensors": 0}, tensor_size_guidance={"scalars": 0})


@pytest.fixture(autouse=True)
def _no_syncs(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


@pytest.mark.parametrize("full_bytes", [64 << 20, 5000])
def test_few_files_hold_each_steps_latest_value_for_a_new_reader_and_a_running_one(tmp_path, monkeypatch, full_bytes):
    monkeypatch.setattr(tensorboard, "_FULL_BYTES", full_bytes)
    command(tmp_path, 1, 0, 300)
    assert curve(running := reader(tmp_path)) == [(step, 1) for step in range(1, 301)]
    assert len(list((tmp_path / "events").glob("*tfevents*"))) <= 45
    for claim in range(2, 42):
        command(tmp_path, claim, 240 + claim * 5, 247 + claim * 5)
    expected = {step: min(max((step - 241) // 5, 1), 41) for step in range(1, 453)}
    assert curve(reader(tmp_path)) == list(expected.items())
    assert dict(curve(running)) == expected
    assert len(list((tmp_path / "events").glob("*tfevents*"))) <= 45


def test_the_files_that_a_run_has_piled_up_are_merged_and_shown_under_the_usual_limit(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tensorboard.EventFiles, "merge", lambda self: None)
        command(tmp_path, 1, 0, 1500)
    cut = tmp_path / "events/events.out.tfevents.000000000001-000000006"
    cut.write_bytes(cut.read_bytes()[:-3])
    command(tmp_path, 2, 1500, 1501)
    port = free_port()
    options = [f"--logdir={tmp_path}/events", "--host=127.0.0.1", f"--port={port}", "--samples_per_plugin=scalars=9999"]

    def steps():
        try:
            with urllib.request.urlopen(f"http://127.0.0.1:{port}/data/plugin/scalars/scalars?run=.&tag=loss") as reply:
                return [step for _, step, _ in json.load(reply)]
        except (URLError, ConnectionError):
            return []

    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))

    with subprocess.Popen([sys.executable, "-m", "tensorboard.main", *options], preexec_fn=limit) as server:
        try:
            wait_until(lambda: steps()[-1:] == [1501], "the last step")
            assert steps() == [step for step in range(1, 1502) if step != 7]
        finally:
            server.terminate()
