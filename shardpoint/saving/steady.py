"""What one worker's snapshots have in common: the steady files, and how it tells that their tensors are unchanged."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence

from crc32c import crc32c

from shardpoint.format.dtypes import ENCODED, Array
from shardpoint.format.slices import Slice
from shardpoint.plan.arrangement import FileId
from shardpoint.plan.changes import ChangeHistory, ItemId
from shardpoint.plan.reports import Digest, running_checksums
from shardpoint.plan.writes import WriteItem
from shardpoint.saving.snapshot import Block, SteadyFile
from shardpoint.saving.upload import not_finite
from shardpoint.stores.threads import LOCAL_THREADS, in_parallel


class Steady:
    def __init__(self, stored: Mapping[tuple[str, Slice], bool] = {}) -> None:
        """`stored` says which items were steady in the checkpoint that was restored."""
        self._stored = stored
        self._histories: dict[tuple[str, Slice], ChangeHistory] = {}
        self._files: dict[tuple[ItemId, ...], SteadyFile] = {}
        self._bytes: dict[ItemId, Array] = {}

    def review(
        self, items: Iterable[tuple[ItemId, bool]], is_same: Callable[[ItemId, Array], bool]
    ) -> dict[tuple[str, Slice], ChangeHistory]:
        """Takes each large item, with whether it is frozen, and compares those that it has the bytes of.

        It forgets every file of which an item has changed. Gives each item's history.
        """
        before, self._histories, same = self._histories, {}, set()
        had, by_key = {item[:2] for item in self._bytes}, {key: history for (key, _), history in before.items()}
        for item, is_frozen in items:
            history = before.get(item[:2])
            if history is None and item.key in by_key and by_key[item.key].shape != item.shape:
                history = by_key[item.key].resized(item.shape)
            elif history is None or history.is_frozen != is_frozen:
                guess = is_frozen if history else self._stored.get(item[:2], is_frozen)
                history = ChangeHistory(is_frozen, guess, shape=item.shape)
            if (known := self._bytes.get(item)) is not None:
                same |= {item} if is_same(item, known) else set()
                history.saw(item in same)
                history.checksum = None
            elif item[:2] in had:  # with another size, as a pickle or an iterator may
                history.saw(is_unchanged=False)
            self._histories[item[:2]] = history
        self._files = {ids: file for ids, file in self._files.items() if all(item in same for item in ids)}
        self._bytes = {}
        return self._histories

    def files(
        self,
        wanted: Mapping[FileId, Sequence[WriteItem]],
        allocate: Callable[[int], Block],
        fill: Callable[[ItemId, Array], object],
    ) -> Callable[[], dict[FileId, SteadyFile]]:
        """Copies the items of the files that are new. The result checksums them, which needs no tensor any more."""
        ids = {file: tuple(map(ItemId.of, items)) for file, items in wanted.items()}
        self._files = {one: self._files[one] for one in ids.values() if one in self._files}
        fresh = {file: allocate(sum(item.size for item in one)) for file, one in ids.items() if one not in self._files}
        for file, block in fresh.items():
            for item in wanted[file]:
                fill(ItemId.of(item), _bytes_of(item, block))

        def seal() -> dict[FileId, SteadyFile]:
            sealed = in_parallel(lambda file: _sealed(wanted[file], fresh[file]), list(fresh), LOCAL_THREADS)
            self._files |= {ids[file]: one for file, one in zip(fresh, sealed, strict=True)}
            files = {file: self._files[one] for file, one in ids.items()}
            self._bytes = {
                ItemId.of(item): _bytes_of(item, files[file].block) for file, items in wanted.items() for item in items
            }
            return files

        return seal


def _bytes_of(item: WriteItem, block: Block) -> Array:
    return block.memory[item.piece.offset : item.piece.offset + item.piece.size]


def _sealed(items: Sequence[WriteItem], block: Block) -> SteadyFile:
    digest = Digest(hashlib.sha256(block.memory.data).hexdigest(), crc32c(block.memory.data))
    checksums = [
        (0, b"") if item.dtype in ENCODED else running_checksums(_bytes_of(item, block).data) for item in items
    ]
    return SteadyFile(block, digest, checksums, not_finite(block.memory, items))
