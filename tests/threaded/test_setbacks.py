"""Weights that turn NaN, and exceptions that are worth another try."""

import numpy as np
import pytest

from tests.support import cli
from tests.support.runs import is_finite
from tests.support.threaded import ThreadedProject


@pytest.mark.parametrize("snapshot_every", [1, "never"])
def test_nan_in_one_workers_rows_stops_the_run_or_is_skipped_for_good(project, snapshot_every):
    recovery, checkpoint = {"snapshot_every": snapshot_every}, {"every": 4}
    run = project("summing", steps=9, params={"poison": 75}, recovery=recovery, checkpoint=checkpoint)
    assert "holds NaN or infinity after step" in run.run(code=1)
    assert (run.checkpoints()[-1].step, is_finite(run)) == (6 if snapshot_every == 1 else 4, True)
    assert "before step 7, as it led to NaN or infinity: the examples with the indices 72, 73" in run.run(
        "recovery.on_nan=rollback", "steps=8"
    )
    assert "Rolling back" not in run.run("workers.count=3")
    assert (run.examples(), is_finite(run)) == (np.delete(np.arange(120).reshape(10, 12), 6, axis=0).tolist(), True)


def test_fit_rolls_back_from_a_batch_that_ends_each_epoch_and_retries_its_input(project):
    recovery = {"on_nan": "rollback", "snapshot_every": 1, "retry_on": ["ConnectionError", "Flaky"]}
    params = {"fits": True, "poison": [119], "flaky": [35, 65]}
    run = project("poisoned", params=params, steps=None, workers={"count": 1}, recovery=recovery)
    log = run.run()
    assert "node 0 raised ConnectionResetError: the peer hung up. Recovering" in log
    assert "Resumed at step 3 from memory" in log and "Resumed at step 6 from memory" in log
    assert (log.count("110, 111, 112"), is_finite(run)) == (2, True)
    assert np.isfinite(run.notes("end")[0]["history"]["loss"]).tolist() == [True, True]
    report = cli.as_json("report", run.url, "--html", run.out / "page.html")
    assert [report[kind] for kind in ("rollbacks", "retries", "failures")] == [2, 2, 0]
    page = (run.out / "page.html").read_text()
    assert (page.count('<line class="rollback"'), page.count('<line class="retry"')) == (2, 2)


@pytest.mark.parametrize("fits", [False, pytest.param(True, marks=pytest.mark.soak)])
def test_what_a_rollback_ends_with_does_not_depend_on_when_it_noticed(tmp_path, fits):
    endings = []
    for snapshots, orders in ((1, {}), ("never", {5: ["die", 0], 9: ["die", 0]}), ("auto", {7: ["die", 0]})):
        recovery = {"on_nan": "rollback", "snapshot_every": snapshots}
        params = {"fits": fits, "poison": [75], "width": 20_000}
        run = ThreadedProject(
            tmp_path / str(snapshots), "poisoned", params=params, steps=22, recovery=recovery, workers={"count": 1}
        )
        run.order(orders)
        run.run()
        assert is_finite(run)
        endings.append(run.ending())
    assert endings[0] == endings[1] == endings[2]


def test_a_rollback_gives_up_and_continue_trains_on(project):
    recovery = {"on_nan": "rollback", "max_restarts": 2, "snapshot_every": 1}
    run = project("poisoned", params={"poison": list(range(30, 120))}, workers={"count": 1}, recovery=recovery)
    assert "giving up after step 3, after 2 restarts with no progress" in run.run(code=1)
    assert (run.checkpoints()[-1].step, is_finite(run)) == (3, True)
    assert "Finished at step 30" in run.run("recovery.on_nan=continue")
    assert not is_finite(run)
    assert "holds NaN before the loop has begun" in run.run("steps=31", "recovery.on_nan=stop", code=1)
