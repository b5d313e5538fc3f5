"""The speed benchmarks that need real workers."""

import contextlib
import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from benchmarks.table import Targets, show
from tests.support.cli import COMMAND
from tests.support.servers import ROOT, Bucket, minio_server


def command(out: str, function: str, params: dict[str, Any], **config: Any) -> list[str]:
    values = {
        "train": function if ":" in function else f"benchmarks.programs:{function}",
        "params": {"out": out, **params},
        **config,
    }
    Path(out, "run.yaml").write_text(json.dumps(values))
    os.environ["PYTHONPATH"] = str(ROOT)
    return [COMMAND, "run", f"{out}/run.yaml"]


def notes(out: str) -> list[dict[str, Any]]:
    path = Path(out, "notes.jsonl")
    return [json.loads(line) for line in path.read_text().splitlines(True) if line[-1] == "\n"] if path.exists() else []


def _alternating_steps(workers: int) -> tuple[list[float], list[float]]:
    """A step's mean seconds in each block without saving, and in each with."""
    block, pairs = 10, 80
    with tempfile.TemporaryDirectory() as out:
        settings = {
            "steps": 2 * block * (pairs + 2) + 1,
            "workers": {"count": workers},
            "checkpoint": {"url": f"{out}/run", "every": "1h"},
            "recovery": {"snapshot_every": 1, "standby": False},
        }
        subprocess.run(command(out, "alternating", {"block": block}, **settings), check=True, stdout=subprocess.DEVNULL)
        steps = [(end - start) / block for start, end in pairwise(notes(out)[0]["marks"][4 * block :: block])]
    return steps[::2], steps[1::2]


def loop(targets: Targets) -> None:
    rows = [["The example's step, mean ms", "With neither", "With both", "Standard error of the difference"]]
    for workers, name in ((2, "2 workers"), (1, "1 worker")):
        neither, both = _alternating_steps(workers)
        error = stdev(on - off for on, off in zip(both, neither, strict=True)) / len(both) ** 0.5
        rows.append([name, *(f"{1000 * seconds:.1f}" for seconds in (fmean(neither), fmean(both), error))])
        targets.add(f"The example's loop on {name} with both, over neither", fmean(both) / fmean(neither), 1.03)
    show(*rows)


@contextlib.contextmanager
def _resuming(megabytes: int, sharded: bool, counts: list[int]) -> Iterator[list[list[dict[str, Any]]]]:
    """Gives each worker's figures, for each count in turn."""
    with tempfile.TemporaryDirectory() as out, minio_server(f"{out}/minio") as endpoint:
        bucket = Bucket.create(endpoint, "bench")
        settings = {
            "checkpoint": {"url": bucket.url, "storage_options": bucket.options},
            "recovery": {"snapshot_every": "never", "standby": False},
        }
        for step, count in enumerate(counts, 1):
            arguments = command(
                out,
                "moving",
                {"megabytes": megabytes, "sharded": sharded},
                steps=step,
                workers={"count": count},
                **settings,
            )
            subprocess.run(arguments, check=True, stdout=subprocess.DEVNULL)
        yield [[note for note in notes(out) if note["step"] == step] for step in range(1, len(counts) + 1)]


def shares(targets: Targets) -> None:
    with _resuming(500, False, [1, 4]) as ((alone,), four):
        targets.add(
            "Bytes that one of 4 workers copies and writes, over a lone one's",
            max(n["written"] for n in four) / alone["written"],
            0.2525,
        )
        targets.add("Bytes that 4 workers read from S3, over the state", sum(n["read"] for n in four) / 500e6, 1.1)


def table(targets: Targets) -> None:
    with _resuming(1000, True, [3, 5]) as (_, five):
        targets.add(
            "A 1 GB table from 3 workers to 5: bytes that one reads, over its share",
            max(n["read"] for n in five) / 200e6,
            1.1,
        )
        targets.add("Its peak memory while it builds and restores", max(n["peak"] for n in five), 1000, " MB")
