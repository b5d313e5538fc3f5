"""A worker is killed every 60 s, under Shardpoint and under Ray Train. Then the same for the GPT-2 example.

That also loses a node and gets another. An argument picks one part: the small model's minutes (10), gpt2 or resizing.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from threading import Barrier
from typing import Any

from benchmarks.clusters import command, notes
from benchmarks.finetuning import IS_FETCHED
from benchmarks.gpt2_recovery import gpt2, newcomers_steps, resizing
from benchmarks.table import Targets, show, spread
from tests.support.cli import COMMAND
from tests.support.offline import stay_offline
from tests.support.runs import descendants, end_all
from tests.support.servers import ROOT, wait_until

SAVE_EVERY = 37  # steps: about 10 s


def under_fire(arguments: list[Any], out: str, minutes: int, first_kill: int, both_train: Barrier) -> dict[str, Any]:
    """The clock starts once both contenders train, and the standbys have had time to start."""
    kills = []
    with open(f"{out}/log", "w") as log, subprocess.Popen(arguments, stdout=log, stderr=log, cwd=ROOT) as process:
        try:
            wait_until(lambda: notes(out), "the first step")
            both_train.wait(300)
            began = time.time()
            for minute in range(minutes):
                time.sleep(began + first_kill + 60 * minute - time.time())
                victim = next(note for note in reversed(notes(out)) if note["rank"] == minute % 2)
                os.kill(victim["pid"], signal.SIGKILL)
                kills.append((time.time(), victim))
            time.sleep(began + 60 * minutes - time.time())
            ended = time.time()
            wait_until(
                lambda: any(n["pid"] != victim["pid"] for n in notes(out)[-9:] if n["rank"] == victim["rank"]), "a step"
            )
            process.terminate()
            wait_until(lambda: process.poll() is not None or arguments[0] != COMMAND, "the run to save")
        finally:
            end_all(descendants(process.pid))
    steps = [note for note in notes(out) if note["rank"] == 0]
    recoveries, redone, retraced = [], [], set()
    for kill, victim in kills:
        last, first = [step for step in steps if step["time"] < kill][-1], newcomers_steps(out, victim)[0]
        recoveries.append(first["time"] - kill)
        redone.append(last["step"] + 1 - first["step"])
        retraced.add(first["step"])
    standing = {step["step"]: step for step in steps}.values()
    typical = median(step["seconds"] for step in steps)
    useful = [(step["time"], typical if step["step"] in retraced else step["seconds"]) for step in standing]
    share = sum(seconds for at, seconds in useful if began < at <= ended) / (ended - began)
    return {"recovery": recoveries, "redone": redone, "share": share, "useful": sum(seconds for _, seconds in useful)}


def small(targets: Targets, minutes: int) -> None:
    """Both mostly wait, so they run side by side. Their kills are 25 s apart, so that each recovers on its own."""
    with tempfile.TemporaryDirectory() as out, tempfile.TemporaryDirectory() as other, ThreadPoolExecutor(2) as pool:
        settings = {"checkpoint": {"url": f"{out}/run", "every": SAVE_EVERY}, "recovery": {"snapshot_every": 1}}
        shardpoint = command(out, "under_shardpoint", {}, steps=10**9, workers={"count": 2}, **settings)
        ray_train = [ROOT / ".venv-bench/bin/python", "-m", "benchmarks.ray_train", other, str(SAVE_EVERY)]
        both_train = Barrier(2, action=lambda: time.sleep(15))
        runs = [
            pool.submit(under_fire, *task, both_train)
            for task in ((shardpoint, out, minutes, 2), (ray_train, other, minutes, 27))
        ]
        ours, theirs = (run.result() for run in runs)
        report = json.loads(subprocess.check_output([COMMAND, "report", f"{out}/run", "--json"]))
    print(
        f"Useful seconds: {report['seconds']['useful']:.1f} by `shardpoint report`, {ours['useful']:.1f} counted here"
    )
    show(
        [
            f"{minutes} kills in {minutes} minutes",
            "Kill to next step, s",
            "Steps done again, at most",
            "Useful share of the time",
        ],
        *(
            [name, spread(r["recovery"]), str(max(r["redone"])), f"{r['share']:.1%}"]
            for name, r in (("Shardpoint", ours), ("Ray Train", theirs))
        ),
    )
    targets.add("Kill to next step, over Ray Train's", median(ours["recovery"]) / median(theirs["recovery"]), 0.09)
    targets.add("Steps done again", max(ours["redone"]), 2)
    targets.add("Share of the time that is not useful", 1 - ours["share"], 0.15)


if __name__ == "__main__":
    stay_offline()
    targets = Targets()
    if sys.argv[1:] not in (["gpt2"], ["resizing"]):
        small(targets, int(sys.argv[1]) if sys.argv[1:] else 10)
    if IS_FETCHED and sys.argv[1:] in ([], ["gpt2"]):
        gpt2(targets)
    if IS_FETCHED and sys.argv[1:] in ([], ["resizing"]):
        resizing(targets)
    show(*targets.rows)
