"""Who writes which bytes. Every worker works out its own part from the same list, with no exchange."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from shardpoint.format.dtypes import DTYPES, Shape
from shardpoint.format.index import Piece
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


class WriteItem(NamedTuple):
    """A slice that is contiguous in its tensor, and its place in one of the worker's files, which it numbers from 0."""

    key: str
    dtype: str
    shape: Shape  # of the whole tensor
    piece: Piece


def plan_files(specs: Sequence[Spec], rank: int, workers: int) -> list[list[WriteItem]]:
    """One worker's data files: an equal share of the replicated bytes, and its rows of the sharded ones."""
    replicated = [(spec, Slice.whole(spec.shape)) for spec in specs if not spec.sharded]
    mine = [(spec, part) for share, spec, part in _divide(replicated, workers) if share == rank]
    for spec in specs:
        if spec.sharded and (rows := owned_rows(spec.shape, rank, workers)).size:
            mine.append((spec, rows))
    count = min(math.ceil(_bytes(mine) / FILE_BYTES), MAX_FILES // workers) or 1
    files: list[list[WriteItem]] = []
    for number, (_, parts) in enumerate(groupby(_divide(mine, count), itemgetter(0))):
        files.append([])
        offset = 0
        for _, spec, part in parts:
            piece = Piece(part, number, offset, part.size * spec.itemsize, crc=0)
            files[number].append(WriteItem(spec.key, spec.dtype, spec.shape, piece))
            offset += piece.size
    return files


def _bytes(parts: list[tuple[Spec, Slice]]) -> int:
    return sum(part.size * spec.itemsize for spec, part in parts)


def _divide(parts: list[tuple[Spec, Slice]], shares: int) -> Iterator[tuple[int, Spec, Slice]]:
    """Deals the slices out in order, splitting those that cross the end of a share."""
    each = math.ceil(_bytes(parts) / shares) or 1
    done = 0
    for spec, rest in parts:
        while True:
            share = min(done // each, shares - 1)
            first, remainder = _split(spec, rest, (share + 1) * each - done)
            yield share, spec, first
            done += first.size * spec.itemsize
            if remainder is None:
                break
            rest = remainder


def _split(spec: Spec, part: Slice, room: int) -> tuple[Slice, Slice | None]:
    shape, size = part.shape, part.size * spec.itemsize
    if size < room + _MIN_CUT_BYTES or not DTYPES[spec.dtype].sliceable or len(shape) > MAX_SLICED_RANK:
        return part, None
    axis = next(axis for axis, length in enumerate(shape) if length > 1)
    rows = math.ceil(room / (size // shape[axis]))
    if rows >= shape[axis]:
        return part, None
    return part.along(axis, 0, rows), part.along(axis, rows, shape[axis] - rows)
