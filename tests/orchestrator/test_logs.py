"""Logs are bounded and masked, and the interval between saves follows their cost."""

import os
import subprocess
import sys

import pytest

from shardpoint.stores.store import open_store
from shardpoint_orchestrator.config.secrets import Redactor
from shardpoint_orchestrator.report import logbook
from shardpoint_orchestrator.runtime.interval import Interval
from shardpoint_workers.capture import Output, Outputs


def write(store, lines, **closing):
    book = logbook.Logbook(store)
    book.has_claimed = True
    for line in lines:
        book.add(line, 0)
    book.close(30, **closing)


def test_the_newest_lines_of_all_commands_stay_and_each_is_read_once(tmp_path, monkeypatch):
    monkeypatch.setattr(logbook, "_FILES", 4)
    monkeypatch.setattr(logbook, "_FILE_BYTES", 1000)
    reader = logbook.LogReader(store := open_store(tmp_path))
    write(store, map(str, range(500)))
    texts = [int(entry.text) for entry in reader.new()]
    assert texts == list(range(500 - len(texts), 500)) and 50 < len(texts) < 100
    write(store, ["again"])
    assert [entry.text for entry in reader.new()] == ["again"] and len(store.names("output")) == 4


def test_a_secret_of_several_lines_is_masked_in_each(tmp_path, monkeypatch):
    monkeypatch.setattr(logbook, "redactor", redactor := Redactor())
    redactor.learn(["the first line\nthe second line"])
    write(store := open_store(tmp_path), ["key: the first line", "the second line"])
    assert [entry.text for entry in logbook.LogReader(store).new()] == ["key: ***", "***"]


def test_a_keeper_reads_the_end_of_a_flood_after_its_process_has_died():
    script = "import sys; from shardpoint_workers.capture import *; out = os.dup(1); found = capture_output()\n"
    script += "os.write(out, b'%d\\n' % found.inode); sys.stdin.read(); os.write(1, b'x' * 10**6 + b'last'); os.abort()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        own, outputs = Output(process.pid, int(process.stdout.readline())), Outputs()
        assert not outputs.read({own: 0})[own].is_last
    stranger = Output(os.getpid(), own.inode + 1)
    chunks = outputs.read({own: 0, stranger: 0})
    assert chunks[own].data.endswith(b"xlast") and chunks[own].skipped > 700_000 and chunks[own].is_last
    assert chunks[stranger] == (b"", 0, 0, True)


@pytest.mark.parametrize(
    ("delay", "upload", "failures", "expected"),
    [(2.0, 1.0, 0, 588), (2.0, 1.0, 3, 294), (0.0, 1.0, 0, 60), (0.0, 100.0, 0, 400), (500.0, 1.0, 0, 3600)],
)
def test_the_interval_is_youngs_within_its_bounds(delay, upload, failures, expected):
    interval = Interval()
    for seconds in (1.0, 1.0, 1.0 + delay):
        interval.stepped(seconds)
    interval.saved(upload)
    assert interval.choose(0.0, failures).seconds == pytest.approx(expected, abs=1)
    assert interval.choose(0.0, failures) is None
