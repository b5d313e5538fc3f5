"""Writing a snapshot's files to the store, and noticing weights that are not finite on the way."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardpoint.format.dtypes import Array, all_finite
from shardpoint.plan.reports import Digest, Sent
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


def files_of(snapshot: Snapshot, targets: Mapping[int, Target]) -> list[File]:
    weights, steady = snapshot.report.weights_by_file(), snapshot.report.steady
    return [File(target, snapshot.file(n), weights.get(n, []), steady.get(n)) for n, target in targets.items()]


def upload(store: Store, files: Sequence[File]) -> Sent:
    give_way()  # threads inherit it
    return Sent.total(in_parallel(functools.partial(send, store), files, REMOTE_THREADS))


def send(store: Store, file: File) -> Sent:
    path, source = file.target
    if source and file.digest and reuse(store, source, path, len(file.data), file.digest.crc):
        return Sent(reused=len(file.data))
    store.write(path, file.data.data)
    return Sent(tuple(not_finite(file.data, file.weights)))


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
