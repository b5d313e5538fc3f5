"""The manual's samples run, and its references are complete."""

import contextlib
import re
import sqlite3

import pytest

import shardpoint
from benchmarks import chart
from shardpoint_orchestrator.config.file import _sections
from shardpoint_orchestrator.config.keys import Config
from tests.support import cli
from tests.support.servers import ROOT
from tests.support.tensorflow import tf


def page(name):
    return (ROOT / "docs" / name).read_text()


def samples(name, language):
    return re.findall(rf"```{language}\n(.*?)```", page(name), re.DOTALL)


@pytest.mark.parametrize("name", ["api.md", "from-checkpoint-manager.md"])
def test_a_script_runs_and_runs_again(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (sample,) = samples(name, "python")
    for _ in range(2):
        exec(sample, {})
    assert shardpoint.checkpoints(*tmp_path.glob("runs/*"))


def test_the_tutorials_own_script(tmp_path):
    (tmp_path / "mine.py").write_text(samples("tutorial.md", "python")[0])
    (tmp_path / "mine.yaml").write_text(samples("tutorial.md", "yaml")[0])
    assert (
        "Finished at step 50" in cli.shardpoint("run", "mine.yaml", "--set=recovery.standby=off", cwd=tmp_path).stdout
    )
    assert "val_loss" in cli.as_json("inspect", f"{tmp_path}/mine.yaml@best")["metrics"]
    model = tf.saved_model.load(tmp_path / "runs/model")
    assert model(tf.zeros((1, 8))).shape == (1, 1)


LOSSES = """
import os, pathlib, shardpoint

def losses(run):
    run.track(state=shardpoint.State())
    for step in run.steps():
        if step == 2 and not run.resumed:
            os.kill(os.getpid(), 9)
        run.log(loss=1 / (step + 1))
        yield 1 / (step + 1)
"""


@pytest.mark.parametrize("tracker", ["mlflow", pytest.param("wandb", marks=pytest.mark.soak)])
def test_a_tracker_gets_one_run_across_a_recovery(tmp_path, monkeypatch, capsys, tracker):
    """The manual's sample of `launch` starts it."""
    recipes = samples("operating.md", "python")
    (tmp_path / "mine.py").write_text(next(one for one in recipes if f"import {tracker}" in one) + LOSSES)
    (tmp_path / "run.yaml").write_text("{train: mine:train, checkpoint: {url: run, every: 1}}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    exec(recipes[-1], {})
    printed = capsys.readouterr().out
    assert "Resumed at step" in printed and "finished 5 {'loss': 0.2}" in printed
    if tracker == "wandb":
        folders = list(tmp_path.glob("wandb/offline-run-*"))
        assert len(folders) == 2 and len({folder.name.rpartition("-")[2] for folder in folders}) == 1
    else:
        with contextlib.closing(sqlite3.connect(tmp_path / "mlflow.db")) as database:
            assert database.execute("select status from runs").fetchall() == [("FINISHED",)]
            assert database.execute("select count(distinct step) from metrics").fetchall() == [(5,)]


def test_every_key_and_name_is_in_the_reference():
    sections = _sections(Config)
    keys = [
        (*section, name) for section, names in sections.items() for name in names if (*section, name) not in sections
    ]
    assert [
        key
        for key in keys
        if ".".join(key[:3] if key[:2] != ("workers", "count") else key[:2]) not in page("config.md")
    ] == []
    names = [*shardpoint.__all__, *(name for name in vars(shardpoint.Run) if name[0] != "_")]
    assert [name for name in names if not re.search(rf"`(shardpoint\.)?{name}\b", page("api.md"))] == []


def test_the_chart_shows_the_tables_figures():
    assert page("speed.svg") == chart.draw(chart.read(page("performance.md"))), "run python -m benchmarks.chart"


def test_links_lead_somewhere():
    for path in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", path.read_text()):
            assert (path.parent / target).exists(), (path.name, target)
