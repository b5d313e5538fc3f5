"""What a save and a snapshot of the GPT-2 example cost, where nearly all of the state is frozen."""

import json
import subprocess
import sys
import tempfile
from statistics import median

import shardpoint
from benchmarks.clusters import command, notes
from benchmarks.table import Targets, show, spread
from shardpoint.runs.locations import locate
from tests.support.runs import shared_bytes
from tests.support.servers import ROOT, Bucket, minio_server, wait_until

IS_FETCHED = (ROOT / ".tools/distilgpt2").exists()


def _changed_bytes(before: str, after: str, options: dict[str, str]) -> int:
    """Of the tensors that differ or are new."""
    old, new = (locate(prefix, options).reader.tensors for prefix in (before, after))
    checksums = {key: [piece.crc for piece in one.pieces] for key, one in old.items()}
    return sum(one.nbytes for key, one in new.items() if [piece.crc for piece in one.pieces] != checksums.get(key))


def _run(targets: Targets) -> None:
    with tempfile.TemporaryDirectory() as out, minio_server(f"{out}/minio") as endpoint:
        bucket = Bucket.create(endpoint, "bench")
        store = {"url": bucket.url, "storage_options": bucket.options, "every": 3}
        settings = {"workers": {"count": 2}, "checkpoint": store, "recovery": {"standby": False}}
        arguments = command(out, "benchmarks.gpt2_programs:under_shardpoint", {}, steps=12, **settings)
        with subprocess.Popen(arguments, stdout=subprocess.DEVNULL) as process:
            wait_until(lambda: any(note["step"] == 10 for note in notes(out)), "step 10", 300)
            held = shared_bytes(process)
        *_, before, last = shardpoint.checkpoints(bucket.url, storage_options=bucket.options)
        changed = _changed_bytes(before.prefix, last.prefix, bucket.options)
        store = locate(last.prefix, bucket.options).reader.files._store
        folder = last.prefix.split("/")[-2]
        sent = last.written + sum(store.size(f"{folder}/{name}") for name in ("state.index", "manifest.json"))
    show(
        ["The GPT-2 example, MB", "State", "Changed between two saves", "Sent by a save", "In `/dev/shm`"],
        ["2 workers", *(f"{size / 1e6:.1f}" for size in (last.size, changed, sent, held))],
    )
    targets.add("GPT-2: bytes that a save sends to MinIO, over those that changed", sent / changed, 1.5)
    targets.add("GPT-2: what snapshots hold in `/dev/shm`, over the state", held / last.size, 1.2)


def finetuning(targets: Targets) -> None:
    if not IS_FETCHED:
        print("The GPT-2 example is left out. To fetch its model: make gpt2")
        return
    _run(targets)
    with tempfile.TemporaryDirectory() as scratch:
        arguments = [sys.executable, "-m", "benchmarks.gpt2_programs", scratch]
        seconds = json.loads(subprocess.check_output(arguments, cwd=ROOT, stderr=subprocess.DEVNULL).splitlines()[-1])
    show(["GPT-2, a save to disk after the second", "Seconds"], *([name, spread(one)] for name, one in seconds.items()))
    targets.add(
        "GPT-2: a save to disk, over TensorFlow's", median(seconds["Shardpoint"]) / median(seconds["TensorFlow"]), 0.2
    )
