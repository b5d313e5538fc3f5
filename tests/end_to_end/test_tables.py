"""Snapshots and checkpoints of changed rows, on real workers."""

import numpy as np
import pytest

import shardpoint
from tests.support.runs import Project
from tests.support.tensorflow import tf


def stored_tables(run):
    return {key: one[...] for key, one in shardpoint.open_checkpoint(run.url).items() if one.shape == (80_000, 32)}


@pytest.mark.soak
@pytest.mark.parametrize("is_sharded", [True, False])
def test_a_kill_changes_nothing_with_or_without_the_setting(tmp_path, cluster, is_sharded):
    def trained(name, orders, **checkpoint):
        config = {"checkpoint": checkpoint, "recovery": {"snapshot_every": 1}, "params": {"is_sharded": is_sharded}}
        run = Project(tmp_path / name, "tables:large_table", cluster.address, **config)
        run.order(orders)
        run.run()
        return run

    plain, changed = trained("plain", {17: ["die", 1]}), trained("changed", {13: ["die", 0]}, changed_rows=True)
    undisturbed = trained("undisturbed", {})
    assert plain.ending() == changed.ending() == undisturbed.ending()
    assert (undisturbed.log.count("checkpoint.changed_rows"), changed.log.count("checkpoint.changed_rows")) == (1, 0)
    assert "from memory" in plain.log and "from memory" in changed.log
    found = stored_tables(changed)
    assert len(found) == 2
    for key, values in found.items():
        np.testing.assert_array_equal(tf.train.load_variable(plain.checkpoints()[-1].prefix, key), values)
        with pytest.raises(tf.errors.NotFoundError):
            tf.train.load_variable(changed.checkpoints()[-1].prefix, key)
