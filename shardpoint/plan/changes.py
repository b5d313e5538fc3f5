"""Whether an item is worth a steady file, going by what it has done so far. A wrong guess costs only time.

A table is an item of which few rows change at a time. Its steady file is a base, and stays while those rows are few.
"""

import enum
import math
from dataclasses import dataclass
from typing import NamedTuple

from shardpoint.format.dtypes import DTYPES, ENCODED, Array, Shape
from shardpoint.format.manifest import Catalog
from shardpoint.format.slices import Slice
from shardpoint.plan.writes import WriteItem

LEAST_BYTES = 64 << 10  # up to here, an item costs less to write again than to keep track of
_MOST_UNCHANGED = 256
_LEAST_ROWS = 16
_LEAST_UNASKED_BYTES = 8 << 20  # of a whole tensor. A smaller one is copied quickly enough
_FEW_ROWS, _MOST_ROWS = 0.25, 0.5  # the share of changed rows up to which an item becomes a table, and stays one
_BASE_COST = 2  # in its own size. It is hashed in memory, and written twice to a disk


class RowChanges(enum.Enum):
    """Says where a table is held as a base and its changed rows."""

    NOWHERE = enum.auto()
    IN_SNAPSHOTS = enum.auto()
    IN_CHECKPOINTS = enum.auto()  # and in snapshots


class ItemId(NamedTuple):
    key: str
    slice: Slice
    dtype: str
    shape: Shape
    size: int

    @classmethod
    def of(cls, item: WriteItem) -> "ItemId":
        return cls(item.key, item.piece.slice, item.dtype, item.shape, item.piece.size)

    def may_be_table(self, rows: RowChanges) -> bool:
        if rows is RowChanges.NOWHERE or self.dtype in ENCODED or self.size <= LEAST_BYTES:
            return False
        is_large = math.prod(self.shape) * DTYPES[self.dtype].itemsize >= _LEAST_UNASKED_BYTES
        return self.slice.shape[0] >= _LEAST_ROWS and (is_large or rows is RowChanges.IN_CHECKPOINTS)


@dataclass(slots=True)
class BaseUse:
    """Counts what a base has been used for, to tell when a new one costs less."""

    looks: int = 0
    uses: int = 0
    spent: int = 0  # the bytes of changes in those uses
    saved: object = None  # the checksums that its items had at the last checkpoint

    def is_worth_keeping(self, size: int, changed: int, counts: bool) -> bool:
        """Changes add up. So the mean cost of a use is lowest when the next would cost as much as that mean."""
        self.looks += 1
        is_cheaper = not counts or changed * (self.uses + 1) < _BASE_COST * size + self.spent
        self.uses, self.spent = self.uses + counts, self.spent + counts * changed
        return is_cheaper and changed <= _MOST_ROWS * size


@dataclass(slots=True)
class ChangeHistory:
    is_frozen: bool
    is_steady: bool
    checksum: object = None  # in the last snapshot, if it lay in the buffer
    shape: Shape = ()
    is_resized: bool = False  # it took the place of an item of another shape
    is_table: bool = False
    sample: Array | None = None  # some of its rows, in the last snapshot
    saved_sample: Array | None = None  # and in the last checkpoint
    _sparse_count: int = 0  # snapshots in a row that have found few of those changed
    _unchanged_count: int = 0  # snapshots in a row that have found it unchanged
    _changes_while_steady: int = 0  # changes while it was steady

    @property
    def _unchanged_needed(self) -> int:
        """The number grows, or weights that change at every eighth step would move to and fro for ever."""
        return min((1 if self.is_frozen else 2) << 2 * self._changes_while_steady, _MOST_UNCHANGED)

    def resized(self, shape: Shape) -> "ChangeHistory":
        """A value that has a new shape each time, like a growing table, is not steady."""
        return ChangeHistory(
            self.is_frozen, bool(self._unchanged_count) or not self.is_resized, shape=shape, is_resized=True
        )

    def saw(self, is_unchanged: bool) -> None:
        if is_unchanged:
            self._unchanged_count += 1
            self.is_steady |= self._unchanged_count >= self._unchanged_needed
            return
        if self.is_steady:  # one `assign` to a weight that has long been frozen does not end that
            self.is_steady = self.is_frozen and self._unchanged_count >= self._unchanged_needed
            self._changes_while_steady = min(self._changes_while_steady + 1, 8)
        self._unchanged_count = 0

    def saw_sample(self, sample: Array) -> None:
        """Takes some rows of an item that lies in the buffer."""
        is_sparse = self.sample is not None and changed_share(self.sample, sample) <= _FEW_ROWS
        self.sample, self._sparse_count = sample, (self._sparse_count + 1) * is_sparse
        if self._sparse_count >= min(1 << 2 * self._changes_while_steady, _MOST_UNCHANGED) // 4 + 1:
            self.is_table = self.is_steady = True

    def outgrew_new_base(self, share: float) -> None:
        """Takes the share of its rows that had changed at the first look at a base, which has been given up."""
        if share > _MOST_ROWS:
            self.is_table = self.is_steady = False
            self.sample, self._sparse_count = None, 0
            self._changes_while_steady = min(self._changes_while_steady + 1, 8)


def changed_share(before: Array, now: Array) -> float:
    return float((before != now).any(axis=1).mean())


def stored_steadiness(catalog: Catalog) -> dict[tuple[str, Slice], bool]:
    """Tells whether each large piece of a checkpoint was steady. A save can then make the same files again."""
    if catalog.manifest is None or catalog.manifest.foreign:
        return {}
    files = catalog.manifest.files
    return {
        (key, piece.slice): bool(files[piece.file].sha256)
        for key, tensor in catalog.index.tensors.items()
        for piece in tensor.pieces
        if piece.size > LEAST_BYTES or files[piece.file].sha256
    }
