"""Who writes which bytes. Every worker works out its own part from the same list, with no exchange."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardpoint.format.dtypes import DTYPES, Shape
from shardpoint.format.slices import MAX_SLICED_RANK, Slice, owned_rows

FILE_BYTES = 32 << 20
MAX_FILES = 511  # of the workers, unless there are more workers; the coordinator adds one
_MIN_CUT_BYTES = 4096  # a smaller piece is not worth two more entries in the index


class Spec(NamedTuple):
    """A tensor that is the same on all replicas, or whose rows are spread over the workers."""

    key: str
    dtype: str
    shape: Shape
    sharded: bool = False

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype].itemsize


class Cut(NamedTuple):
    """A slice that is contiguous in its tensor."""

    spec: Spec
    slice: Slice
    size: int


def plan_files(specs: Sequence[Spec], rank: int, workers: int) -> list[list[Cut]]:
    """One worker's data files: an equal share of the replicated bytes, and its rows of the sharded ones."""
    replicated = [_cut(spec, Slice.whole(spec.shape)) for spec in specs if not spec.sharded]
    mine = [cut for share, cut in _divide(replicated, workers) if share == rank]
    for spec in specs:
        if spec.sharded and (rows := owned_rows(spec.shape, rank, workers)).size:
            mine.append(_cut(spec, rows))
    count = min(math.ceil(sum(cut.size for cut in mine) / FILE_BYTES), MAX_FILES // workers) or 1
    files: dict[int, list[Cut]] = {}
    for file, cut in _divide(mine, count):
        files.setdefault(file, []).append(cut)
    return list(files.values())


def _cut(spec: Spec, part: Slice) -> Cut:
    return Cut(spec, part, part.size * spec.itemsize)


def _divide(cuts: list[Cut], shares: int) -> Iterator[tuple[int, Cut]]:
    """Deals the cuts out in order, splitting those that cross the end of a share."""
    each = math.ceil(sum(cut.size for cut in cuts) / shares) or 1
    done = 0
    for rest in cuts:
        while True:
            share = min(done // each, shares - 1)
            first, remainder = _split(rest, (share + 1) * each - done)
            yield share, first
            done += first.size
            if remainder is None:
                break
            rest = remainder


def _split(cut: Cut, room: int) -> tuple[Cut, Cut | None]:
    shape = cut.slice.shape
    if cut.size < room + _MIN_CUT_BYTES or not DTYPES[cut.spec.dtype].sliceable or len(shape) > MAX_SLICED_RANK:
        return cut, None
    axis = next(axis for axis, length in enumerate(shape) if length > 1)
    rows = math.ceil(room / (cut.size // shape[axis]))
    if rows >= shape[axis]:
        return cut, None
    return _cut(cut.spec, cut.slice.along(axis, 0, rows)), _cut(
        cut.spec, cut.slice.along(axis, rows, shape[axis] - rows)
    )
