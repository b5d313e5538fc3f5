"""The GPT-2 example loses a worker twice, under Shardpoint and then under Ray Train. It also shrinks and grows."""

import contextlib
import functools
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.clusters import command, notes
from benchmarks.table import Targets, show, spread
from tests.support.cli import COMMAND
from tests.support.runs import descendants, end_all
from tests.support.servers import ROOT, wait_until

SAVE_EVERY = 10  # steps
_KILLS = 2
_CALM_SECONDS = 35  # of training before each kill, at the least
_PROGRAM = "benchmarks.gpt2_programs:under_shardpoint"


def _steps(out: str, after: float = 0) -> list[dict[str, Any]]:
    return [note for note in notes(out) if note["rank"] == 0 and note["time"] > after]


def newcomers_steps(out: str, victim: dict[str, Any]) -> list[dict[str, Any]]:
    later = (note for note in notes(out) if note["time"] > victim["time"])
    return [note for note in later if note["rank"] == victim["rank"] and note["pid"] != victim["pid"]]


def _standbys(out: str) -> list[dict[str, Any]]:
    """Gives the event of each that has got ready."""
    lines = (line for path in Path(out).glob("run/events/*.jsonl") for line in path.read_text().splitlines())
    found = (event for event in map(json.loads, lines) if event["kind"] == "standby")
    return list({event["time"]: event for event in found}.values())


def _wait_for_standbys(out: str, count: int) -> None:
    def are_ready() -> bool:
        time.sleep(1)
        with contextlib.suppress(FileNotFoundError):  # the run merges its event files
            return len(_standbys(out)) >= count
        return False

    wait_until(are_ready, "the standbys", 900)


@contextlib.contextmanager
def _training(arguments: list[Any], out: str, **environment: str) -> Iterator[float]:
    """Gives the seconds of its cold start."""
    began, environment = time.time(), {**os.environ, **environment}
    with (
        open(f"{out}/log", "w") as log,
        subprocess.Popen(arguments, stdout=log, stderr=log, cwd=ROOT, env=environment) as process,
    ):
        try:
            wait_until(lambda: _steps(out) or "Traceback" in Path(log.name).read_text(), "the first step", 240)
            assert _steps(out), Path(log.name).read_text()[-3000:]
            yield _steps(out)[0]["time"] - began
            process.terminate()
            wait_until(lambda: process.poll() is not None or arguments[0] != COMMAND, "the run to save")
        finally:
            end_all(descendants(process.pid))


def _into_a_step(out: str) -> None:
    wait_until(functools.partial(_steps, out, time.time()), "a step")
    time.sleep(0.5)


def _under_fire(arguments: list[Any], out: str) -> dict[str, Any]:
    recoveries, redone = [], []
    with _training(arguments, out) as cold:
        for number in range(_KILLS):
            time.sleep(_CALM_SECONDS)
            _wait_for_standbys(out, 2 + number if arguments[0] == COMMAND else 0)
            _into_a_step(out)
            last, victim = _steps(out)[-1], next(n for n in reversed(notes(out)) if n["rank"] == number % 2)
            os.kill(victim["pid"], signal.SIGKILL)
            killed = time.time()
            first = wait_until(functools.partial(newcomers_steps, out, victim), "a recovery", 240)[0]
            recoveries.append(first["time"] - killed)
            redone.append(last["step"] + 1 - first["step"])
    return {"cold": cold, "recovery": recoveries, "redone": redone}


def _show_report(out: str) -> None:
    print(subprocess.check_output([COMMAND, "report", f"{out}/run"], text=True).rpartition("\n\n")[2], flush=True)


def gpt2(targets: Targets) -> None:
    with tempfile.TemporaryDirectory() as out:
        settings = {"workers": {"count": 2}, "checkpoint": {"url": f"{out}/run", "every": SAVE_EVERY}}
        ours, standbys = _under_fire(command(out, _PROGRAM, {}, **settings), out), _standbys(out)
        _show_report(out)
    with tempfile.TemporaryDirectory() as out:
        peer = [ROOT / ".venv-bench/bin/python", "-m", "benchmarks.ray_train", out, str(SAVE_EVERY), "gpt2"]
        theirs = _under_fire(peer, out)
    show(
        [f"GPT-2, {_KILLS} kills", "Cold start, s", "Kill to next step, s", "Steps done again, at most"],
        *(
            [name, f"{one['cold']:.1f}", spread(one["recovery"]), str(max(one["redone"]))]
            for name, one in (("Shardpoint", ours), ("Ray Train", theirs))
        ),
    )
    seconds, megabytes = [one["seconds"] for one in standbys], [one["memory"] / 1e6 for one in standbys]
    show(
        ["A traced standby", "Seconds until it is ready", "MB"], ["beside training", spread(seconds), spread(megabytes)]
    )
    recovery = median(ours["recovery"])
    targets.add("GPT-2: kill to next step, over its cold start", recovery / ours["cold"], 0.12)
    targets.add("GPT-2: kill to next step, over Ray Train's", recovery / median(theirs["recovery"]), 0.15)
    targets.add("GPT-2: steps done again, with `snapshot_every: auto`", max(ours["redone"]), 1)


def resizing(targets: Targets) -> None:
    """One of three nodes is killed, and later another is added. Each time counts until the next step has ended."""
    from ray.cluster_utils import Cluster

    def first_step_on(workers: int, after: float) -> dict[str, Any]:
        found = wait_until(lambda: [one for one in _steps(out, after) if one["workers"] == workers], "a resize", 900)
        return dict(found[0])

    cluster = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False})
    with tempfile.TemporaryDirectory() as out, contextlib.ExitStack() as stack:
        stack.callback(cluster.shutdown)
        settings = {"workers": {"count": {"min": 2, "max": 3}}, "checkpoint": {"url": f"{out}/run", "every": "1h"}}
        arguments = command(out, _PROGRAM, {}, recovery={"standby": False}, **settings)
        nodes = [cluster.add_node(num_cpus=1) for _ in range(3)]
        with _training(arguments, out, RAY_ADDRESS=cluster.address) as cold:
            time.sleep(10)
            _into_a_step(out)
            killed = time.time()
            cluster.remove_node(nodes[1], allow_graceful=False)
            shrinking = first_step_on(2, killed)["time"] - killed
            time.sleep(10)
            added = time.time()
            cluster.add_node(num_cpus=1)
            joined = first_step_on(3, added)["time"]
            growing = joined - [one for one in _steps(out) if one["workers"] == 2][-1]["time"]
        _show_report(out)
    figures = (f"{one:.1f}" for one in (cold, shrinking, growing, joined - added))
    show(
        ["GPT-2, seconds", "Cold start", "Shrinking", "Growing", "From the new node to its first step"],
        ["on 3 workers", *figures],
    )
    targets.add("GPT-2: standing still to shrink, over its cold start", shrinking / cold, 0.25)
    targets.add("GPT-2: standing still to grow, over its cold start", growing / cold, 0.25)
