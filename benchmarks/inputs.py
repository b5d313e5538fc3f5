"""Reading examples from MinIO with shuffle="blocks", beside tf.data on a local disk."""

import gzip
import io
import itertools
import json
import shutil
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from benchmarks.table import Targets, show
from shardpoint.format.coding import masked_crc
from tests.support.proxy import Proxy
from tests.support.servers import ROOT, Bucket, minio_server

FILES, RECORDS, BATCH = 16, 1_000_000, 256
STEPS, IMAGES = RECORDS // BATCH, 6400
RATES = {"plain": 0.7, "parquet": 1.0}  # the targets
KINDS = {"plain": "TFRecords", "gzip": "TFRecords with gzip", "parquet": "Parquet"}


def records(labels: Any, seed: int) -> Iterator[bytes]:
    """A label, and 999 noisy features that hint at it. They compress to about a half."""
    hints = (np.random.default_rng(0).random((10, 999)) < 0.1).astype(np.uint8)
    features = np.random.default_rng(seed).integers(0, 16, (len(labels), 999), np.uint8) + hints[labels]
    return (row.tobytes() for row in np.column_stack([labels.astype(np.uint8), features]))


def framed(some: Iterator[bytes]) -> bytes:
    pairs = ((struct.pack("<Q", len(record)), record) for record in some)
    return b"".join(length + masked_crc(length) + record + masked_crc(record) for length, record in pairs)


def write(folder: Path, bucket: Bucket) -> None:
    """The files are sorted by label."""
    for number, labels in enumerate(np.split(np.arange(RECORDS) * 10 // RECORDS, FILES)):
        some, path = list(records(labels, number + 1)), folder / f"{number:02}"
        path.with_suffix(".plain").write_bytes(data := framed(iter(some)))
        path.with_suffix(".gzip").write_bytes(gzip.compress(data, 1))
        pq.write_table(pa.table({"record": some}), path.with_suffix(".parquet"), row_group_size=2000)
        for kind in KINDS:
            bucket.fs.put_file(str(path.with_suffix(f".{kind}")), f"{bucket.name}/data/{path.name}.{kind}")
    (folder / "held-out").write_bytes(framed(records(np.arange(50_000) % 10, 99)))


def read(reader: str, **task: Any) -> dict[str, float]:
    command, given = [sys.executable, "-m", "benchmarks.reading"], json.dumps({"reader": reader, **task})
    done = subprocess.run(command, input=given, capture_output=True, text=True, cwd=ROOT)
    if done.returncode:
        sys.exit(f"{reader} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def measure(kind: str, folder: Path, bucket: Bucket) -> dict[str, float]:
    data = {"kind": kind, "urls": f"{bucket.url}/data/*.{kind}", "options": bucket.options}
    size = sum(path.stat().st_size for path in folder.glob(f"*.{kind}"))

    def loop(name: str, steps: int) -> dict[str, float]:
        """Each run starts with the index that the first made."""
        run = folder / f"{kind}-{name}"
        if not run.exists() and (index := folder / f"{kind}-first/data-index").exists():
            shutil.copytree(index, run / "data-index")
        return read("loop", **data, run_url=str(run), steps=steps)

    found = {"scan": loop("first", 1)["opening"]}
    local = {"kind": "gzip" if kind == "gzip" else "plain"}
    local["urls"] = str(folder / f"*.{local['kind']}")
    rounds = [
        (loop(str(n), STEPS), read("peer", **local, shuffles=True), read("peer", **local, shuffles=False))
        for n in range(3)
    ]
    found["ours"], found["shuffled"], found["in order"] = (median(one[n]["rate"] for one in rounds) for n in range(3))
    on_disk = {"kind": kind, "urls": str(folder / f"*.{kind}"), "options": {}, "steps": STEPS}
    found["from disk"] = median(
        read("loop", **on_disk, run_url=str(folder / f"{kind}-disk-{n}"))["rate"] for n in range(3)
    )
    found["memory"] = max(one[0]["memory"] for one in rounds)
    loop("late", STEPS * 9 // 10)
    late = median(loop("late", STEPS * 9 // 10 + n)["first batch"] for n in range(1, 4))
    found["resume"] = late / median(one[0]["first batch"] for one in rounds)
    with Proxy(bucket) as proxy:
        for rank in range(4):
            read(
                "share",
                **{**data, "options": proxy.options},
                run_url=str(folder / f"{kind}-first"),
                rank=rank,
                workers=4,
            )
    return {**found, "bytes": proxy.sent / size, "requests": proxy.seen.total() / RECORDS * 1000}


def images(targets: Targets) -> None:
    def jpeg(seed: int) -> bytes:
        small = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (28, 28, 3), np.uint8))
        small.resize((224, 224)).save(encoded := io.BytesIO(), "JPEG", quality=90)
        return encoded.getvalue()

    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "images").write_bytes(framed(map(jpeg, range(IMAGES))))
        task = {"urls": f"{scratch}/images", "rank": 0, "workers": 1, "cores": 1}
        alone, one_of_four, threaded = (
            [read("decode", **task | change) for _ in range(3)] for change in ({}, {"workers": 4}, {"cores": 2})
        )
    lone, shared = (median(one["processor"] for one in rounds) for rounds in (alone, one_of_four))
    show(
        [f"Decoding {IMAGES:,} JPEG images in `map`", ""],
        ["A lone worker's processor time, s", f"{lone:.2f}"],
        ["That of one of 4 workers, s", f"{shared:.2f}"],
        ["Images a second on one core", f"{median(one['rate'] for one in alone):,.0f}"],
        ["On two", f"{median(one['rate'] for one in threaded):,.0f}"],
    )
    targets.add("One of 4 workers' processor time for images, over a lone worker's", shared / lone, 0.4)


def inputs(targets: Targets) -> None:
    with tempfile.TemporaryDirectory() as scratch, minio_server(f"{scratch}/minio") as endpoint:
        folder, bucket = Path(scratch), Bucket.create(endpoint, "bench")
        write(folder, bucket)
        results = {kind: measure(kind, folder, bucket) for kind in KINDS}
        plain = {"urls": str(folder / "*.plain"), "held_out": str(folder / "held-out"), "steps": STEPS}
        trained = {
            name: read("classify", **plain, run_url=str(folder / f"trained-{shuffle}"), shuffle=shuffle)
            for name, shuffle in (("A full shuffle", True), ("Blocks", "blocks"))
        }
        parquet = [str(path) for path in sorted(folder.glob("*.parquet"))]
        ray_data = read("ray_data", urls=parquet, run_url=str(folder / "ray"), steps=STEPS)
        for copy in range(10 * FILES):
            bucket.fs.cp_file(f"{bucket.name}/data/{copy % FILES:02}.plain", f"{bucket.name}/large/{copy:03}")
        large = {"kind": "plain", "urls": f"{bucket.url}/large/*", "options": bucket.options}
        large_memory = read("loop", **large, run_url=str(folder / "large"), steps=2 * STEPS)["memory"]
    rows = {
        "ours": ("Records a second", ",.0f"),
        "from disk": ("The same from a local disk", ",.0f"),
        "shuffled": ("The same for `tf.data`, shuffled", ",.0f"),
        "in order": ("The same for `tf.data`, in order", ",.0f"),
        "bytes": ("Bytes that 4 workers fetch in an epoch, over the files' size", ".2f"),
        "requests": ("Their requests for each 1,000 records", ".2f"),
        "resume": ("Time to the first batch at 90% of an epoch, over that at 0%", ".2f"),
        "memory": ("A lone worker's memory for input, MB", ".0f"),
        "scan": ("The first start's look at the files, s", ".1f"),
    }
    show(
        ["1 GB of records in MinIO", *KINDS.values()],
        *([title, *(format(one[key], form) for one in results.values())] for key, (title, form) in rows.items()),
    )
    show(
        ["Files sorted by label", "A batch's distance from an even mix", "Accuracy"],
        *([name, f"{one['distance']:.3f}", f"{one['accuracy']:.2%}"] for name, one in trained.items()),
    )
    plain = results["plain"]
    targets.add(
        "Records a second from MinIO, over `tf.data`'s shuffled", plain["ours"] / plain["shuffled"], 0.7, least=True
    )
    for (kind, least), (key, place) in itertools.product(RATES.items(), (("ours", "MinIO"), ("from disk", "a disk"))):
        title = f"{KINDS[kind]} rows a second from {place}, over `tf.data`'s in order"
        targets.add(title, results[kind][key] / results[kind]["in order"], least, least=True)
    show(
        ["Ray Data on the Parquet files", "`run.batches`", "Its own `iter_batches`"],
        ["Rows a second", f"{ray_data['ours']:,.0f}", f"{ray_data['peer']:,.0f}"],
    )
    targets.add(
        "Ray Data's rows a second, over its own `iter_batches`", ray_data["ours"] / ray_data["peer"], 0.9, least=True
    )
    for key, limit in (("bytes", 2), ("requests", 2), ("resume", 2)):
        targets.add(rows[key][0], max(one[key] for one in results.values()), limit)
    targets.add(
        "A worker's memory for input, with 1 GB or 10 GB",
        max(large_memory, *(one["memory"] for one in results.values())),
        500,
        " MB",
    )
    lost = trained["A full shuffle"]["accuracy"] - trained["Blocks"]["accuracy"]
    targets.add("Points of accuracy that blocks lose to a full shuffle", 100 * lost, 1)
