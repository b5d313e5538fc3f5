"""Examples that can be fetched by their index, and how some of them become a batch."""

import contextlib
import copy
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
import tensorflow as tf

from shardpoint.data.arrow import Column
from shardpoint.data.chunks import ChunkCache, ChunkedFiles
from shardpoint.data.mapping import Mapper
from shardpoint.data.prints import column_print
from shardpoint.data.source import Transform, each, leaves
from shardpoint.data.stacking import NullError, Stacker, name_of, nulls, uneven_in
from shardpoint.data.tables import HuggingFace, by_position, is_a, is_table
from shardpoint.errors import UsageError
from shardpoint.format.dtypes import Array, Nest
from shardpoint.objects.randomness import python_held

_PROBED = 32  # examples, on which `map` shows which of its results are lists of different lengths


class Examples:
    """Holds anything with len() and integer indexing, or a tuple or dict of such."""

    def __init__(self, examples: Nest, where: Callable[[int], str] | None = None) -> None:
        """`where` says for people where the example of an index comes from."""
        self._columns = each(by_position, examples)
        columns = leaves(self._columns)
        lengths = set(map(_length, columns))
        if len(lengths) != 1 or not min(lengths):
            raise UsageError(f"examples must not be empty, and their parts must be equally long, not {sorted(lengths)}")
        self.length = lengths.pop()
        self.first = 0  # where they begin in the columns
        self.files = [column for column in columns if isinstance(column, ChunkedFiles)]
        self.is_table = bool(self.files or where) or any(map(is_table, leaves(examples)))
        self._where = where or (self.files[0].where if self.files else "row {}".format)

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
        indices, where = indices + self.first, self._where
        return Examples(each(lambda column: _rows(column, indices), self._columns), lambda row: where(indices[row]))

    def each_at(self, indices: Array) -> list[Nest]:
        taken = each(lambda column: _rows(column, indices + self.first), self._columns)
        return [each(lambda column, row=row: column[row], taken) for row in range(len(indices))]  # type: ignore[misc]

    def stacker(self, transform: Transform | None) -> Stacker:
        """Finds out, in the same way on every worker, which parts of a batch must be ragged."""
        telling = [row for column in leaves(self._columns) for row in _uneven_rows(column)]
        if not telling:
            return Stacker()
        examples = self.each_at(np.array([*(row - self.first for row in telling), *range(min(_PROBED, self.length))]))
        with python_held():
            mapped = (
                [transform(one, seed) for seed, one in enumerate(copy.deepcopy(examples))] if transform else examples
            )
        stack = Stacker(list(uneven_in(mapped)))
        for example in mapped[: len(telling)]:  # so that it knows the types, should its first lists all be empty
            with contextlib.suppress(NullError, UsageError):
                stack([example])
        return stack

    def batch(self, indices: Array, stack: Stacker, mapper: Mapper | None = None, seeds: Sequence[int] = ()) -> Nest:
        stack.allows_none = False
        if mapper is None:
            rows = each(lambda column: _rows(column, indices + self.first), self._columns)
        else:
            rows = mapper(self.each_at(indices), seeds)
        try:
            return stack(rows)
        except NullError as error:
            self._refuse_null(indices, error.path, rows if mapper else None)
        stack.allows_none = True
        try:
            return stack(rows)
        except NullError as error:
            raise UsageError(f"some examples of a batch have None in {name_of(error.path) or 'them'}") from None

    def _refuse_null(self, indices: Array, path: tuple[object, ...], mapped: list[Nest] | None) -> None:
        """Raises if the missing part is one that the examples came with."""
        examples = self.each_at(indices)
        lacking = [row for row, one in enumerate(mapped or examples) if path in nulls(one)]
        found = [set(nulls(examples[row])) for row in lacking]
        causes = sorted(set.intersection(*found), key=lambda one: name_of(one) != name_of(path)) if found else []
        if causes and (self.is_table or len(lacking) < len(examples)):
            name = name_of(tuple(key for key in causes[0] if isinstance(key, str)))
            raise UsageError(
                f"{f'the column {name}' if name else 'an example'} has a null in "
                f"{self._where(int(indices[lacking[0]]) + self.first)}, and no value can stand for it. Fill it in with "
                "map=, which gets it as None, or leave the column out"
            ) from None


def _uneven_rows(column: Column) -> list[int]:
    """Gives a few rows that show lists of different lengths, if it has those."""
    if isinstance(column, ChunkCache):
        return column.files.uneven_rows()
    if isinstance(column, ChunkedFiles | HuggingFace):
        return column.uneven_rows()
    if not (
        isinstance(column, list) or (isinstance(column, np.ndarray) and column.dtype == object and column.ndim == 1)
    ):
        return []
    first = next((row for row in column if row is not None), None)
    if isinstance(first, dict | tuple):
        return [0] * any(uneven_in(list(column[:_PROBED])))
    if not (isinstance(first, list) or (isinstance(first, np.ndarray) and first.ndim)):
        return []
    rows = [number for number, row in enumerate(column) if row is not None]
    ends = [choose(rows, key=lambda number: len(column[number])) for choose in (min, max)]
    return ends * (ends[0] != ends[1] or any(uneven_in(list(column[:_PROBED]))))


def _length(column: Column) -> int:
    if isinstance(column, tf.RaggedTensor) or is_a(column, "scipy.sparse", "spmatrix", "sparray"):
        return int(column.shape[0])
    if not (hasattr(column, "__len__") and hasattr(column, "__getitem__")) or isinstance(column, str | bytes):
        raise UsageError(
            f"a {type(column).__name__} cannot be examples. They need len() and integer indexing, or are a tuple or "
            "dict of such, a tf.data.Dataset, a keras.utils.PyDataset, a ray.data.Dataset, "
            "shardpoint.TFRecords or shardpoint.Parquet"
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
