"""The real save and restore paths for plain arrays, as any number of workers would take them. No TensorFlow."""

from hashlib import sha256

import numpy as np
from crc32c import crc32c

from shardpoint.format import changed_rows
from shardpoint.format.graph import Graph, Node, write_graph
from shardpoint.format.index import Piece
from shardpoint.format.manifest import Layout, Progress
from shardpoint.format.placement import REPLICATED, Sharded
from shardpoint.format.slices import Slice
from shardpoint.plan.arrangement import arrange
from shardpoint.plan.reports import ChangedRows, Digest, Outline, Sent, WorkerReport, assemble, running_checksums
from shardpoint.plan.writes import Spec, plan_files
from shardpoint.runs.commit import commit
from shardpoint.runs.resume import resume
from shardpoint.runs.retention import Retention
from shardpoint.runs.writer import Writer
from shardpoint.saving import upload as uploading
from shardpoint.saving.sequence import Save
from shardpoint.stores.store import open_store


def state(step):
    return {"w": np.full((64, 40), step, np.float32), "n": np.array(step)}


def with_frozen(step, version=0):
    """The array that is called frozen gets a steady file."""
    return {**state(step), "frozen": np.arange(500, dtype=np.float32) + version}


def with_table(step):
    """The first row of each piece of the frozen array differs from its base, and holds the step."""
    return {**with_frozen(step), "has changes": np.array(True)}


def _add_changes(report, files):
    for item in (item for item in report.items if item.key == "frozen"):
        rows = np.full((item.piece.slice.size, 1), report.progress.step, np.float32).view(np.uint8)
        changes = changed_rows.encode(np.arange(len(rows)) == 0, rows).tobytes()
        piece = Piece(Slice.whole((len(changes),)), len(files), 0, len(changes), crc32c(changes))
        report.changed.append(ChangedRows(item, piece, None))
        report.files.append(len(changes))
        files.append(changes)


def reports_of(arrays, step, workers, sharded=()):
    """`sharded` lists keys, or maps each to its axis."""
    axes = sharded if isinstance(sharded, dict) else dict.fromkeys(sharded, 0)
    specs = [
        Spec(
            key,
            array.dtype.name,
            array.shape,
            Sharded(array.shape, axes[key], workers) if key in axes else REPLICATED,
            key == "frozen",
        )
        for key, array in arrays.items()
    ]
    outline = Outline(*write_graph(Graph([Node()], 1)), {}, list(sharded))
    shares, files = [], []
    for rank in range(workers):
        planned = plan_files(specs, rank, workers)
        steady = {(item.key, item.piece.slice) for file in planned for item in file if item.key == "frozen"}
        arranged = arrange({rank: planned}, steady)
        chunks = [
            [arrays[key][piece.slice.index_in(Slice.whole(shape))].tobytes() for key, _, shape, piece in items]
            for items in planned
        ]
        checksums = [running_checksums(memoryview(chunk)) for file in chunks for chunk in file]
        layout = Layout(workers=workers, devices=1)
        shares.append(WorkerReport(Progress(step=step), layout, 0, outline, arranged.files, arranged.items, checksums))
        files.append([b"".join(file) for file in chunks])
        shares[-1].steady = {
            n: Digest(sha256(files[-1][n]).hexdigest(), crc32c(files[-1][n])) for _, n in arranged.steady
        }
        if "has changes" in arrays:
            _add_changes(shares[-1], files[-1])
    return shares, files


def upload(writer, step, arrays=None, workers=2, sharded=()):
    """Gives the further arguments of `commit`."""
    shares, files = reports_of(state(step) if arrays is None else arrays, step, workers, sharded)
    assembly = assemble(shares)
    begun = Save(writer, assembly)
    wanted = [
        uploading.File(target, np.frombuffer(own[number], np.uint8), [], share.steady.get(number))
        for own, share, targets in zip(files, shares, begun.targets, strict=True)
        for number, target in targets.items()
    ]
    return begun.folder, assembly, {}, Sent.total([uploading.send(writer.store, file) for file in wanted])


def save(writer, step, arrays=None, workers=2, sharded=(), metrics=None, non_finite=()):
    folder, assembly, _, sent = upload(writer, step, arrays, workers, sharded)
    kept = commit(writer, folder, assembly, metrics or {}, sent._replace(non_finite=tuple(non_finite)))
    writer.tidy()
    return kept


class Reader:
    def check(self, bundle, folder):
        self.bundle = bundle

    def load(self):
        self.arrays = {key: self.bundle.read(key) for key in self.bundle.tensors}


def start(store, options=None, step=None, fencing=True, **keep):
    """A writer that has resumed, and the step that it found, having checked the values."""
    writer = Writer(store if hasattr(store, "backend") else open_store(store, options), Retention(**keep), fencing)
    reader = Reader()
    kept = resume(writer, reader, step)
    if kept and "n" in reader.arrays:
        assert (reader.arrays["w"] == kept.step).all()
        assert reader.arrays["n"] == kept.step
        assert "has changes" not in reader.arrays or reader.arrays["frozen"][:2].tolist() == [kept.step, 1]
    return writer, kept.step if kept else None


def flip(path, position=-1):
    data = bytearray(path.read_bytes())
    data[position] ^= 0x10
    path.write_bytes(data)
