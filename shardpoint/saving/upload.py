"""Writing a snapshot's files to the store, and noticing weights that are not finite on the way."""

from shardpoint.format.dtypes import Array, all_finite
from shardpoint.plan.writes import WriteItem
from shardpoint.saving.snapshot import Snapshot
from shardpoint.stores.store import Store
from shardpoint.stores.threads import REMOTE_THREADS, give_way, in_parallel


def upload(store: Store, snapshot: Snapshot, paths: dict[int, str]) -> list[str]:
    """Writes a worker's files. Gives the keys of the weights in them that are not finite."""
    by_file: dict[int, list[WriteItem]] = {}
    for item in snapshot.report.items:
        if item.key in snapshot.learned:
            by_file.setdefault(item.piece.file, []).append(item)

    def write(number: int) -> list[str]:
        data = snapshot.file(number)
        store.write(paths[number], data.data)
        return _not_finite(data, by_file.get(number, []))

    give_way()  # threads inherit it
    return [key for keys in in_parallel(write, list(paths), REMOTE_THREADS) for key in keys]


def _not_finite(data: Array, pieces: list[WriteItem]) -> list[str]:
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
