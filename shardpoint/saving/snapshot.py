"""One worker's part of a snapshot, and the memory that holds it. No TensorFlow, so that a keeper can import it."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from shardpoint.format.dtypes import Array
from shardpoint.format.index import Piece
from shardpoint.plan.arrangement import FileId
from shardpoint.plan.reports import Digest, WorkerReport


class Block(NamedTuple):
    memory: Array
    handle: Any = None  # by which other processes can have it


class SteadyFile(NamedTuple):
    """Holds a data file that is never written to again. Snapshots share it for as long as its tensors do not change."""

    block: Block
    digest: Digest
    checksums: list[tuple[int, bytes]]  # of each item, as in a report
    non_finite: list[str]  # the keys with NaN or infinity


class Buffer(Protocol):
    def reserve(self, size: int, steady: int = 0) -> Array:
        """Gives at least so many bytes, for a snapshot with `steady` more. What the buffer held is then void."""

    def allocate(self, size: int) -> Block: ...

    def complete(self, snapshot: "Snapshot") -> None: ...

    def settle(self) -> float:
        """Waits until they are as safe as they will get. Gives the seconds of work that this took elsewhere."""


def suits(capacity: int, size: int) -> bool:
    """Tells whether a buffer is large enough, and not so large that it should make room for steady files."""
    return size <= capacity <= size + size // 4 + (1 << 18)


class PrivateBuffer:
    def __init__(self) -> None:
        self._memory = np.empty(0, np.uint8)

    def reserve(self, size: int, steady: int = 0) -> Array:
        if not suits(len(self._memory), size):
            self._memory = np.empty(0, np.uint8)  # free the old one first
            self._memory = np.empty(size, np.uint8)
        return self._memory

    def allocate(self, size: int) -> Block:
        return Block(np.empty(size, np.uint8))

    def complete(self, snapshot: "Snapshot") -> None:
        pass

    def settle(self) -> float:
        return 0.0


@dataclass(frozen=True)
class Snapshot:
    ranks: tuple[int, ...]  # whose files it holds: the worker that took it, and any that it covers
    report: WorkerReport
    memory: Array
    offsets: dict[FileId, int]  # where each file in `memory` begins
    steady: dict[FileId, SteadyFile]  # the other files
    is_sharded: bool = False  # it holds bytes that no other worker has

    @property
    def rank(self) -> int:
        return self.ranks[0]

    def file(self, number: int) -> Array:
        if steady := self.steady.get((self.rank, number)):
            return steady.block.memory
        start = self.offsets[self.rank, number]
        return self.memory[start : start + self.report.files[number]]

    def bytes_of(self, piece: Piece) -> Array:
        return self.file(piece.file)[piece.offset : piece.offset + piece.size]
