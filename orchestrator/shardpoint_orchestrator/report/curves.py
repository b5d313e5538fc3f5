"""A value for each step of a run, kept on disk, since a month has too many steps for memory."""

import bisect
import math
from array import array
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from shardpoint.format.dtypes import Array

_BUFFERED_NUMBERS = 1 << 13
_ROW_BYTES = 16
_CHUNK_ROWS = 1 << 18


class Curve:
    """Holds rows of a step and a value, in the order of the steps. NaN stands for a value that is not finite."""

    def __init__(self, path: Path) -> None:
        self._path, self._buffer, self._written = path, array("d"), 0
        self.last_step = -1
        path.touch()

    def __len__(self) -> int:
        return self._written + len(self._buffer) // 2

    def add(self, step: int, value: float | None) -> None:
        """Replaces the value of the last step, if this is the same."""
        if step == self.last_step:
            self.drop_after(step - 1)
        self._buffer.extend((step, math.nan if value is None else value))
        self.last_step = step
        if len(self._buffer) >= _BUFFERED_NUMBERS:
            self._flush()

    def drop_after(self, step: int) -> tuple[int, float]:
        """Removes the later steps, and gives their number and the sum of their values."""
        if self.last_step <= step:
            return 0, 0.0
        before = len(self)
        kept = bisect.bisect_right(range(before), step, key=lambda row: self._rows(row, 1)[0, 0])
        total = sum(float(rows[:, 1].sum()) for rows in self.chunks(kept))
        with self._path.open("r+b") as file:
            file.truncate(kept * _ROW_BYTES)
        self._written, self.last_step = kept, int(self._rows(kept - 1, 1)[0, 0]) if kept else -1
        return before - kept, total

    def chunks(self, start: int = 0, rows: int = _CHUNK_ROWS) -> Iterator[Array]:
        return (self._rows(at, rows) for at in range(start, len(self), rows))

    def sample(self, most: int) -> list[tuple[int, float | None]]:
        """Gives every row, or of a longer curve every nth, counted back from the last."""
        stride = max(-(-len(self) // most), 1)
        chunks = self.chunks((len(self) - 1) % stride, stride * max(_CHUNK_ROWS // stride, 1))
        rows = (row for chunk in chunks for row in chunk[::stride].tolist())
        return [(int(step), None if math.isnan(value) else value) for step, value in rows]

    def means(self, most: int) -> list[tuple[int, float]]:
        """Cuts it into at most so many stretches. Gives the last step and the mean of each one's finite values."""
        stretches = self.chunks(rows=max(-(-len(self) // most), 1))
        finite = (rows[~np.isnan(rows[:, 1])] for rows in stretches)
        return [(int(rows[-1, 0]), float(rows[:, 1].mean())) for rows in finite if len(rows)]

    def _rows(self, start: int, count: int) -> Array:
        self._flush()
        count = min(count, self._written - start)
        return np.fromfile(self._path, np.float64, 2 * count, offset=start * _ROW_BYTES).reshape(-1, 2)

    def _flush(self) -> None:
        if self._buffer:
            with self._path.open("ab") as file:
                self._buffer.tofile(file)
            self._written, self._buffer = len(self), array("d")
