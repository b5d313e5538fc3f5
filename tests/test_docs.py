"""Every sample in the manual runs, every link leads somewhere, and the references are complete."""

import contextlib
import inspect
import os
import re
import shlex
import shutil
import sqlite3
import subprocess
import sys

import psutil
import pytest

import shardpoint
from benchmarks import chart
from shardpoint.protocol.config import Config
from shardpoint_orchestrator.config.file import ConfigFile, _sections
from tests.support import cli
from tests.support.alone import train
from tests.support.manual import PAGES, PYTHON, page, samples, write_inputs
from tests.support.runs import Project, descendants, head_node, titled
from tests.support.servers import ROOT, wait_until


@pytest.mark.parametrize("sample", PYTHON)
def test_a_sample_runs_and_resumes(tmp_path, monkeypatch, sample):
    monkeypatch.chdir(tmp_path)
    write_inputs(tmp_path)
    for steps in (1, 6):
        names = {}
        exec(sample, names)
        if "train" not in names:
            assert "model" in names or shardpoint.checkpoints("runs/own")
            continue
        train(names["train"], tmp_path / "run", steps, replicas=2, folder=str(tmp_path))
        assert shardpoint.checkpoints("run")[-1].step >= min(steps, 2)


@pytest.mark.parametrize("sample", [sample for name in PAGES for sample in samples(name, "yaml")])
def test_a_config_is_valid(tmp_path, sample):
    (tmp_path / "run.yaml").write_text(sample)
    assert ConfigFile.read(tmp_path / "run.yaml", []).resolve().train == "train:train"


def run_commands(sample, folder, environment=None):
    for line in sample.splitlines():
        program, *arguments = shlex.split(line, comments=True)
        assert program == "shardpoint"
        printed = cli.shardpoint(*arguments, cwd=folder, env=environment).stdout
    return printed


@pytest.mark.timeout(600)
def test_the_readmes_script_survives_a_kill_and_the_commands_work_on_its_run(tmp_path, bucket):
    run = Project(tmp_path)
    (run.folder / "train.py").write_text(samples("README.md", "python")[1])
    run.config.write_text(samples("README.md", "yaml")[0].replace("my-bucket", bucket.name))
    keys = {"AWS_ACCESS_KEY_ID": "key", "AWS_SECRET_ACCESS_KEY": "secret", "AWS_ENDPOINT_URL": "endpoint_url"}
    run.environment |= {name: bucket.options[option] for name, option in keys.items()}
    with run.running("recovery.standby=off") as process:
        run.says("Starting a new run")
        workers = wait_until(lambda: titled(descendants(process.pid), "Worker.collect"), "a worker's title")
        run.says("Saved step 200")
        with contextlib.suppress(psutil.NoSuchProcess):
            workers[0].kill()
        log = run.exits()
    for line in samples("README.md", "text")[0].splitlines():
        pattern = re.sub(r"laptop\\ \\\(.*?\)|my\\-bucket|(?<=from\\ )memory|\d+", ".*", re.escape(line))
        assert re.search(pattern, log), (line, log)
    report = run_commands(samples("operating.md", "sh")[0], run.folder, run.environment)
    assert "recovery (1)" in report and "In place: 1." in report
    assert "[coordinator] Recovered in" in run_commands(samples("debugging.md", "sh")[0], run.folder, run.environment)
    run_commands(samples("weights.md", "sh")[0], run.folder, run.environment)
    assert (run.folder / "weights/model.safetensors").exists()


@pytest.mark.soak
def test_the_first_commands_and_then_a_job(tmp_path):
    (tmp_path / "project").mkdir()
    assert "Finished at step 300" in run_commands(samples("README.md", "sh")[0], tmp_path / "project")
    with head_node() as cluster:
        command = samples("clusters.md", "sh")[0].strip().replace("http://head:8265", cluster.dashboard)
        printed = run_commands(f"{command} --set checkpoint.url={tmp_path}/shared", tmp_path / "project", os.environ)
    assert "Finished at step 300" in printed


@pytest.mark.soak
def test_the_rankers_two_days(tmp_path):
    for folder in ("configs", "examples"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    first, second, export = samples("tables.md", "sh")[0].splitlines()
    run_commands(first, tmp_path)
    assert len(re.findall(r"tokens kept, [\d,]+ added and 0 dropped", run_commands(second, tmp_path))) == 2
    run_commands(export, tmp_path)
    serving = re.search(r"`python (-m examples.ranking .*?)`", page("tables.md"))[1].split()
    printed = subprocess.check_output([sys.executable, *serving], cwd=tmp_path, text=True)
    assert [float(chance) > 0.5 for chance in re.findall(r": (.*)", printed)] == [False, True, False, True]


@pytest.mark.soak
@pytest.mark.parametrize(("way", "url"), [(0, "moved"), (1, "kept")])
def test_a_job_from_ray_train_moves_either_way(tmp_path, way, url):
    sample = samples("ray-train.md", "python")[way]
    start = "import ray; ray.init(num_cpus=4, include_dashboard=False)\n" * way
    (tmp_path / "job.py").write_text(start + sample)
    subprocess.run([sys.executable, "job.py"], cwd=tmp_path, check=True, timeout=280)
    head = shardpoint.checkpoints(tmp_path / "runs" / url)[-1]
    assert (head.step, head.workers) == ((12, 3)[way], 2) and head.metrics["loss"] < 0.2
    if way:
        longer = sample.replace('"epochs": 3', '"epochs": 5').replace("num_workers=2", "num_workers=3")
        (tmp_path / "job.py").write_text(start + longer)
        subprocess.run([sys.executable, "job.py"], cwd=tmp_path, check=True, timeout=280)
        fourth, fifth = shardpoint.checkpoints(tmp_path / "runs" / url)[-2:]
        assert (fifth.step, fifth.workers) == (5, 3) and fourth.metrics["loss"] < head.metrics["loss"]


def test_no_kind_of_sample_is_left_out():
    kinds = {(name, kind) for name in PAGES for kind in re.findall(r"^```(\w+)", page(name), re.MULTILINE)}
    assert {kind for _, kind in kinds} == {"python", "yaml", "sh", "text", "mermaid"}
    shells = {name: len(samples(name, "sh")) for name, kind in kinds if kind == "sh"}
    assert shells == dict.fromkeys(
        ["README.md", "clusters.md", "debugging.md", "operating.md", "tables.md", "weights.md"], 1
    )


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


@pytest.mark.soak
@pytest.mark.parametrize("tracker", ["mlflow", "wandb"])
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


def public_things():
    for name in shardpoint.__all__:
        thing = getattr(shardpoint, name)
        yield name, thing
        if thing in (shardpoint.Run, shardpoint.Checkpointer):
            yield from ((f"{name}.{own}", one) for own, one in vars(thing).items() if own[0] != "_")


def test_each_public_name_has_a_docstring_with_its_arguments():
    for name, thing in public_things():
        assert thing.__doc__, name
        if callable(thing) and name not in ("Run", "LazyAdam") and not name.endswith("Error"):
            arguments = inspect.signature(thing.__init__ if inspect.isclass(thing) else thing).parameters
            assert [one for one in arguments if one != "self" and not re.search(rf"\b{one}\b", thing.__doc__)] == []


def test_links_and_paths_lead_somewhere():
    for name, path in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page(name)):
            linked = path.parent / target if target else path
            assert linked.exists(), (name, target)
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in ["", *(re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings)], anchor
        for named in re.findall(r"`((?:shardpoint|orchestrator|tests|configs|examples|deploy)/[\w/.-]*)`", page(name)):
            assert (ROOT / named).exists(), (name, named)


def test_the_manual_stays_short():
    assert sum(len(page(name).split()) for name in PAGES) < 20_500
