"""Who writes which bytes. Every worker works out its own part from the same list, with no exchange."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from shardpoint.format.dtypes import DTYPES, Shape
from shardpoint.format.index import Piece
from shardpoint.format.manifest import BLOCK_BYTES
from shardpoint.format.placement import REPLICATED, Placement, Sharded
from shardpoint.format.slices import MAX_SLICED_RANK, Slice

FILE_BYTES = 32 << 20
MAX_FILES = 511  # of the workers, unless there are more workers; the coordinator adds one
_DOZEN = 12  # frozen files come in dozens, which most small groups of workers can share equally
_MAX_FROZEN_FILES = 21 * _DOZEN
_STRIPS = 16  # of a box, at the most
_MIN_STRIP_BYTES = 64 << 10
_MIN_CUT_BYTES = 4096  # a smaller piece is not worth two more entries in the index


class Spec(NamedTuple):
    """Holds a tensor that is the same on all replicas, or that is spread over the workers."""

    key: str
    dtype: str
    shape: Shape
    placement: Placement = REPLICATED
    is_frozen: bool = False  # it is large, and no optimizer has it. That is only a guess that it will not change

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype].itemsize


class WriteItem(NamedTuple):
    """Places a slice of a tensor in one of the worker's files, which it numbers from 0."""

    key: str
    dtype: str
    shape: Shape  # of the whole tensor
    piece: Piece


class Target(NamedTuple):
    path: str
    source: str | None = None  # a stored file that should have the same bytes


def plan_files(specs: Sequence[Spec], rank: int, workers: int) -> list[list[WriteItem]]:
    """Gives one worker's data files: an equal share of the replicated bytes, and its box of the sharded ones."""
    replicated = [(spec, Slice.whole(spec.shape)) for spec in specs if not isinstance(spec.placement, Sharded)]
    frozen = _frozen_files([one for one in replicated if one[0].is_frozen], workers)
    others = [one for one in replicated if not one[0].is_frozen]
    mine = [(spec, part) for share, spec, part in _divide(others, workers) if share == rank]
    for spec in specs:
        if isinstance(spec.placement, Sharded):
            mine += [(spec, strip) for strip in _strips(spec, spec.placement, rank)]
    count = max(min(math.ceil(_bytes(mine) / FILE_BYTES), (MAX_FILES - len(frozen)) // workers), 1)
    files = [*_cut(mine, count), *frozen[rank::workers]]
    return [in_a_row(items, number) for number, items in enumerate(files)]


def _frozen_files(parts: list[tuple[Spec, Slice]], workers: int) -> list[list[WriteItem]]:
    """They are cut before they are dealt out, so that a resume on another number of workers makes the same files."""
    if _bytes(parts) < _DOZEN * _MIN_STRIP_BYTES:
        return _cut(parts, workers)
    return _cut(parts, min(_DOZEN * math.ceil(_bytes(parts) / FILE_BYTES / _DOZEN), max(_MAX_FROZEN_FILES, workers)))


def _cut(parts: list[tuple[Spec, Slice]], count: int) -> list[list[WriteItem]]:
    return [
        [
            WriteItem(one.key, one.dtype, one.shape, Piece(part, 0, 0, part.size * one.itemsize, 0))
            for _, one, part in file
        ]
        for _, file in groupby(_divide(parts, count), itemgetter(0))
    ]


def in_a_row(items: Sequence[WriteItem], file: int) -> list[WriteItem]:
    placed, offset = [], 0
    for key, dtype, shape, piece in items:
        placed.append(WriteItem(key, dtype, shape, Piece(piece.slice, file, offset, piece.size, 0)))
        offset += piece.size
    return placed


def _strips(spec: Spec, placement: Sharded, rank: int) -> list[Slice]:
    """A worker of another layout wants a part of the box, and can read and verify only whole rows and blocks."""
    box, axis = placement.box(rank), placement.axis
    size, length = box.size * spec.itemsize, box.shape[axis]
    if not size:
        return [box] * (not rank)  # a tensor with no elements still needs its entry
    is_contiguous = math.prod(box.shape[:axis]) == 1
    can_cut = DTYPES[spec.dtype].sliceable and len(box.shape) <= MAX_SLICED_RANK
    if not can_cut or (is_contiguous and size >= 2 * _STRIPS * BLOCK_BYTES):
        return [box]
    width = -(-length // min(max(size // _MIN_STRIP_BYTES, 1), _STRIPS))
    return [box.along(axis, first, min(width, length - first)) for first in range(0, length, width)]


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
