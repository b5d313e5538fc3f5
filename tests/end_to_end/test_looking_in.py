"""`stacks`, `logs`, stragglers, `run --debug` and `drill`, on real processes."""

import re
import subprocess
import sys

import pytest

from tests.programs.looked_into import debugged
from tests.support import cli
from tests.support.alone import train
from tests.support.runs import Project
from tests.support.servers import ROOT

TOKEN = "hunter2-hunter2"


def test_a_slow_worker_that_sticks_and_then_crashes_is_named_each_time(project):
    run = project("troubled", job={"env_vars": {"MY_TOKEN": TOKEN}}, checkpoint={"every": "auto"})
    run.order({20: ["pause", 1]})
    with run.running():
        run.reaches(20)
        with subprocess.Popen(
            [cli.COMMAND, "logs", run.url, "--follow"], stdout=subprocess.PIPE, text=True
        ) as follower:
            stacks = cli.shardpoint("stacks", run.url).stdout
            run.says("The others wait for worker 1")
            status = cli.as_json("status", run.url)
            run.release(20)
            log, followed = run.exits(), follower.communicate(timeout=60)[0]
    assert re.match(r"The others wait for worker 1\. Worker 1 on .* is in obey at .*notes.py:\d+: (while|time)", stacks)
    assert re.search(
        r"(?s)Worker 1, .*wait_for_labels at.*troubled at.*Worker 0, .*step\(\).*inside quick_execute", stacks
    )
    assert re.search(r"step 21 has taken \d+ s so far.* is in obey at .*notes.py:\d+: (while|time)", log)
    assert status["straggler"]["worker"] == 1 and status["input_share"] == 0
    assert followed == cli.shardpoint("logs", run.url).stdout and TOKEN not in followed
    for line in ("[worker 0] my token is ***", "[worker 0] the total is 6", "[coordinator] Finished at step 30"):
        assert line in followed
    of_one = cli.shardpoint("logs", run.url, "--worker", 1).stdout
    assert re.search(r"(?s)the last words.*Segmentation fault.*in troubled", of_one) and "[worker 0]" not in of_one
    report = cli.shardpoint("report", run.url).stdout
    assert re.search(r"worker 1 on .* is slower than the others", report) and "auto has chosen an interval" in report


@pytest.mark.soak
def test_a_worker_that_holds_its_interpreter_is_found_too(project):
    """It cannot send the reports of its last few steps either, so the number of the step may be too low."""
    settings = {"params": {"holds_interpreter": True}, "recovery": {"hang_timeout": "20s"}}
    log = project("troubled", job={"env_vars": {"MY_TOKEN": TOKEN}}, **settings).run()
    assert re.search(r"step \d+ has taken .* wait for worker 1.* is in backtrack at", log)


def test_debugging_stops_at_a_breakpoint_under_a_profiler_and_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)  # which ray.init sets, in other tests of this process
    run = Project(tmp_path, "debugged", steps=4, params={"stops": True}, job={"env_vars": {"MY_TOKEN": TOKEN}})
    train(lambda one: debugged(one, run.out), run.url, steps=2, replicas=2)
    files = sorted((*run.out.rglob("*"), *(tmp_path / "run").rglob("*")))
    before = [path.stat().st_mtime_ns for path in files]
    command = [sys.executable, "-m", "cProfile", "-o", tmp_path / "profile", cli.COMMAND, "run", run.config, "--debug"]
    typed = (
        "p 'stopped', __import__('ray').is_initialized()\n!print('it is', __import__('os').environ['MY_TOKEN'])\nc\nc\n"
    )
    printed = subprocess.run(command, input=typed, capture_output=True, text=True, check=True, cwd=run.folder).stdout
    assert "from step 2 of" in printed and "('stopped', False)" in printed and "step 4/4" in printed
    assert "it is ***" in printed and printed.count("(Pdb)") == 4 and (tmp_path / "profile").stat().st_size
    assert files == sorted((*run.out.rglob("*"), *(tmp_path / "run").rglob("*")))
    assert before == [path.stat().st_mtime_ns for path in files]


@pytest.mark.soak
@pytest.mark.parametrize(("fault", "code", "finding"), [("", 0, "same result"), ("scaled", 3, "After the resize")])
def test_a_drill_on_a_shared_cluster_leaves_nothing(project, tmp_path, fault, code, finding):
    run = project("drilled", steps=10**6, params={"fault": fault})
    assert finding in run.run(command=["drill"], code=code)
    assert not list(tmp_path.glob("run*")) and not (run.out / "model").exists()


@pytest.mark.soak
@pytest.mark.parametrize("name", sorted(path.name for path in (ROOT / "configs").glob("*.yaml")))
def test_each_shipped_config_passes_its_drill(tmp_path, name):
    bases = {"lm-finetune.yaml": "lm.yaml", "ranking-day-2.yaml": "ranking.yaml"}
    clicks = [f"--set=params.clicks={tmp_path}/clicks"] * name.startswith("ranking")
    if base := bases.get(name):
        cli.shardpoint(
            "run", ROOT / "configs" / base, f"--set=checkpoint.url={tmp_path}/base", "--set=steps=3", *clicks, cwd=ROOT
        )
    start = [f"--set=init_from.url={tmp_path}/base"] * bool(base)
    printed = subprocess.check_output(
        [cli.COMMAND, "drill", ROOT / "configs" / name, *start, *clicks], cwd=ROOT, text=True
    )
    assert "resumes to the same result" in printed
