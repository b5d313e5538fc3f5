"""Damaged and lying files give the right values or a ShardpointError, quickly and in little memory."""

import json
import random
import time
import tracemalloc

import numpy as np
import pytest

from shardpoint.errors import DamagedError, ShardpointError, VersionError
from shardpoint.format import protos
from shardpoint.format.coding import masked_crc, read_varint
from shardpoint.format.index import read_index
from shardpoint.format.manifest import Manifest, join
from shardpoint.format.records import Record
from shardpoint.format.sealed import envelope, unseal
from shardpoint.format.table import read_table, write_table
from shardpoint.runs.locations import locate
from tests.support.arrays import save, start

EXTREMES = [-1, 0, 1 << 31, 1 << 62, 1 << 70, 1e999, "", "../../etc", None, [], {}, True, "9" * 5000]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    run = tmp_path_factory.mktemp("run")
    writer, _ = start(run)
    arrays = {"big": np.zeros((3000, 300), np.float32), **{f"layer/{n}": np.ones((n, 2), np.int64) for n in range(9)}}
    for step in (1, 2):
        folder = run / save(writer, step, arrays, workers=3, metrics={"loss": 0.5}).folder
    paths = {
        "index": folder / "state.index",
        "manifest": folder / "manifest.json",
        "record": run / "log/000000000003.json",
    }
    return {kind: path.read_bytes() for kind, path in paths.items()}


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at = rng.randrange(len(data) + 1)
        flipped = bytes(byte ^ 1 << rng.randrange(8) for byte in data[at : at + 1])
        data[at : at + rng.choice([0, 1, 1, 1, 4, 1 << 20])] = rng.choice(
            [flipped, b"", rng.randbytes(4), b"\xff" * 9 + b"\x01"]
        )
    return bytes(data)


def lying_index(data, rng):
    """With checksums that hold."""
    if rng.random() < 0.5:
        rows = read_table(data)
        key = rng.choice(list(rows))
        return write_table({**rows, key: mutated(rows[key], rng)})
    position = len(data) - 48
    size = read_varint(data, position)[0] - 5  # of the first block, which ends where the second begins
    block = mutated(data[: size + 1], rng)[: size + 1].ljust(size + 1, rng.choice([b"\0", b"\1"]))
    return block + masked_crc(block) + data[size + 5 :]


def lying_json(data, rng):
    parent, key = {"content": json.loads(data)["content"]}, "content"
    top = parent
    while isinstance(parent[key], dict | list) and parent[key] and rng.random() < 0.9:
        parent = parent[key]
        key = rng.choice(list(parent)) if isinstance(parent, dict) else rng.randrange(len(parent))
    parent[key] = rng.choice(EXTREMES)
    return envelope(json.dumps(top["content"]).encode())


@pytest.mark.parametrize("count", [200, pytest.param(10_000, marks=pytest.mark.soak)])
@pytest.mark.parametrize("kind", ["index", "manifest", "record"])
def test_fuzzing(files, kind, count):
    index = read_index(files["index"])
    parse = {
        "index": read_index,
        "manifest": lambda data: join(index, unseal(data, Manifest)),
        "record": lambda data: ((record := unseal(data, Record)), [kept.step for kept in record.lineage()]),
    }[kind]
    right, rng, refused, slowest = parse(files[kind]), random.Random(kind), 0, 0
    tracemalloc.start()
    for number in range(2 * count):
        lies = number % 2
        data = (lying_index if kind == "index" else lying_json)(files[kind], rng) if lies else mutated(files[kind], rng)
        began = time.thread_time()
        try:
            assert parse(data) == right or lies
        except ShardpointError:
            refused += 1
        slowest = max(slowest, time.thread_time() - began)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(f"\n{kind}: {refused} of {2 * count} refused; at most {slowest:.3f} s and {peak / 1e6:.1f} MB")
    assert refused > count
    assert peak < 200e6
    assert slowest < 1 or count < 10_000


def index_of(**entry):
    return write_table(
        {b"": protos.Header(num_shards=1).SerializeToString(), b"x": protos.Entry(dtype=1, **entry).SerializeToString()}
    )


def test_a_size_that_the_data_file_lacks_is_refused_before_memory_is_taken(tmp_path):
    (tmp_path / "x.index").write_bytes(index_of(shape={"dim": [{"size": 1 << 44}]}, size=4 << 44))
    (tmp_path / "x.data-00000-of-00001").write_bytes(b"tiny")
    with pytest.raises(DamagedError, match=r"x\.data-00000-of-00001 is cut short"):
        locate(tmp_path).reader.read("x")


@pytest.mark.parametrize(
    "entry",
    [{"shape": {"dim": [{"size": 1 << 62}]}}, {"size": 5}, {"size": 4, "shard_id": 1}, {"size": 4, "offset": -1}],
)
def test_an_index_that_contradicts_itself_is_named(tmp_path, entry):
    (tmp_path / "x.index").write_bytes(index_of(**entry))
    with pytest.raises(DamagedError, match=r"x\.index is damaged"):
        locate(tmp_path)


def test_an_oversized_index_is_not_read(tmp_path):
    with open(tmp_path / "x.index", "wb") as file:
        file.truncate(1 << 36)
    with pytest.raises(DamagedError, match=r"x\.index has .* over the limit"):
        locate(tmp_path)


@pytest.mark.parametrize(
    ("kind", "model", "old"), [("manifest", Manifest, b"state.data"), ("record", Record, b"step-")]
)
def test_paths_outside_the_run_are_refused(files, kind, model, old):
    body = json.dumps(json.loads(files[kind])["content"]).encode()
    with pytest.raises(DamagedError, match="pattern"):
        unseal(envelope(body.replace(old, b"../" + old)), model)


def test_a_newer_format_is_refused_and_not_taken_for_damage(tmp_path):
    writer, _ = start(tmp_path)
    save(writer, 1)
    manifest, record = tmp_path / save(writer, 2).folder / "manifest.json", tmp_path / "log/000000000003.json"
    for path in (manifest, record):
        path.write_bytes(path.read_bytes().replace(b'"format":1', b'"format":3'))
        with pytest.raises(VersionError, match=f"{path.name}.*Upgrade"):
            start(tmp_path)
