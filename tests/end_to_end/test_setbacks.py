"""Weights that turn NaN, and exceptions that are worth another try."""

import numpy as np
import pytest

from tests.support import cli
from tests.support.runs import is_finite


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
        assert "Resumed at step 4 " in run.exits()
    assert run.checkpoints()[-1].step < 7
    log = run.run("steps=12", "params.poison=[75, 1]", "recovery.on_nan=stop", "workers.count=1", code=1)
    assert "before step 8, as it led to NaN or infinity: the examples with the indices 70, 71, 72" in log
    assert ("after step 12" in log, run.checkpoints()[-1].step, is_finite(run)) == (True, 8, True)
    assert run.examples()[:11] == np.delete(np.arange(120).reshape(12, 10), 7, axis=0).tolist()
    assert [cli.as_json("report", run.config)[kind] for kind in ("rollbacks", "retries", "failures")] == [1, 0, 0]
