"""Runs of run.fit that earlier releases have stored go on as if they had never stopped."""

import shutil

import numpy as np
import pytest

import shardpoint
from tests.programs.setbacks import poisoned
from tests.programs.stored import stored_fit, stored_frozen, stored_statistics
from tests.support.alone import train
from tests.support.servers import ROOT
from tests.support.tensorflow import bits


def test_stored_calls_end_as_uninterrupted_ones(tmp_path):
    endings = []
    shutil.copytree(ROOT / "tests/stored/format-1-calls", tmp_path / "stored")
    for url in ("stored", "whole"):
        train(lambda run: endings.append((stored_fit(run, 2), run.resumed)), tmp_path / url)
    (found, was_resumed), (expected, _) = endings
    assert was_resumed
    assert found == [{key: pytest.approx(values, rel=1e-5) for key, values in one.items()} for one in expected]
    assert len(set(found[-1]["learning_rate"])) > 1


def test_a_stored_fit_whose_batches_spanned_epochs_finishes_its_epoch_and_keeps_its_callbacks(tmp_path):
    """It has read 49 examples in 7 steps, and an epoch has 20."""
    found = []
    shutil.copytree(ROOT / "tests/stored/format-1-fit", tmp_path / "stored")
    train(lambda run: found.extend([*stored_fit(run), run.epoch]), tmp_path / "stored", 18)
    history, epochs = found
    assert history["loss"][:2] == pytest.approx([0.9565777, 0.1474456])
    assert history["learning_rate"] == pytest.approx([0.1, 0.1, 0.1, 0.05, 0.05, 0.025])
    assert epochs == 6


@pytest.mark.parametrize("replicas", [2, 3])
def test_stored_statistics_seeds_and_totals_of_each_replica_become_one(tmp_path, replicas):
    def function(run):
        model = stored_statistics(run)
        assert run.resumed
        assert model.history.history["count"] == [20] * 3
        assert all(len(set(copies)) == 1 for copies in bits(model.variables))

    shutil.copytree(ROOT / "tests/stored/format-1-statistics", tmp_path / "stored")
    train(function, tmp_path / "stored", replicas=replicas)


def test_a_stored_skip_still_shortens_its_epoch(tmp_path):
    shutil.copytree(ROOT / "tests/stored/format-1-skips", tmp_path / "stored")
    (tmp_path / "orders.json").write_text("{}")
    logs = train(lambda run: poisoned(run, tmp_path, fits=True), tmp_path / "stored")
    assert (shardpoint.checkpoints(tmp_path / "stored")[-1].step, len(logs)) == (2 * 12 - 1, 23 - 9)


def test_stored_steady_files_open_and_are_reused(tmp_path):
    shutil.copytree(ROOT / "tests/stored/format-1-reuse", tmp_path / "stored")
    best = []
    for url in ("stored", "whole"):
        train(lambda run: best.append(stored_frozen(run, 4)), tmp_path / url)
    for found, expected in zip(*best, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5)
    assert [one.written < 20_000 for one in shardpoint.checkpoints(tmp_path / "stored")] == [False, False, True, True]
