"""One worker's part of a snapshot, and the memory that holds it. No TensorFlow, so that a keeper can import it."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from shardpoint.format.dtypes import Array
from shardpoint.plan.reports import WorkerReport


class Buffer(Protocol):
    def reserve(self, size: int) -> Array:
        """At least so many bytes. What the buffer held is void from here on."""

    def complete(self, snapshot: "Snapshot") -> None:
        """The bytes are in place."""

    def settle(self) -> float:
        """Waits until they are as safe as they will get. Gives the seconds of work that this took elsewhere."""


class PrivateBuffer:
    def __init__(self) -> None:
        self._memory = np.empty(0, np.uint8)

    def reserve(self, size: int) -> Array:
        if len(self._memory) < size:
            self._memory = np.empty(0, np.uint8)  # free the old one first
            self._memory = np.empty(size, np.uint8)
        return self._memory

    def complete(self, snapshot: "Snapshot") -> None:
        pass

    def settle(self) -> float:
        return 0.0


@dataclass(frozen=True)
class Snapshot:
    ranks: tuple[int, ...]  # whose files it holds: the worker that took it, and any that it covers
    report: WorkerReport
    memory: Array
    offsets: dict[tuple[int, int], int]  # where each file begins, by worker and its number for the file
    is_sharded: bool = False  # it holds bytes that no other worker has

    @property
    def rank(self) -> int:
        return self.ranks[0]

    def file(self, number: int) -> Array:
        start = self.offsets[self.rank, number]
        return self.memory[start : start + self.report.files[number]]
