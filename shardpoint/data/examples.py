"""Examples that can be fetched by their index, and how some of them become a batch."""

import copy
from collections.abc import Iterable, Mapping
from typing import Self

import numpy as np
import tensorflow as tf

from shardpoint.data.chunks import ChunkCache, ChunkedFiles
from shardpoint.data.prints import column_print
from shardpoint.data.source import Transform, each, leaves
from shardpoint.data.tables import Column, by_position, is_a
from shardpoint.errors import UsageError
from shardpoint.format.dtypes import Array, Nest


class Examples:
    """Holds anything with len() and integer indexing, or a tuple or dict of such."""

    def __init__(self, examples: Nest) -> None:
        self._columns = each(by_position, examples)
        columns = leaves(self._columns)
        lengths = set(map(_length, columns))
        if len(lengths) != 1 or not min(lengths):
            raise UsageError(f"examples must not be empty, and their parts must be equally long, not {sorted(lengths)}")
        self.length = lengths.pop()
        self.first = 0  # where they begin in the columns
        self.files = [column for column in columns if isinstance(column, ChunkedFiles)]

    @property
    def runs_python(self) -> bool:
        return not all(
            isinstance(one, np.ndarray | list | ChunkedFiles) or tf.is_tensor(one) for one in leaves(self._columns)
        )

    def part(self, start: int, stop: int) -> Self:
        part = copy.copy(self)
        part.first, part.length = self.first + start, stop - start
        return part

    def prints(self, length: int) -> list[int]:
        """Gives a fingerprint of each column of the first so many."""
        return [column_print(column, self.first, self.first + length) for column in leaves(self._columns)]

    def in_chunks(self) -> Self:
        cached = copy.copy(self)
        cached._columns = each(lambda one: ChunkCache(one) if isinstance(one, ChunkedFiles) else one, self._columns)
        return cached

    def expect(self, indices: Array) -> None:
        """Begins to read the chunks that hold them."""
        for column in leaves(self._columns):
            if isinstance(column, ChunkCache):
                column.expect(indices + self.first)

    def fetched(self, indices: Array) -> "Examples":
        return Examples(each(lambda column: _rows(column, indices + self.first), self._columns))

    def batch(self, indices: Array, transform: Transform | None = None, seeds: Iterable[int] = ()) -> Nest:
        indices = indices + self.first
        if transform is None:
            return each(lambda column: _stacked(_take(column, indices)), self._columns)
        taken = each(lambda column: _rows(column, indices), self._columns)
        examples = (each(lambda column, row=row: column[row], taken) for row in range(len(indices)))  # type: ignore[misc]
        return _stacked([transform(example, int(seed)) for example, seed in zip(examples, seeds, strict=True)])


def _length(column: Column) -> int:
    if isinstance(column, tf.RaggedTensor) or is_a(column, "scipy.sparse", "spmatrix", "sparray"):
        return int(column.shape[0])
    if not (hasattr(column, "__len__") and hasattr(column, "__getitem__")) or isinstance(column, str | bytes):
        raise UsageError(
            f"a {type(column).__name__} cannot be examples. They need len() and integer indexing, or are a tuple or "
            "dict of such, a tf.data.Dataset, a keras.utils.PyDataset, shardpoint.TFRecords or shardpoint.Parquet"
        )
    return len(column)


def _take(column: Column, indices: Array) -> Nest:
    if isinstance(column, np.ndarray):
        return column[indices]
    if isinstance(column, ChunkCache):
        return column.take(indices)
    if tf.is_tensor(column):
        return tf.gather(column, indices)
    if is_a(column, "scipy.sparse", "spmatrix", "sparray"):
        return column.tocsr()[indices].toarray()
    if hasattr(column, "__getitems__"):
        return column.__getitems__(indices.tolist())
    return [column[index] for index in indices.tolist()]


def _rows(column: Column, indices: Array) -> Nest:
    taken = _take(column, indices)
    return list(taken) if isinstance(taken, tuple) else taken


def _stacked(rows: Nest) -> Nest:
    if isinstance(rows, Mapping):
        return {key: _stacked(column) for key, column in rows.items()}
    if (
        isinstance(rows, np.ndarray)
        and rows.dtype == object
        and rows.ndim == 1
        and isinstance(rows[0], np.ndarray | list)
    ):
        rows = list(rows)
    if not isinstance(rows, list):
        return rows
    first = rows[0]
    if isinstance(first, Mapping):
        return {key: _stacked([row[key] for row in rows]) for key in first}
    if isinstance(first, tuple):
        values = [_stacked(list(column)) for column in zip(*rows, strict=True)]
        return type(first)(*values) if hasattr(first, "_fields") else tuple(values)
    if isinstance(first, bytes | str):
        return np.array(rows, object)  # NumPy's own strings would drop trailing zero bytes
    if all(row is None for row in rows):
        return None
    if any(row is None for row in rows):
        raise UsageError("an example has a null, or None, where a number is needed. Fill it in with map=")
    try:
        stacked = np.stack(rows)
    except ValueError as error:
        raise UsageError(f"the examples of a batch differ in shape. Pad them in map=: {error}") from error
    is_python = isinstance(first, float | list) and not isinstance(first, np.generic)
    return stacked.astype(np.float32) if is_python and stacked.dtype == np.float64 else stacked  # as TensorFlow would
