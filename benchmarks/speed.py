"""Saving and restoring, beside the peers. `python -m benchmarks.speed disk s3` runs just those parts."""

import json
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks import clusters
from benchmarks.contenders import Shapes, gpt2_with_adam
from benchmarks.finetuning import finetuning
from benchmarks.fitting import fitting
from benchmarks.inputs import images, inputs
from benchmarks.large_tables import changed_rows, table_steps
from benchmarks.sharding import sharding
from benchmarks.table import Targets, show, spread
from shardpoint.format.graph import Graph, Node, write_graph
from shardpoint.format.manifest import BLOCK_BYTES, Layout, Progress
from shardpoint.plan.arrangement import arrange
from shardpoint.plan.reports import Outline, Sent, WorkerReport, assemble
from shardpoint.plan.writes import Spec, plan_files
from shardpoint.runs.commit import commit, destinations
from shardpoint.runs.retention import Retention
from shardpoint.runs.writer import Writer
from shardpoint.stores.store import open_store
from tests.support.cli import COMMAND
from tests.support.offline import stay_offline
from tests.support.servers import ROOT, Bucket, minio_server

PEERS = ROOT / ".venv-bench/bin/python"
NAMES = {
    "TensorFlowAsync": "TensorFlow, async",
    "PyTorch": "PyTorch DCP",
    "Plain": "Plain copy, write, read",
    "TensorFlowAndCopy": "TensorFlow and pyarrow",
}
KINDS = {
    "waiting": "Delay to a waiting step",
    "busy": "Delay to a busy step",
    "save": "Save",
    "restore": "Restore",
}
Results = dict[str, dict[str, list[float]]]


def measure(
    name: str, shapes: Shapes, stalls: bool = False, bucket: Bucket | None = None, repeats: int = 5, then: Any = None
) -> dict[str, list[float]]:
    python = PEERS if name in ("PyTorch", "Orbax", "TensorFlowAndCopy") else sys.executable
    with tempfile.TemporaryDirectory() as scratch:
        url, options = (f"{bucket.url}/{name}", bucket.options) if bucket else (f"{scratch}/run", {})
        task = {
            "name": name,
            "shapes": shapes,
            "url": url,
            "options": {**options, "scratch": scratch},
            "stalls": stalls,
            "repeats": repeats,
        }
        done = subprocess.run(
            [python, "-m", "benchmarks.measure"], input=json.dumps(task), capture_output=True, text=True, cwd=ROOT
        )
        if done.returncode:
            sys.exit(f"{name} failed:\n{done.stderr[-3000:]}")
        if then:
            then(url)
    return json.loads(done.stdout.splitlines()[-1])


def compare(title: str, results: Results) -> None:
    kinds = [kind for kind in KINDS if kind in results["Shardpoint"]]
    rows = ([NAMES.get(name, name), *(spread(result[kind]) for kind in kinds)] for name, result in results.items())
    show([f"{title}, in seconds", *(KINDS[kind] for kind in kinds)], *rows)


def ratio(results: Results, kind: str, among: str = "") -> float:
    """To the best peer."""
    peers = [name for name in results if name not in ("Shardpoint", "Plain") and name.startswith(among)]
    return median(results["Shardpoint"][kind]) / min(median(results[name][kind]) for name in peers)


def disk(targets: Targets) -> None:
    def tools(url: str) -> None:
        peak = "import resource as r, subprocess as s, sys; s.check_call(sys.argv[1:]); print(r.getrusage(-1)[2])"
        for command in ("list", "inspect", "verify"):
            began = time.perf_counter()
            printed = subprocess.check_output([sys.executable, "-c", peak, COMMAND, command, url])
            if command == "verify":
                targets.add("`verify`, peak memory", int(printed.split()[-1]) / 1000, 300, " MB")
            else:
                targets.add(f"`{command}`", time.perf_counter() - began, 1, " s")

    peers = ["TensorFlow", "TensorFlowAsync", *(["PyTorch", "Orbax"] if PEERS.exists() else []), "Plain"]
    results = {"Shardpoint": measure("Shardpoint", gpt2_with_adam(), stalls=True, then=tools)}
    results |= {name: measure(name, gpt2_with_adam(), stalls=True) for name in peers}
    compare("1.5 GB on disk", results)
    best = min((results[name]["save"] for name in peers[:-1]), key=median)
    targets.add("Delay to a waiting step, over the best peer's", ratio(results, "waiting"), 0.2)
    targets.add("Delay to a busy step, over the best peer's", ratio(results, "busy"), 1.3)
    targets.add("Save to disk, over TensorFlow's", ratio(results, "save", "TensorFlow"), 1)
    targets.add("Save to disk, over the best peer's", ratio(results, "save"), max(best) / median(best))
    targets.add("Restore from disk, over TensorFlow's", ratio(results, "restore", "TensorFlow"), 1)
    targets.add("Restore from disk, over the best peer's", ratio(results, "restore"), 0.6)
    targets.add("Memory for saving, above the state", results["Shardpoint"]["save memory"][0], 1493 + 200, " MB")
    targets.add("Memory for restoring, above the state", results["Shardpoint"]["restore memory"][0], 400, " MB")


def s3(targets: Targets) -> None:
    with tempfile.TemporaryDirectory() as folder, minio_server(folder) as endpoint:
        bucket = Bucket.create(endpoint, "bench")
        results = {
            name: measure(name, gpt2_with_adam(), bucket=bucket)
            for name in ["Shardpoint", *["TensorFlowAndCopy"] * PEERS.exists()]
        }
    compare("1.5 GB in MinIO", results)
    for kind in ("save", "restore") if PEERS.exists() else ():
        targets.add(f"{KINDS[kind]} with MinIO, over TensorFlow's with a copy", ratio(results, kind), 0.8)


def small(targets: Targets) -> None:
    results = {name: measure(name, [(256,)] * 10_000) for name in ("Shardpoint", "TensorFlow")}
    compare("10,000 variables of 1 kB", results)
    for kind in ("save", "restore"):
        targets.add(f"{KINDS[kind]} of 10,000 variables, over TensorFlow's", ratio(results, kind), 0.3)


def growth(targets: Targets) -> None:
    states = [gpt2_with_adam(4, 16_000), gpt2_with_adam(53)]
    sizes = [4e-9 * sum(np.prod(shape) for shape in shapes) for shapes in states]
    results = [measure("Shardpoint", shapes) for shapes in states]
    show(
        ["Shardpoint, in seconds", "Save", "Restore"],
        *([f"{size:.1f} GB", spread(r["save"]), spread(r["restore"])] for size, r in zip(sizes, results, strict=True)),
    )
    for kind in ("save", "restore"):
        least, most = (median(result[kind]) / size for result, size in zip(results, sizes, strict=True))
        targets.add(f"{KINDS[kind]} time a byte at 5 GB, over that at 0.5 GB", most / least, 1.2)


def planning(targets: Targets) -> None:
    """The coordinator's part of a save of 1 TB, with the real planner and no tensor bytes."""
    specs = [Spec(f"layer/{number}/.ATTRIBUTES/VARIABLE_VALUE", "float32", (12_208, 4096)) for number in range(5000)]
    outline, shares = Outline(*write_graph(Graph([Node()], 1)), {spec.key: spec.key for spec in specs}, []), []
    for rank in range(1000):
        arranged = arrange({rank: plan_files(specs, rank, 1000)})
        checksums = [(0, bytes(4 * ((item.piece.size - 1) // BLOCK_BYTES))) for item in arranged.items]
        layout = Layout(workers=1000, devices=1)
        shares.append(WorkerReport(Progress(step=1), layout, 0, outline, arranged.files, arranged.items, checksums))

    def coordinate() -> float:
        with tempfile.TemporaryDirectory() as url:
            writer = Writer(open_store(url), Retention())
            writer.claim()
            began = time.perf_counter()
            assembly, folder = assemble(shares), writer.begin(1)
            destinations(assembly, folder, len(shares))
            commit(writer, folder, assembly, {}, Sent())
            return time.perf_counter() - began

    targets.add("Planning and committing for 1,000 workers", median(coordinate() for _ in range(5)), 2, " s")
    tracemalloc.start()
    coordinate()
    targets.add("Its memory", tracemalloc.get_traced_memory()[1] / 1e6, 1000, " MB")
    tracemalloc.stop()


PARTS = {
    part.__name__: part
    for part in (
        disk,
        s3,
        small,
        growth,
        planning,
        clusters.loop,
        clusters.shares,
        clusters.table,
        fitting,
        sharding,
        finetuning,
        inputs,
        images,
        table_steps,
        changed_rows,
    )
}

if __name__ == "__main__":
    stay_offline()
    if not Path(PEERS).exists():
        print("TensorFlow is the only peer here. For PyTorch, Orbax and pyarrow: make setup-bench")
    targets = Targets()
    for name in sys.argv[1:] or PARTS:
        PARTS[name](targets)
    show(*targets.rows)
