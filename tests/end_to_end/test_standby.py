"""What a standby does ahead of time, in a run whose state is mostly frozen."""

import pytest

from tests.support import cli
from tests.support.runs import Project, shared_bytes


@pytest.mark.soak
def test_a_standby_imports_the_module_as_far_as_it_can_and_frozen_bytes_are_kept_once(tmp_path):
    settings = {"recovery": {"snapshot_every": 1, "standby": True}, "checkpoint": {"every": 2, "keep": {"last": 9}}}
    run = Project(tmp_path, "ahead:train", steps=14, **settings)
    run.order({7: ["pause", 0], 8: ["die", 1], 11: ["pause", 0], 12: ["die", 0]})
    with run.running() as process:
        run.reaches(7)
        run.until(lambda: len(list(run.folder.glob("imported-*"))) == 4, "the standbys to import")
        assert 4e6 <= shared_bytes(process) < 4.8e6
        run.release(7)
        run.says("Resumed at step")
        (run.folder / "op").touch()
        run.reaches(11)
        run.until(lambda: len(list(run.folder.glob("imported-*"))) == 6, "the next standbys to import")
        run.release(11)
        run.exits()
    deaths = [note["time"] for note in run.notes("order") if note["action"] == "die"]
    starts = run.notes("start")
    for note, death in zip(starts[2:], sorted(deaths * 2), strict=True):
        assert note["began"] < death < note["ended"]
    assert all((note["index"], note["policy"]) == (note["rank"], "float64") for note in starts)
    assert [note["value"] for note in run.last("end")] == [14, 14]
    assert [info.written < 10_000 for info in run.checkpoints()] == [False, False, *[True] * 5]
    cold, *recoveries = cli.as_json("report", run.url)["starts"]
    assert [one["kind"] for one in (cold, *recoveries)] == ["start", "recovery", "recovery"]
    assert all(one["seconds"]["imports"] < cold["seconds"]["imports"] for one in recoveries)
