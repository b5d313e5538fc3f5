"""Writing a snapshot's files to the store, and noticing weights that are not finite on the way."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardpoint.errors import DamagedError
from shardpoint.format import changed_rows
from shardpoint.format.dtypes import DTYPES, Array, all_finite
from shardpoint.plan.reports import ChangedRows, Digest, Sent, running_checksums
from shardpoint.plan.writes import Target, WriteItem
from shardpoint.runs.reuse import reuse
from shardpoint.saving.snapshot import Snapshot
from shardpoint.stores.store import Store
from shardpoint.stores.threads import REMOTE_THREADS, give_way, in_parallel


class File(NamedTuple):
    target: Target
    data: Array
    weights: list[WriteItem]  # the items in it that must be finite
    digest: Digest | None  # of a steady file
    changed: Sequence[tuple[ChangedRows, Array]] = ()  # to write into it, each with its bytes


def files_of(snapshot: Snapshot, targets: Mapping[int, Target]) -> list[File]:
    weights, steady = snapshot.report.weights_by_file(), snapshot.report.steady

    def changed(number: int) -> list[tuple[ChangedRows, Array]]:
        return [(one, snapshot.bytes_of(one.changes)) for one in snapshot.report.to_merge(number)]

    return [
        File(target, snapshot.file(n), weights.get(n, []), steady.get(n), changed(n)) for n, target in targets.items()
    ]


def upload(store: Store, files: Sequence[File]) -> Sent:
    give_way()  # threads inherit it
    return Sent.total(in_parallel(functools.partial(send, store), files, REMOTE_THREADS))


def send(store: Store, file: File) -> Sent:
    path, source = file.target
    if source and file.digest and reuse(store, source, path, len(file.data), file.digest.crc):
        return Sent(reused=len(file.data))
    store.write(path, (_merged(file) if file.changed else file.data).data)
    return Sent(tuple(not_finite(file.data, file.weights)))


def _merged(file: File) -> Array:
    data = file.data.copy()
    for ((key, dtype, _, piece), _, checksums), changes in file.changed:
        own = data[piece.offset : piece.offset + piece.size]
        changed_rows.apply(changes, piece.slice, piece.slice, own.view(DTYPES[dtype].numpy).reshape(piece.slice.shape))
        if running_checksums(own.data) != checksums:
            raise DamagedError(f"the snapshot of {key} does not match its checksum")
    return data


def not_finite(data: Array, pieces: Sequence[WriteItem]) -> list[str]:
    """Neighbours of one dtype are checked together first, since a check of a small tensor is all overhead."""
    runs: list[list[WriteItem]] = []
    end = None
    for item in pieces:
        if end != (item.piece.offset, item.dtype):
            runs.append([])
        runs[-1].append(item)
        end = item.piece.offset + item.piece.size, item.dtype

    def is_finite(first: WriteItem, last: WriteItem) -> bool:
        return all_finite(data[first.piece.offset : last.piece.offset + last.piece.size], first.dtype)

    return [one.key for run in runs if not is_finite(run[0], run[-1]) for one in run if not is_finite(one, one)]
