"""What each worker reports of a snapshot, and how the reports add up to one checkpoint."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from crc32c import crc32c

from shardpoint.errors import DivergedError
from shardpoint.format.dtypes import ENCODED, Array
from shardpoint.format.index import Index, Piece, Tensor
from shardpoint.format.manifest import BLOCK_BYTES, Catalog, Extension, Layout, Manifest, Progress, list_files
from shardpoint.format.placement import Reduction
from shardpoint.format.replicas import replicas_key, to_primary, worker_key
from shardpoint.format.slices import Slice, tiles
from shardpoint.format.values import Encoded, Value, encode, of_bytes
from shardpoint.plan.logs import Sums
from shardpoint.plan.writes import WriteItem

GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"


@dataclass(frozen=True)
class Outline:
    """Holds what is the same on every worker, and changes only when the tracked objects do."""

    graph: bytes
    extension: Extension
    names: dict[str, str]
    sharded: list[str]
    details: dict[str, str] = field(default_factory=dict)
    bound: dict[str, str] = field(default_factory=dict)  # by the start of its keys: what a resize refuses if it differs


class ReplicaValues(NamedTuple):
    reduction: Reduction
    dtype: str
    values: list[Array]


class Digest(NamedTuple):
    sha256: str  # tells it from other files
    crc: int  # tells whether a stored copy of it is damaged


class Sent(NamedTuple):
    non_finite: tuple[str, ...] = ()  # the keys of the weights with NaN or infinity
    reused: int = 0  # bytes that the store had already

    @classmethod
    def total(cls, parts: Sequence["Sent"]) -> "Sent":
        return cls(tuple(key for part in parts for key in part.non_finite), sum(part.reused for part in parts))


class ChangedRows(NamedTuple):
    """Describes the rows in which an item differs from its base, which lies in a steady file."""

    base: WriteItem
    changes: Piece  # in the worker's files
    merged: tuple[int, bytes] | None  # the item's checksums, if a checkpoint must have it whole


@dataclass
class WorkerReport:
    progress: Progress
    layout: Layout
    structure: int  # a checksum of the keys, dtypes and shapes
    outline: Outline | None  # from worker 0
    files: list[int] = field(default_factory=list)  # their sizes
    items: list[WriteItem] = field(default_factory=list)  # without checksums, so they last as long as the outline
    checksums: list[tuple[int, bytes]] = field(default_factory=list)  # of each item, and of its blocks
    per_replica: dict[str, ReplicaValues] = field(default_factory=dict)
    own: dict[str, Encoded | WriteItem] = field(default_factory=dict)  # a large one has a file to itself
    fingerprints: dict[str, list[int]] = field(default_factory=dict)
    learned: set[str] = field(default_factory=set)  # the keys of weights and slots
    logs: Sums = field(default_factory=dict)  # of the step, which become the checkpoint's metrics
    steady: dict[int, Digest] = field(default_factory=dict)  # by file
    non_finite: list[str] = field(default_factory=list)  # the keys of the weights in those with NaN or infinity
    changed: list[ChangedRows] = field(default_factory=list)
    unchanged_row_bytes: int = 0  # roughly what `changed_rows` would spare this save

    def to_merge(self, file: int) -> list[ChangedRows]:
        """Gives the changes that an upload must write into one of the files."""
        return [one for one in self.changed if one.merged and one.base.piece.file == file]

    def weights_by_file(self) -> dict[int, list[WriteItem]]:
        by_file: dict[int, list[WriteItem]] = {}
        for item in self.items:
            if item.key in self.learned and item.piece.file not in self.steady:
                by_file.setdefault(item.piece.file, []).append(item)
        return by_file


@dataclass(frozen=True)
class Assembly:
    catalog: Catalog
    origins: list[tuple[int, int]]  # for each data file but the last: the worker, and its own number for it
    last_file: bytes  # the object graph and the small values
    non_finite: list[str]  # as far as it is known before the upload
    merged: "Assembly | None" = None  # what is stored instead, where only snapshots may have changed rows


def running_checksums(data: memoryview) -> tuple[int, bytes]:
    if len(data) <= BLOCK_BYTES:
        return crc32c(data), b""
    running = [0]
    for start in range(0, len(data), BLOCK_BYTES):
        running.append(crc32c(data[start : start + BLOCK_BYTES], running[-1]))
    return running[-1], np.array(running[1:-1], "<u4").tobytes()


def place(key: str, value: Encoded, file: int, offset: int) -> WriteItem:
    blocks = b"" if value.dtype in ENCODED else running_checksums(memoryview(value.data))[1]
    piece = Piece(Slice.whole(value.shape), file, offset, len(value.data), value.crc, blocks)
    return WriteItem(key, value.dtype, value.shape, piece)


def assemble(reports: Sequence[WorkerReport]) -> Assembly:
    first = reports[0]
    assert first.outline is not None
    for rank, report in enumerate(reports):
        if (report.structure, report.progress.step) != (first.structure, first.progress.step):
            raise DivergedError.among(
                (0, rank), f"worker 0 and worker {rank} track other variables, shapes or dtypes, or are at other steps"
            )
    small = {GRAPH_KEY: encode(Value("string", of_bytes([first.outline.graph], ())))}
    large: list[tuple[int, WriteItem]] = []
    for key, (reduction, dtype, _) in first.per_replica.items():
        primary, stacked = to_primary(
            reduction, dtype, [v for report in reports for v in report.per_replica[key].values]
        )
        small[key] = encode(Value(dtype, primary))
        if stacked is not None:
            small[replicas_key(key)] = encode(Value(dtype, stacked))
    for rank, report in enumerate(reports):
        for key, own in report.own.items():
            if rank and _identity(own) == _identity(first.own[key]):
                continue
            stored_key = worker_key(key, rank) if rank else key
            if isinstance(own, WriteItem):
                large.append((rank, own._replace(key=stored_key)))
            else:
                small[stored_key] = own

    assembly = _lay_out(reports, small, large, merges=False)
    if any(one.merged for report in reports for one in report.changed):
        return replace(assembly, merged=_lay_out(reports, small, large, merges=True))
    return assembly


def _items(report: WorkerReport, merges: bool) -> Iterator[WriteItem]:
    changed = {one.base: one for one in report.changed}
    for item, checksums in zip(report.items, report.checksums, strict=True):
        changes = None
        if changed and (one := changed.get(item)):
            checksums, changes = (one.merged, None) if merges and one.merged else (checksums, one.changes)
        yield WriteItem(*item[:3], Piece(*item.piece[:4], *checksums, changes))


def _lay_out(
    reports: Sequence[WorkerReport], small: dict[str, Encoded], large: list[tuple[int, WriteItem]], merges: bool
) -> Assembly:
    """Numbers the workers' files in a row, and adds one for the small values."""
    first = reports[0]
    assert first.outline is not None
    own = [*((rank, item) for rank, report in enumerate(reports) for item in _items(report, merges)), *large]
    origins = sorted({(rank, one.file) for rank, item in own for one in (item.piece, item.piece.changes) if one})
    numbers = {origin: number for number, origin in enumerate(origins)}

    def renumbered(rank: int, piece: Piece) -> Piece:
        part, file, offset, size, crc, blocks, changes = piece
        return Piece(part, numbers[rank, file], offset, size, crc, blocks, changes and renumbered(rank, changes))

    items = [WriteItem(*item[:3], renumbered(rank, item.piece)) for rank, item in own]
    offset = 0
    for key, value in small.items():
        items.append(place(key, value, len(origins), offset))
        offset += len(value.data)
    index = Index(len(origins) + 1, _tensors(items))
    digests = {
        number: found.sha256
        for number, (rank, file) in enumerate(origins)
        if (found := reports[rank].steady.get(file)) and not (merges and reports[rank].to_merge(file))
    }
    manifest = Manifest(
        progress=first.progress,
        layout=first.layout,
        block_bytes=BLOCK_BYTES,
        files=list_files(index, [*(reports[rank].files[file] for rank, file in origins), offset], digests),
        graph=first.outline.extension,
        names=first.outline.names,
        details=first.outline.details,
        sharded=first.outline.sharded,
    )
    last_file, non_finite = b"".join(one.data for one in small.values()), [k for r in reports for k in r.non_finite]
    return Assembly(Catalog(index, manifest), origins, last_file, non_finite)


def differing(reports: Sequence[WorkerReport]) -> set[str]:
    """Gives the names of the values that differ by worker, and for which a resize would therefore be refused."""
    first = reports[0]
    assert first.outline is not None
    return {
        name
        for prefix, name in first.outline.bound.items()
        for key, own in first.own.items()
        if key.startswith(prefix) and any(_identity(report.own[key]) != _identity(own) for report in reports[1:])
    }


def _identity(own: Encoded | WriteItem) -> object:
    if isinstance(own, WriteItem):
        return own.shape, own.piece.size, own.piece.crc, own.piece.blocks
    return own


def _tensors(items: list[WriteItem]) -> dict[str, Tensor]:
    groups: dict[str, list[WriteItem]] = {}
    for item in items:
        groups.setdefault(item.key, []).append(item)
    tensors = {}
    for key, group in groups.items():
        shape, slices = group[0].shape, [item.piece.slice for item in group]
        if [part.shape for part in slices] != [shape] and not tiles(slices, shape):
            raise DivergedError(f"the workers' slices of {key} leave a gap or overlap")
        tensors[key] = Tensor(group[0].dtype, shape, tuple(item.piece for item in group))
    return tensors


def disagreement(reports: Sequence[WorkerReport]) -> DivergedError | None:
    """Names the first replicated variable whose replicas differ, and who holds which value."""
    outline = reports[0].outline
    assert outline is not None
    for key, of_first in reports[0].fingerprints.items():
        holders: dict[int, list[tuple[int, str]]] = {}
        for rank, report in enumerate(reports):
            for device, fingerprint in enumerate(report.fingerprints[key]):
                name = f"worker {rank}" + f" device {device}" * (len(of_first) > 1)
                holders.setdefault(fingerprint, []).append((rank, name))
        if len(sides := list(holders.values())[:4]) > 1:
            text = " | ".join(", ".join(name for _, name in side[:4]) + ", ..." * (len(side) > 4) for side in sides)
            ranks = (rank for side in sides for rank, _ in side[:4])
            return DivergedError.among(ranks, f"the replicas of {outline.names.get(key, key)} differ: {text}")
    return None
