"""Cutting the blocks of one execution into windows: runs of a fixed number of rows, which are shuffled within.

Nothing here depends on where the blocks begin and end.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from crc32c import crc32c

from shardpoint.data import arrow

_MOST_ROWS, _MOST_BYTES = 1 << 14, 64 << 20  # of a window
_PRINTED_ROWS = 256  # of each


class Window(NamedTuple):
    rows: pa.Table
    start: int  # in the pass
    is_last: bool
    prints: list[int]  # of each column, up to here. The lowest bit says whether its rows have differed


class Execution:
    """Holds the blocks of one pass, of which it has read the first."""

    def __init__(self, blocks: Iterator[pa.Table], joined: Callable[[list[pa.Table]], pa.Table]) -> None:
        self._joined = joined
        self._first: list[pa.Table] = []
        self._rest = (block for block in blocks if len(block))
        rows = size = 0
        while rows < _MOST_ROWS and size < _MOST_BYTES and (block := next(self._rest, None)) is not None:
            self._first.append(block)
            rows, size = rows + len(block), size + block.nbytes
        self.beginning = joined(self._first) if rows else None
        self.fitting = min(1 << max(_MOST_BYTES * rows // max(size, 1), 1).bit_length() - 1, _MOST_ROWS)

    def sample(self, count: int) -> pa.Table:
        """Gives so many first rows, and then a few that show which columns are lists of different lengths."""
        assert self.beginning is not None
        first = np.arange(count) % len(self.beginning)
        return self.beginning.take([*first, *arrow.uneven_rows([(0, self.beginning)])])

    def windows(self, size: int) -> Iterator[Window]:
        held, count, start, prints = list[pa.Table](), 0, 0, dict[str, int]()
        blocks, self._first, self.beginning = itertools.chain(self._first, self._rest, [None]), [], None
        for block in blocks:
            if block is not None:
                held, count = [*held, block], count + len(block)
            while count > (0 if block is None else size):  # one more row shows that this window is not the last
                rows, held = (table := self._joined(held))[:size], [table[size:]]
                count -= len(rows)
                prints = {name: _print(rows[name], prints.get(name, 0)) for name in sorted(rows.column_names)}
                yield Window(rows, start, not count, list(prints.values()))
                start += len(rows)


def _print(column: pa.ChunkedArray, before: int) -> int:
    places = np.linspace(0, len(column) - 1, min(len(column), _PRINTED_ROWS)).round().astype(np.int64)
    ends = np.cumsum([len(chunk) for chunk in column.chunks])
    chunks = np.searchsorted(ends, places, side="right")
    some = [
        arrow.plain(column.chunk(n).take(places[chunks == n] - ends[n] + len(column.chunk(n))))
        for n in np.unique(chunks).tolist()
    ]
    values = pa.concat_arrays(some)
    crc = crc32c(pa.record_batch([values], ["values"]).serialize(), before >> 1)
    return crc << 1 | before & 1 | (not values[1:].equals(values[:-1]))
