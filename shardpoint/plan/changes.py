"""Whether an item is worth a steady file, going by what it has done so far. A wrong guess costs only time."""

from dataclasses import dataclass
from typing import NamedTuple

from shardpoint.format.dtypes import Shape
from shardpoint.format.manifest import Catalog
from shardpoint.format.slices import Slice
from shardpoint.plan.writes import WriteItem

LEAST_BYTES = 64 << 10  # up to here, an item costs less to write again than to keep track of
_MOST_UNCHANGED = 256


class ItemId(NamedTuple):
    key: str
    slice: Slice
    dtype: str
    shape: Shape
    size: int

    @classmethod
    def of(cls, item: WriteItem) -> "ItemId":
        return cls(item.key, item.piece.slice, item.dtype, item.shape, item.piece.size)


@dataclass(slots=True)
class ChangeHistory:
    is_frozen: bool
    is_steady: bool
    checksum: object = None  # in the last snapshot, if it lay in the buffer
    shape: Shape = ()
    is_resized: bool = False  # it took the place of an item of another shape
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
