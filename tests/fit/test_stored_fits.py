"""Runs of run.fit that earlier releases have stored go on as if they had never stopped."""

import shutil

import numpy as np
import pytest

import shardpoint
from tests.programs.setbacks import poisoned
from tests.programs.stored import stored_fit, stored_frozen
from tests.support.alone import train
from tests.support.servers import ROOT


@pytest.mark.parametrize(("name", "calls", "steps"), [("format-1-fit", 1, 18), ("format-1-calls", 2, None)])
def test_a_stored_fit_ends_as_an_uninterrupted_one(tmp_path, name, calls, steps):
    def function(run):
        endings.append((stored_fit(run, calls), run.resumed))

    endings = []
    shutil.copytree(ROOT / "tests/stored" / name, tmp_path / "stored")
    for url in ("stored", "whole"):
        train(function, tmp_path / url, steps)
    (found, was_resumed), (expected, _) = endings
    assert was_resumed
    assert found == [{key: pytest.approx(values, rel=1e-5) for key, values in one.items()} for one in expected]
    assert len(set(found[-1]["learning_rate"])) > 1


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
