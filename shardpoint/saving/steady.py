"""What one worker's snapshots have in common: the steady files, and how it tells that their tensors are unchanged."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from crc32c import crc32c

from shardpoint.format.dtypes import ENCODED, Array
from shardpoint.format.slices import Slice
from shardpoint.plan.arrangement import FileId
from shardpoint.plan.changes import BaseUse, ChangeHistory, ItemId, RowChanges
from shardpoint.plan.reports import Digest, running_checksums
from shardpoint.plan.writes import WriteItem
from shardpoint.saving import rows
from shardpoint.saving.snapshot import Block, SteadyFile
from shardpoint.saving.upload import not_finite
from shardpoint.stores.threads import LOCAL_THREADS, in_parallel


class Current(Protocol):
    """Gives access to the values that a snapshot is taken of."""

    def may_be_table(self, item: ItemId) -> bool: ...

    def is_same(self, item: ItemId, known: Array) -> bool: ...

    def bytes_of(self, item: ItemId) -> Array: ...


class Steady:
    def __init__(self, row_changes: RowChanges, stored: Mapping[tuple[str, Slice], bool] = {}) -> None:
        """`stored` says which items were steady in the checkpoint that was restored."""
        self.row_changes, self._stored = row_changes, stored
        self._histories: dict[tuple[str, Slice], ChangeHistory] = {}
        self._files: dict[tuple[ItemId, ...], SteadyFile] = {}
        self._uses: dict[tuple[ItemId, ...], BaseUse] = {}
        self._bytes: dict[ItemId, Array] = {}
        self._changed: dict[ItemId, rows.Found] = {}  # of the files that the last review has kept
        self.changing_table_share = 0.0  # of the bytes of the large items, at that review

    def review(
        self, items: Sequence[tuple[ItemId, bool]], current: Current, is_checkpoint: bool
    ) -> dict[tuple[str, Slice], ChangeHistory]:
        """Takes each large item, with whether it is frozen, and compares those that it has the bytes of.

        It forgets every file that no longer serves. Gives each item's history.
        """
        before, self._histories, same, tables = self._histories, {}, set(), []
        had, by_key = {item[:2] for item in self._bytes}, {key: history for (key, _), history in before.items()}
        for item, is_frozen in items:
            history = before.get(item[:2])
            if history is None and item.key in by_key and by_key[item.key].shape != item.shape:
                history = by_key[item.key].resized(item.shape)
            elif history is None or history.is_frozen != is_frozen:
                guess = is_frozen if history else self._stored.get(item[:2], is_frozen)
                is_table = self.row_changes is RowChanges.IN_CHECKPOINTS and current.may_be_table(item)
                history = ChangeHistory(is_frozen, guess or is_table, shape=item.shape, is_table=is_table)
            if (known := self._bytes.get(item)) is not None and history.is_table:
                tables.append(item)
            elif known is not None:
                same |= {item} if current.is_same(item, known) else set()
                history.saw(item in same)
                history.checksum = None
            elif item[:2] in had:  # with another size, as a pickle or an iterator may
                history.saw(is_unchanged=False)
            self._histories[item[:2]] = history
        found = self._compare_rows(tables, current)
        self._changed = {item: one for item, one in found.items() if one.share}
        changing = (item for item, _ in items if self._histories[item[:2]].is_table and item not in found)
        sizes = sum(item.size for item in (*changing, *self._changed)), sum(item.size for item, _ in items)
        self.changing_table_share = sizes[0] / max(sizes[1], 1)
        self._files = {
            ids: file
            for ids, file in self._files.items()
            if all(item in same or item in found for item in ids) and self._still_serves(ids, file, is_checkpoint)
        }
        self._bytes = {}
        return self._histories

    def _compare_rows(self, tables: list[ItemId], current: Current) -> dict[ItemId, rows.Found]:
        def compare(item: ItemId) -> rows.Found:
            must_merge = self.row_changes is RowChanges.IN_SNAPSHOTS
            found = rows.compare(item, current.bytes_of(item), self._bytes[item], with_checksums=must_merge)
            self._histories[item[:2]].sample = found.sample
            return found

        return dict(zip(tables, in_parallel(compare, tables, LOCAL_THREADS), strict=True))

    def _still_serves(self, ids: tuple[ItemId, ...], file: SteadyFile, is_checkpoint: bool) -> bool:
        """Where checkpoints have the changes, it is their bytes that count, and not those of the snapshots between."""
        changed = {item: self._changed[item] for item in ids if item in self._changed}
        if not changed:
            return True
        use, must_merge = self._uses.setdefault(ids, BaseUse()), self.row_changes is RowChanges.IN_SNAPSHOTS
        size = sum(len(one.changes) for one in changed.values())
        serves = use.is_worth_keeping(len(file.block.memory), size, counts=is_checkpoint or must_merge)
        if must_merge and is_checkpoint:  # Tables that have stopped changing get a file that a store can reuse.
            before, use.saved = use.saved, [one.merged for one in changed.values()]
            serves &= before != use.saved
        for item, one in changed.items() if use.looks == 1 and not serves else ():
            self._histories[item[:2]].outgrew_new_base(one.share)
        return serves and not file.non_finite

    def take_changes(self, wanted: Mapping[FileId, Sequence[WriteItem]]) -> list[tuple[int, WriteItem, rows.Found]]:
        """Gives the changed rows of those files that need not be made anew, each with its worker and its base."""
        changed, self._changed = self._changed, {}
        return [
            (rank, item, changed[ItemId.of(item)])
            for (rank, _), items in wanted.items()
            if changed and tuple(map(ItemId.of, items)) in self._files
            for item in items
            if ItemId.of(item) in changed
        ]

    def files(
        self,
        wanted: Mapping[FileId, Sequence[WriteItem]],
        allocate: Callable[[int], Block],
        fill: Callable[[ItemId, Array], object],
    ) -> Callable[[], dict[FileId, SteadyFile]]:
        """Copies the items of the files that are new. The result checksums them, which needs no tensor any more."""
        ids = {file: tuple(map(ItemId.of, items)) for file, items in wanted.items()}
        self._files = {one: self._files[one] for one in ids.values() if one in self._files}
        self._uses = {one: use for one, use in self._uses.items() if one in self._files}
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
