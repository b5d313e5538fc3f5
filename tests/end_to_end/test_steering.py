"""`status`, `save` and `stop`, from a process that has nothing but the store."""

import psutil
import pytest

from shardpoint.runs.log import read_log
from shardpoint.stores.store import open_store
from tests.support import cli


@pytest.mark.soak
@pytest.mark.parametrize("place", ["disk", "bucket"], indirect=True)
def test_a_run_is_seen_saved_and_stopped_and_keeps_its_id(project, place):
    run = project("counting", store=(f"{place[0]}/run", place[1]), steps=100_000, checkpoint={"every": "1h"})
    run.order({"seconds a step": 0.05, 3: ["die", 1]})
    store = open_store(run.url, run.options)

    def status():
        return cli.as_json("status", run.config)

    assert status()["state"] == "new"
    for command in ("save", "stop"):
        assert "there is no live run" in cli.shardpoint(command, run.config, code=1).stderr
    with run.running():
        run.until(lambda: status()["state"] == "starting", "starting")
        run.says("Recovered in")
        seen = run.until(lambda: (now := status())["steps_per_second"] and now["step"] > 4 and now, "a rate")
        assert (seen["state"], seen["workers"], len(seen["hosts"]), seen["saved_step"]) == ("running", 2, 2, None)
        assert seen["seconds_left"] > 1000 and "worker 1 on " in seen["last_failure"]["cause"]
        assert psutil.Process(int(seen["coordinator"].split()[1])) == psutil.Process(run.process.pid)
        done = max(note["step"] for note in run.notes("step"))
        saved = cli.as_json("save", run.config)["saved_step"]
        assert run.checkpoints()[-1].step == status()["saved_step"] == saved >= done
        assert "The run has stopped" in cli.shardpoint("stop", run.config).stdout
        stopped = run.checkpoints()[-1].step
        assert "as `shardpoint stop` asked" in run.exits(75)
    assert stopped == max(note["step"] for note in run.notes("step")) + 1
    assert [status()[key] for key in ("state", "step", "saved_step", "workers")] == ["stopped", stopped, stopped, 0]
    assert read_log(store).number == 3  # its claim and two commits, and no claim of another's

    (command,) = store.names("status")
    store.write(f"requests/{command.removesuffix('.json')}-0.stop", b"")  # as a `stop` that came too late leaves it
    run.run(f"steps={stopped + 30}", "workers.count=1")
    assert (status()["state"], store.names("requests"), len(store.names("status"))) == ("finished", [], 1)
    assert len({note["id"] for note in run.notes("step")}) == 1


@pytest.mark.parametrize(("how", "code"), [("stop", 0), pytest.param("signal", 75, marks=pytest.mark.soak)])
def test_under_a_scheduler_only_a_stop_counts_as_success(project, how, code):
    run = project("counting", steps=100_000, workers={"count": 1}, checkpoint={"every": "1h"})
    run.order({"seconds a step": 0.05})
    with run.running(command=("run", "--exit-zero-on-stop")):
        run.until(lambda: run.notes("step"), "a step")
        cli.shardpoint("stop", run.config) if how == "stop" else run.process.terminate()
        run.exits(code)
    assert run.checkpoints()[-1].step == max(note["step"] for note in run.notes("step")) + 1
