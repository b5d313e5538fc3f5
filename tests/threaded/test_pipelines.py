"""Several workers, whose pipelines would not agree by themselves."""

import numpy as np
import pytest

from tests.programs.pipelines import noted


@pytest.mark.parametrize("name", ["py_function", "PyDataset", "generator"])
def test_worker_0s_batch_counts_for_all_where_python_makes_them_differ(project, name):
    run = project("pipelines:differing", steps=6, params={"name": name})
    assert "Warning" not in run.run()
    batches = np.concatenate([one["shares"] for one in noted(run)], axis=1)
    np.testing.assert_allclose(batches - batches[:, :1], [[0, 1, 2, 3]] * 6, atol=1e-6)


@pytest.mark.parametrize("name", ["sharded in Python", "sharded and random"])
def test_data_that_the_program_has_sharded_is_refused(project, name):
    run = project("pipelines:differing", steps=6, params={"name": name})
    assert "workers 0 and 1 read different data at batch 1" in run.run(code=1)
