"""Files that are read in chunks: runs of examples that one request fetches."""

import abc
import copy
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from shardpoint.data.files import File
from shardpoint.format.dtypes import Array, Nest

CHUNK_BYTES = 2 << 20  # the blocks order depends on it
_KEPT_BYTES = 192 << 20
_FETCH_THREADS = 4


class ChunkedFiles(abc.ABC):
    """Examples in files. A subclass sets the attributes."""

    has_random_access = False  # whether one example can be fetched without its chunk
    files: list[File]
    starts: Array  # the index of each chunk's first example, and then the number of examples
    file_starts: Array  # the same for each file
    sizes: Array  # of each chunk, in bytes once it is unpacked

    def __len__(self) -> int:
        return int(self.starts[-1])

    def where(self, index: int) -> str:
        """Names an example's file and its row there."""
        file = int(np.searchsorted(self.file_starts, index, side="right")) - 1
        return f"row {index - self.file_starts[file]} of {self.files[file].url}"

    def uneven_rows(self) -> list[int]:
        """Gives a few examples that show lists of different lengths, if it has those."""
        return []

    @abc.abstractmethod
    def load(self, chunk: int) -> Nest:
        """Reads and verifies it. It gives a column, or a dict of them."""


def grouped(numbers: Array) -> Iterator[tuple[int, Array]]:
    order = np.argsort(numbers, kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1):
        yield int(numbers[places[0]]), places


def first_of_each_chunk(offsets: Sequence[int] | Array) -> Array:
    return np.flatnonzero(np.diff(np.asarray(offsets, np.int64) // CHUNK_BYTES, prepend=-1))


class ChunkCache:
    """Keeps the chunks that the last two calls named, and as many older ones as fit."""

    def __init__(self, files: ChunkedFiles) -> None:
        self.files = files
        self._chunks: OrderedDict[int, Future[Nest]] = OrderedDict()
        self._expected: set[int] = set()
        self._bytes = 0
        self._pool = ThreadPoolExecutor(_FETCH_THREADS, "shardpoint-chunks")

    def _numbers(self, indices: Array) -> Array:
        return np.searchsorted(self.files.starts, indices, side="right") - 1

    def _fetch(self, number: int) -> Future[Nest]:
        if number not in self._chunks:
            self._chunks[number] = self._pool.submit(self.files.load, number)
            self._bytes += int(self.files.sizes[number])
        self._chunks.move_to_end(number)
        return self._chunks[number]

    def expect(self, indices: Array) -> None:
        before, self._expected = self._expected, set(np.unique(self._numbers(indices)).tolist())
        for number in self._expected:
            self._fetch(number)
        for number in [number for number in self._chunks if number not in before and number not in self._expected]:
            if self._bytes > _KEPT_BYTES:
                del self._chunks[number]
                self._bytes -= int(self.files.sizes[number])

    def take(self, indices: Array) -> Nest:
        groups = [(self._fetch(number), number, places) for number, places in grouped(self._numbers(indices))]
        parts = [
            (chunk.result(), indices[places] - self.files.starts[number], places) for chunk, number, places in groups
        ]
        return _picked(parts, len(indices))


def _picked(parts: list[tuple[Nest, Array, Array]], count: int) -> Nest:
    """Takes some chunks, each with rows of it and the places that those get."""
    first = parts[0][0]
    if isinstance(first, dict):
        return {name: _picked([(chunk[name], *where) for chunk, *where in parts], count) for name in first}  # type: ignore[misc]
    if all(isinstance(chunk, np.ndarray) and chunk.shape[1:] == first.shape[1:] for chunk, _, _ in parts):
        joined = np.empty((count, *first.shape[1:]), first.dtype)
        for chunk, rows, places in parts:
            joined[places] = chunk[rows]
        return joined
    listed: list[object] = [None] * count
    for chunk, rows, places in parts:
        for row, place in zip(rows.tolist(), places.tolist(), strict=True):
            listed[place] = copy.deepcopy(chunk[row])  # `map` may change it, and the chunk may be used again
    return listed
