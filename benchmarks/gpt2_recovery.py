"""The GPT-2 example loses a worker twice, under Shardpoint and then under Ray Train."""

import functools
import os
import signal
import subprocess
import tempfile
import time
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
_CALM_SECONDS = 35  # of training before each kill, in which the standbys do their imports


def _steps(out: str, after: float = 0, but: int = 0) -> list[dict[str, Any]]:
    return [note for note in notes(out) if note["rank"] == 0 and note["time"] > after and note["pid"] != but]


def _under_fire(arguments: list[Any], out: str) -> dict[str, Any]:
    began, recoveries, redone = time.time(), [], []
    with open(f"{out}/log", "w") as log, subprocess.Popen(arguments, stdout=log, stderr=log, cwd=ROOT) as process:
        try:
            wait_until(lambda: _steps(out) or "Traceback" in Path(log.name).read_text(), "the first step", 240)
            assert _steps(out), Path(log.name).read_text()[-3000:]
            cold = _steps(out)[0]["time"] - began
            for number in range(_KILLS):
                time.sleep(_CALM_SECONDS)
                wait_until(functools.partial(_steps, out, time.time()), "a step")
                time.sleep(0.5)  # into the next
                last, victim = _steps(out)[-1], next(n for n in reversed(notes(out)) if n["rank"] == number % 2)
                os.kill(victim["pid"], signal.SIGKILL)
                killed = time.time()
                first = wait_until(functools.partial(_steps, out, killed, last["pid"]), "a recovery", 240)[0]
                recoveries.append(first["time"] - killed)
                redone.append(last["step"] + 1 - first["step"])
            process.terminate()
            wait_until(lambda: process.poll() is not None or arguments[0] != COMMAND, "the run to save")
        finally:
            end_all(descendants(process.pid))
    return {"cold": cold, "recovery": recoveries, "redone": redone}


def gpt2(targets: Targets) -> None:
    with tempfile.TemporaryDirectory() as out:
        settings = {"workers": {"count": 2}, "checkpoint": {"url": f"{out}/run", "every": SAVE_EVERY}}
        ours = _under_fire(command(out, "benchmarks.gpt2_programs:under_shardpoint", {}, **settings), out)
        print(
            subprocess.check_output([COMMAND, "report", f"{out}/run"], text=True).rpartition("\n\n")[2],
            ours,
            flush=True,
        )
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
    recovery = median(ours["recovery"])
    targets.add("GPT-2: kill to next step, over its cold start", recovery / ours["cold"], 0.3)
    targets.add("GPT-2: kill to next step, over Ray Train's", recovery / median(theirs["recovery"]), 0.35)
    targets.add("GPT-2: steps done again, with `snapshot_every: auto`", max(ours["redone"]), 1)
