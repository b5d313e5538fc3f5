"""Which byte ranges fill a wanted slice, and which checksums vouch for them."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from shardpoint.format.dtypes import Shape
from shardpoint.format.index import NO_CHECKSUM, Piece
from shardpoint.format.slices import Slice

REQUEST_BYTES = 16 << 20


class ReadItem(NamedTuple):
    key: str
    slice: Slice
    padded: Shape | None = None  # the shape of its memory, where that has more rows than the slice
    common: bool = False  # every worker wants the same
    is_box: bool = False  # every worker wants a box of its own

    @property
    def shape(self) -> Shape:
        return self.slice.shape if self.padded is None else self.padded


class Read(NamedTuple):
    key: str
    file: int
    offset: int
    size: int
    crc: int  # the running checksum before the range
    checks: Sequence[tuple[int, int]]  # positions in the range, and the running checksum at each
    skip: int  # bytes before the wanted ones
    target: memoryview  # where the wanted ones go


def plan_reads(key: str, piece: Piece, block_bytes: int, skip: int, target: memoryview) -> Iterator[Read]:
    """Fills `target` from `skip` bytes into a piece, reading whole blocks. An empty target checks all of it."""
    if piece.crc == NO_CHECKSUM:
        for start in range(0, len(target) or piece.size, REQUEST_BYTES):
            part = target[start : start + REQUEST_BYTES]
            size = len(part) or min(REQUEST_BYTES, piece.size - start)
            yield Read(key, piece.file, piece.offset + skip + start, size, 0, (), 0, part)
        return
    if not piece.blocks:
        yield Read(key, piece.file, piece.offset, piece.size, 0, [(piece.size, piece.crc)], skip, target)
        return
    running = (0, *struct.unpack(f"<{len(piece.blocks) // 4}I", piece.blocks), piece.crc)
    stop = skip + len(target) if len(target) else piece.size
    first, last = skip // block_bytes, -(-stop // block_bytes)
    stride = REQUEST_BYTES // block_bytes
    for block in range(first, last, stride):
        ends = range(block + 1, min(block + stride, last) + 1)
        start = block * block_bytes
        checks = [(min(end * block_bytes, piece.size) - start, running[end]) for end in ends]
        size = checks[-1][0]
        part = target[max(start - skip, 0) : start + size - skip]
        yield Read(key, piece.file, piece.offset + start, size, running[block], checks, max(skip - start, 0), part)


def requests(reads: Iterable[Read]) -> list[list[Read]]:
    """Joins neighbours, so that many small tensors cost one request."""
    joined: list[list[Read]] = []
    for read in sorted((read for read in reads if read.size), key=lambda read: (read.file, read.offset)):
        last = joined[-1][-1] if joined else None
        follows = last is not None and (last.file, last.offset + last.size) == (read.file, read.offset)
        if follows and read.offset + read.size - joined[-1][0].offset <= REQUEST_BYTES:
            joined[-1].append(read)
        else:
            joined.append([read])
    return joined


def rounds(reads: Iterable[Read], size: int) -> Iterator[list[Read]]:
    """Gives consecutive groups of about `size` bytes, a block to each read, so that many workers can share a group."""
    group: list[Read] = []
    filled = 0
    for read in (block for whole in reads for block in _blocks(whole)):
        group.append(read)
        filled += read.size
        if filled >= size:
            yield group
            group, filled = [], 0
    if group:
        yield group


def _blocks(read: Read) -> Iterator[Read]:
    if not read.checks:
        yield read
    for (start, before), (end, after) in pairwise([(0, read.crc), *read.checks]):
        target = read.target[max(start - read.skip, 0) : end - read.skip]
        size, skip = end - start, max(read.skip - start, 0)
        yield Read(read.key, read.file, read.offset + start, size, before, [(size, after)], skip, target)
