"""A model of 100 million parameters with Adam on real workers, with its slots sharded and whole."""

import subprocess
import tempfile
from statistics import median
from typing import Any

from benchmarks.clusters import command, notes
from benchmarks.table import Targets, show, spread


def _run(out: str, function: str, workers: int, steps: int, **params: Any) -> list[dict[str, Any]]:
    """Gives each worker's figures. It resumes what an earlier call has left in the folder."""
    settings = {"checkpoint": {"url": f"{out}/run"}, "recovery": {"snapshot_every": "never", "standby": False}}
    arguments = command(out, function, params, steps=steps, workers={"count": workers}, **settings)
    subprocess.run(arguments, check=True, stdout=subprocess.DEVNULL)
    return notes(out)[-workers:]


def _read_over_held(figures: list[dict[str, Any]]) -> float:
    """Of the sharded bytes alone. From a disk, every worker also reads all replicated ones."""
    return max((one["read"] - one["replicated"]) / one["sharded"] for one in figures)


def sharding(targets: Targets) -> None:
    with tempfile.TemporaryDirectory() as out:
        whole = _run(out, "large_model", 4, 9, shard=False)
    with tempfile.TemporaryDirectory() as out:
        sharded = _run(out, "large_model", 4, 9, shard=True)
        on_three = _run(out, "large_model", 3, 10, shard=True)
    moves = {}
    for before, after in ((1, 1), (0, 1)):
        with tempfile.TemporaryDirectory() as out:
            _run(out, "large_variable", 4, 1, axis=before)
            moves[before, after] = _read_over_held(_run(out, "large_variable", 3, 2, axis=after))

    def most(figures: list[dict[str, Any]], name: str) -> float:
        return float(max(one[name] for one in figures))

    slots = most(whole, "slots")
    show(
        ["100 million parameters on 4 workers", "A worker's slots, MB", "Its peak memory, MB", "A step, s"],
        *(
            [name, f"{most(one, 'slots') / 1e6:.0f}", f"{most(one, 'peak'):.0f}", spread(one[0]["seconds"][2:])]
            for name, one in (("Whole optimizer", whole), ("Sharded optimizer", sharded))
        ),
    )
    print(f"\nFrom 4 workers to 3 and to another axis, a worker reads {moves[0, 1]:.2f} times what it then holds.")
    targets.add("A worker's slots on 4 workers, over the unsharded size", most(sharded, "slots") / slots, 0.26)
    saved = (most(whole, "peak") - most(sharded, "peak")) * 1e6
    targets.add("Peak memory that sharding saves a worker, over the whole slots", saved / slots, 0.6, least=True)
    steps = [median(one[0]["seconds"][2:]) for one in (sharded, whole)]
    targets.add("A step with a sharded optimizer, over one with a whole optimizer", steps[0] / steps[1], 1.15)
    targets.add("Slots from 4 workers to 3: bytes that one reads, over its part", _read_over_held(on_three), 1.1)
    targets.add("The same for a variable that is cut along its last axis", moves[1, 1], 1.1)
