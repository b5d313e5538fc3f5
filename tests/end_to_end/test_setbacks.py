"""Weights that turn NaN, and exceptions that are worth another try."""

import numpy as np
import pytest

import shardpoint
from tests.support import cli
from tests.support.runs import Project


def is_finite(run):
    stored = shardpoint.open_checkpoint(run.url, storage_options=run.options)
    return all(
        np.isfinite(one[...]).all() for key, one in stored.items() if one.dtype.kind == "f" and "best" not in key
    )


def test_nan_stops_the_run_with_a_finite_head_even_where_keras_would_call_it_finished(project):
    params = {"fits": True, "poison": [75]}
    run = project("poisoned", params=params, recovery={"snapshot_every": 1}, checkpoint={"every": "1h"})
    assert "(sequential/first/kernel) holds NaN or infinity after step 8" in run.run(code=1)
    assert ([info.step for info in run.checkpoints()], is_finite(run), run.notes("end")) == ([7], True, [])
    status = cli.as_json("status", run.url)
    assert status["state"] == "failed" and "after step 8" in status["last_failure"]["cause"]


@pytest.mark.soak
def test_a_rollback_skips_the_one_batch_and_a_resume_keeps_the_skip(project, bucket):
    """Only one worker has the row that is spoilt, and the run is stopped between the rollback and the skip."""
    recovery = {"on_nan": "rollback", "snapshot_every": "never", "max_restarts": 1}
    store, params = (bucket.url, bucket.options), {"poison": [75], "rows": True}
    run = project("poisoned", store=store, params=params, steps=11, recovery=recovery, checkpoint={"every": 4})
    with run.running():
        run.says("Rolling back", times=2)
        run.order({4: ["stop", 0]})
        assert "going back from step" in run.exits()
    assert run.checkpoints()[-1].step < 7
    log = run.run("steps=12", "params.poison=[75, 1]", "recovery.on_nan=stop", "workers.count=1", code=1)
    assert "before step 8, as it led to NaN or infinity: the examples with the indices 70, 71, 72" in log
    assert ("after step 12" in log, run.checkpoints()[-1].step, is_finite(run)) == (True, 8, True)
    assert run.examples()[:11] == np.delete(np.arange(120).reshape(12, 10), 7, axis=0).tolist()
    assert [cli.as_json("report", run.config)[kind] for kind in ("rollbacks", "retries", "failures")] == [1, 0, 0]


@pytest.mark.soak
def test_fit_rolls_back_from_a_batch_that_ends_each_epoch_and_retries_its_input(project):
    recovery = {"on_nan": "rollback", "snapshot_every": 1, "retry_on": ["ConnectionError", "Flaky"]}
    params = {"fits": True, "poison": [119], "flaky": [35, 65]}
    run = project("poisoned", params=params, steps=None, workers={"count": 1}, recovery=recovery)
    log = run.run()
    assert ") raised ConnectionResetError: the peer hung up. Recovering" in log
    assert "Resumed at step 3 from memory" in log and "Resumed at step 6 from memory" in log
    assert (log.count("110, 111, 112"), is_finite(run)) == (2, True)
    assert np.isfinite(run.notes("end")[0]["history"]["loss"]).tolist() == [True, True]
    report = cli.as_json("report", run.url, "--html", run.out / "page.html")
    assert [report[kind] for kind in ("rollbacks", "retries", "failures")] == [2, 2, 0]
    page = (run.out / "page.html").read_text()
    assert (page.count('<line class="rollback"'), page.count('<line class="retry"')) == (2, 2)


@pytest.mark.soak
@pytest.mark.parametrize("fits", [False, True])
def test_what_a_rollback_ends_with_does_not_depend_on_when_it_noticed(tmp_path, cluster, fits):
    endings = []
    for snapshots, orders in ((1, {}), ("never", {5: ["die", 1], 9: ["die", 0]}), ("auto", {7: ["die", 0]})):
        recovery = {"on_nan": "rollback", "snapshot_every": snapshots}
        params = {"fits": fits, "poison": [75], "width": 200_000}
        run = Project(
            tmp_path / str(snapshots), "poisoned", cluster.address, params=params, steps=22, recovery=recovery
        )
        run.order(orders)
        run.run()
        assert is_finite(run)
        endings.append(run.ending())
    assert endings[0] == endings[1] == endings[2]


@pytest.mark.soak
def test_a_rollback_gives_up_and_continue_trains_on(project):
    recovery = {"on_nan": "rollback", "max_restarts": 2, "snapshot_every": 1}
    run = project("poisoned", params={"poison": list(range(30, 120))}, workers={"count": 1}, recovery=recovery)
    assert "giving up after step 3, after 2 restarts with no progress" in run.run(code=1)
    assert (run.checkpoints()[-1].step, is_finite(run)) == (3, True)
    assert "Finished at step 30" in run.run("recovery.on_nan=continue")
    assert not is_finite(run)
    assert "holds NaN before the loop has begun" in run.run("steps=31", "recovery.on_nan=stop", code=1)
