"""From examples to each replica's share of a batch."""

import itertools
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from shardpoint.data.shuffle import example_indices, example_seeds
from shardpoint.errors import UsageError
from shardpoint.format.dtypes import Array
from shardpoint.objects.rank import Rank

T = TypeVar("T")
R = TypeVar("R")
Transform = Callable[[Any, int], Any]

_AHEAD = 2


class Examples:
    """Anything with len() and integer indexing, or a tuple or dict of such."""

    def __init__(self, examples: Any) -> None:
        self._examples = examples = _each(_by_position, examples)
        columns: list[Any] = []
        _each(columns.append, examples)
        if not all(hasattr(column, "__len__") and hasattr(column, "__getitem__") for column in columns):
            raise UsageError(
                "examples need len() and integer indexing, or are a tuple or dict of arrays. For a tf.data stream, "
                "track its iterator and loop over run.steps()"
            )
        lengths = set(map(len, columns))
        if len(lengths) != 1 or not min(lengths):
            raise UsageError(f"examples must not be empty, and their parts must be equally long, not {sorted(lengths)}")
        self.length = lengths.pop()

    def batch(self, indices: Array, transform: Transform | None = None, seeds: Iterable[int] = ()) -> Any:
        if transform is None:
            return _each(lambda column: _stacked(_take(column, indices)), self._examples)
        taken = _each(lambda column: _Rows(_take(column, indices)), self._examples)
        rows = (_each(lambda column, row=row: column.rows[row], taken) for row in range(len(indices)))  # type: ignore[misc]
        return _stacked([transform(example, int(seed)) for example, seed in zip(rows, seeds, strict=True)])


class _Rows:
    """A leaf to `_each`, whatever the rows are."""

    def __init__(self, rows: Any) -> None:
        self.rows = rows


def _each(function: Callable[[Any], Any], structure: Any) -> Any:
    """Lists are columns here, not structure."""
    if isinstance(structure, Mapping):
        return {key: _each(function, value) for key, value in structure.items()}
    if isinstance(structure, tuple):
        values = [_each(function, value) for value in structure]
        return type(structure)(*values) if hasattr(structure, "_fields") else tuple(values)
    return function(structure)


def _by_position(column: Any) -> Any:
    """pandas indexes by label, and after a shuffle or a filter the labels are not the positions."""
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(column, pandas.DataFrame):
        if not column.columns.is_unique:
            raise UsageError(
                f"the DataFrame has several columns named {column.columns[column.columns.duplicated()][0]}"
            )
        return {name: _by_position(series) for name, series in column.items()}
    if pandas and isinstance(column, pandas.Series):
        values = column.to_numpy()
        return values.tolist() if values.dtype == object else values
    return column


def frames_as_arrays(examples: Any) -> Any:
    """As Keras's `fit` takes a DataFrame: one row an example, and one column a feature."""
    pandas = sys.modules.get("pandas")

    def convert(part: Any) -> Any:
        if not (pandas and isinstance(part, pandas.DataFrame)):
            return part
        values = part.to_numpy()
        try:
            return values.astype(np.float32) if values.dtype == object else values  # such as booleans beside numbers
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"run.fit takes a DataFrame as one array of numbers: {error}. For named inputs, pass dict(frame)"
            ) from error

    return _each(convert, examples)


def _take(column: Any, indices: Array) -> Any:
    if isinstance(column, np.ndarray):
        return column[indices]
    if tf.is_tensor(column):
        return tf.gather(column, indices)
    if hasattr(column, "__getitems__"):
        return column.__getitems__(indices.tolist())
    return [column[index] for index in indices.tolist()]


def _stacked(rows: Any) -> Any:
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
    try:
        stacked = np.stack(rows)
    except ValueError as error:
        raise UsageError(f"the examples of a batch differ in shape. Pad them in map=: {error}") from error
    is_python = isinstance(first, float | list) and not isinstance(first, np.generic)
    return stacked.astype(np.float32) if is_python and stacked.dtype == np.float64 else stacked  # as TensorFlow would


def replica_ranges(size: int, rank: Rank) -> list[tuple[int, int]]:
    """Where each of this worker's replicas begins and ends in a global batch. The first ones take the remainder."""
    each, more = divmod(size, rank.layout.replicas)
    first = rank.number * rank.layout.devices
    return list(itertools.pairwise(r * each + min(r, more) for r in range(first, first + rank.layout.devices + 1)))


def distribute(strategy: Any, shares: list[Any]) -> Any:
    """With one device a worker, plain tensors."""
    tensors = [_each(tf.convert_to_tensor, share) for share in shares]
    if len(tensors) == 1:
        return tensors[0]
    return strategy.experimental_distribute_values_from_function(
        lambda c: tensors[c.replica_id_in_sync_group % len(tensors)]
    )


def prefetched(make: Callable[[T], R], keys: Iterable[T]) -> Iterator[R]:
    pool = ThreadPoolExecutor(1, "shardpoint-input")
    ahead: deque[Future[R]] = deque()
    try:
        for key in keys:
            ahead.append(pool.submit(make, key))
            if len(ahead) > _AHEAD:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def shuffled(
    examples: Examples, positions: range, seed: int, rank: Rank, transform: Transform | None
) -> Iterator[list[Any]]:
    """This worker's shares of the global batch at each position."""
    ranges = replica_ranges(positions.step, rank)

    def make(position: int) -> list[Any]:
        spans = [(position + start, position + stop) for start, stop in ranges]
        return [
            examples.batch(
                example_indices(seed, examples.length, *span),
                transform,
                example_seeds(seed, *span) if transform else (),
            )
            for span in spans
        ]

    return prefetched(make, positions)


def in_order(
    examples: Examples, batch_size: int, seed: int, rank: Rank, transform: Transform | None
) -> Iterator[tuple[list[Any], list[int]]]:
    """Each example once, with the size of each share. An empty share holds a stand-in, to take part in collectives."""

    def make(position: int) -> tuple[list[Any], list[int]]:
        ranges = replica_ranges(min(batch_size, examples.length - position), rank)
        spans = [
            (position + start, position + stop) if stop > start else (position, position + 1) for start, stop in ranges
        ]
        shares = [
            examples.batch(np.arange(*span), transform, example_seeds(seed, *span) if transform else ())
            for span in spans
        ]
        return shares, [stop - start for start, stop in ranges]

    return prefetched(make, range(0, examples.length, batch_size))
