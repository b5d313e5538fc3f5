"""Writing a snapshot's files to the store, and noticing weights that are not finite on the way."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardpoint.format.dtypes import Array, all_finite
from shardpoint.plan.writes import WriteItem
from shardpoint.saving.snapshot import Snapshot
from shardpoint.stores.store import Store
from shardpoint.stores.threads import REMOTE_THREADS, give_way, in_parallel


class File(NamedTuple):
    path: str
    data: Array
    weights: list[WriteItem]  # the items in it that must be finite


def files_of(snapshot: Snapshot, paths: Mapping[int, str]) -> list[File]:
    weights = snapshot.report.weights_by_file()
    return [File(path, snapshot.file(number), weights.get(number, [])) for number, path in paths.items()]


def upload(store: Store, files: Sequence[File]) -> list[str]:
    """Gives the keys of the weights in the files that are not finite."""

    def write(file: File) -> list[str]:
        store.write(file.path, file.data.data)
        return not_finite(file.data, file.weights)

    give_way()  # threads inherit it
    return [key for keys in in_parallel(write, files, REMOTE_THREADS) for key in keys]


def not_finite(data: Array, pieces: list[WriteItem]) -> list[str]:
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
