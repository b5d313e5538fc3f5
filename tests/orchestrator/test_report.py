import tracemalloc

import pytest

from shardpoint.stores.store import open_store
from shardpoint_orchestrator.report import account
from shardpoint_orchestrator.report.journal import Journal, read_events
from shardpoint_orchestrator.report.page import render


def events():
    """Steps of 1 s. Steps 3 and 4 are lost; a recovery takes 5 s; the run is stopped for a day, and started again."""

    def steps(numbers, first_at, loss):
        return [
            {
                "kind": "step",
                "time": first_at + 1.25 * n,
                "step": step,
                "seconds": 1.0,
                "waited": 0.25,
                "logs": {"loss": loss, "<b>": None},
            }
            for n, step in enumerate(numbers)
        ]

    def attempt(time, step):
        return {"kind": "attempt", "time": time, "step": step, "workers": 2, "source": "checkpoint"}

    failure = {"kind": "failure", "time": 14, "step": 4, "cause": "<script>alert(1)</script>"}
    start = [{"kind": "start", "time": 0}, attempt(8, 0), *steps([1, 2, 3, 4], 10, 9.0)]
    again = [{"kind": "start", "time": 86_400}, attempt(86_401, 4), *steps([5], 86_403, 1.0)]
    return [*start, failure, attempt(18, 2), *steps([3, 4], 19.75, 2.0), *again]


def test_the_time_adds_up_and_each_step_has_its_latest_value(tmp_path):
    summary = account.summary(account.account(events(), "run", tmp_path))
    assert summary["seconds"] == pytest.approx(
        {"useful": 5, "redone": 2, "saving": 1, "recovering": 5, "starting": 11, "other": 0}
    )
    assert (summary["wall_seconds"], summary["steps_redone"]) == (24, 2)
    assert summary["metrics"]["loss"] == [(1, 9), (2, 9), (3, 2), (4, 2), (5, 1)]


def test_the_page_stands_alone_and_keeps_text_as_text(tmp_path):
    page = render(account.account(events(), "s3://a/<i>", tmp_path))
    assert not any(text in page for text in ("<script", "<b>", "a/<i>", "http", "src="))
    assert "&lt;script&gt;alert(1)" in page
    assert "<polyline" in page


def test_a_start_and_a_recovery_are_split_into_stages_that_add_up(tmp_path):
    found = events()
    found[1] |= {"entered": 6, "imports": [[5, 2], [0.5, 0]], "restoring": 0.5}
    found[7] |= {"entered": 15, "imports": [[9, 5], [1.5, 0.75]], "restoring": 1}
    result = account.account(found, "run", tmp_path)
    assert [(one.kind, one.step, list(one.seconds.values())) for one in result.starts] == [
        ("start", 0, [0, 2.5, 3.5, 1.5, 0.5, 2]),
        ("recovery", 2, [0.25, 0.75, 0.25, 2, 1, 1.75]),
    ]
    assert "function before track" in account.text(result)
    assert "<td>recovery (1)</td>" in render(result)


def test_a_long_run_takes_no_memory_for_each_step(tmp_path, monkeypatch):
    """It goes back from step 30,000 to 10,000, far beyond what is buffered. Its events would take 25 MB."""
    monkeypatch.setattr(account, "_LISTED_VALUES", 1000)
    journal = Journal(store := open_store(tmp_path / "run"))
    journal.claim = 1
    for first, last, loss in ((0, 30_000, 2.0), (10_000, 20_000, 1.0)):
        journal.add("attempt", step=first, workers=1, source="checkpoint")
        for step in range(first + 1, last + 1):
            journal.add("step", step=step, seconds=1.0, waited=0.0, logs={"loss": loss})
            if step % 500 == 0:
                journal._write()
    journal.add("logs", step=20_000, logs={"loss": None, "final": 0.5})
    journal.close(60)
    tracemalloc.start()
    try:
        result = account.account(read_events(store), "run", tmp_path)
        summary, page = account.summary(result), render(result)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()
    assert [summary[key] for key in ("steps", "steps_redone")] == [20_000, 20_000]
    assert [summary["seconds"][key] for key in ("useful", "redone")] == [20_000, 20_000]
    losses = [(step, 2.0 if step <= 10_000 else 1.0) for step in range(20, 20_000, 20)]
    assert summary["metrics"] == {"loss": [*losses, (20_000, None)], "final": [(20_000, 0.5)]}
    assert page.count("<polyline") == 2
