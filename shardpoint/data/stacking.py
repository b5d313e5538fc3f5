"""Joining examples into a batch."""

import datetime
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from shardpoint.errors import UsageError
from shardpoint.format.dtypes import Array, Nest

Path = tuple[object, ...]  # to a part of an example: keys, places in tuples, and ITEMS for what a list holds
ITEMS = ...

_TIMES = datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64
_MICROSECOND = datetime.timedelta(microseconds=1)
_BEGINNING = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)


class Entries(dict[Any, Any]):
    """Is one row of a map column. Unlike a struct's, its keys may differ from row to row."""

    def __init__(self, keys: Any, values: Any) -> None:
        super().__init__(zip(keys, values, strict=True))
        self.none = keys[:0], values[:0]  # which show the types, even in a row without entries


class NullError(Exception):
    """A part of an example is missing where a tensor needs a value."""

    def __init__(self, path: Path) -> None:
        self.path = path


def _is_list(value: object) -> bool:
    return isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def nulls(value: Nest, path: Path = ()) -> Iterator[Path]:
    if value is None or (isinstance(value, np.datetime64 | np.timedelta64) and np.isnat(value)):
        yield path
    elif isinstance(value, Mapping | tuple):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from nulls(part, (*path, key))
    elif isinstance(value, list) or (_is_list(value) and value.dtype.kind in "OMm"):
        for item in value:
            yield from nulls(item, (*path, ITEMS))


def uneven_in(rows: Sequence[Nest], path: Path = ()) -> Iterator[Path]:
    """Gives the parts of these examples that are lists of different lengths."""
    rows = [row for row in rows if row is not None]
    if not rows or isinstance(rows[0], Entries):
        return
    if isinstance(rows[0], Mapping | tuple):
        for key in rows[0] if isinstance(rows[0], Mapping) else range(len(rows[0])):
            yield from uneven_in([row[key] for row in rows], (*path, key))
    elif all(map(_is_list, rows)):
        yield from [path] * (len(set(map(len, rows))) > 1)
        samples = (row[:1] if isinstance(row, np.ndarray) and row.dtype != object else row for row in rows)
        yield from uneven_in([item for row in samples for item in row], (*path, ITEMS))


class Stacker:
    """Gives each batch the same kinds of tensor, whatever examples it happens to hold."""

    def __init__(self, uneven: Sequence[Path] = ()) -> None:
        """`uneven` are the parts that become ragged tensors."""
        self._ragged = {
            path[:end] for path in uneven for end in range(len(path) + 1) if path[end : end + 1] in ((), (ITEMS,))
        }
        self._no_rows: dict[Path, Nest] = {}  # what an earlier batch had at each part, less its rows
        self._maps: set[Path] = set()
        self.allows_none = False  # whether a part may be None in all examples, as the labels in (x, None) are

    def __call__(self, rows: Nest, path: Path = ()) -> Nest:
        """Takes a list of examples, or columns."""
        if isinstance(rows, Mapping):
            return {key: self(column, (*path, key)) for key, column in rows.items()}
        if isinstance(rows, tuple):
            values = [self(column, (*path, place)) for place, column in enumerate(rows)]
            return type(rows)(*values) if hasattr(rows, "_fields") else tuple(values)
        if isinstance(rows, np.ndarray) and (path in self._ragged or (rows.dtype == object and rows.ndim == 1)):
            rows = rows if not len(rows) or isinstance(rows[0], bytes | str) else list(rows)
        if isinstance(rows, np.ndarray):
            return self._as_numbers(rows, path)
        return self._of_list(rows, path) if isinstance(rows, list) else rows

    def _of_list(self, rows: list[Nest], path: Path) -> Nest:
        if not rows:
            return self._no_rows.get(path, np.zeros(0, np.float32))
        kinds = set(map(type, rows))
        if type(None) in kinds:
            if len(kinds) == 1 and self.allows_none:
                return None
            raise NullError(path)
        first = rows[0]
        if Entries in kinds or path in self._maps:
            self._maps.add(path)
            lists = (
                row.none if isinstance(row, Entries) and not row else (list(row), list(row.values())) for row in rows
            )
            keys, values = map(list, zip(*lists, strict=True))
            return {"keys": self._lists(keys, (*path, "keys")), "values": self._lists(values, (*path, "values"))}
        if isinstance(first, Mapping):
            return self({key: [row[key] for row in rows] for key in first}, path)
        if isinstance(first, tuple):
            columns = map(list, zip(*rows, strict=True))
            return self(type(first)(*columns) if hasattr(first, "_fields") else tuple(columns), path)
        if path in self._ragged:
            return self._lists(rows, path)
        if isinstance(first, list) or (_is_list(first) and list in kinds):
            return self._lists(rows, path, is_ragged=False)
        return self._as_numbers(self._array(rows, kinds, path), path)

    def _lists(self, rows: list[Nest], path: Path, is_ragged: bool = True) -> Nest:
        lengths, inner = np.fromiter(map(len, rows), np.int64, len(rows)), (*path, ITEMS)
        if not is_ragged and lengths.min() < lengths.max():
            raise _differing_shapes(path)
        if all(isinstance(row, np.ndarray) and row.shape[1:] == rows[0].shape[1:] for row in rows):
            items = self(np.concatenate(rows), inner)
        else:
            items = self(list(itertools.chain.from_iterable(rows)), inner)
        if lengths.any() and inner not in self._no_rows:
            self._no_rows[inner] = tf.nest.map_structure(lambda part: part[:0], items)

        def divided(part: Any) -> Any:
            if is_ragged:
                values = tf.constant(part, tf.string) if part.dtype == object else part
                return tf.RaggedTensor.from_row_lengths(values, lengths, validate=False)
            if isinstance(part, np.ndarray):
                return part.reshape(len(rows), lengths[0], *part.shape[1:])
            return tf.RaggedTensor.from_uniform_row_length(part, lengths[0], len(rows))

        return tf.nest.map_structure(divided, items)

    def _array(self, rows: list[Any], kinds: set[type], path: Path) -> Array:
        first = rows[0]
        if isinstance(first, bytes | str):
            return np.array(rows, object)  # NumPy's own strings would drop trailing zero bytes
        if any(issubclass(kind, _TIMES) for kind in kinds) and kinds not in ({np.datetime64}, {np.timedelta64}):
            return np.array(list(map(_as_number, rows)), np.int64)
        try:
            array = np.array(rows) if np.isscalar(first) else np.stack(rows)
        except ValueError as error:
            raise _differing_shapes(path) from error
        if not np.isscalar(first) or array.dtype.kind not in "biuf" or kinds.isdisjoint((int, float)):
            return array
        # Python's numbers, such as one that was filled in for a null, take the type of the others.
        others: list[Any] = [kind for kind in kinds if issubclass(kind, np.generic)]
        dtype = np.result_type(*others or [self._no_rows.get(path, np.int64(0)).dtype])
        with np.errstate(all="ignore"):
            is_exact = (array.astype(dtype) == array).all() and (float not in kinds or dtype.kind == "f")
        if is_exact or dtype in (np.float32, np.float64):
            return array.astype(dtype)
        return array.astype(np.float32) if float in kinds and not others else array  # as TensorFlow would

    def _as_numbers(self, array: Array, path: Path) -> Array:
        if len(array) and path not in self._no_rows:
            self._no_rows[path] = np.zeros((0, *array.shape[1:]), np.int64 if array.dtype.kind in "Mm" else array.dtype)
        if array.dtype == object and None in array.ravel().tolist():
            raise NullError(path)
        if array.dtype.kind not in "Mm":
            return array
        if np.isnat(array).any():
            raise NullError(path)
        return _in_units(array)


def _in_units(times: Array) -> Array:
    """Dates become days since 1970, and all other times become microseconds."""
    return (times if times.dtype == "M8[D]" else times.astype(f"{times.dtype.kind}8[us]")).astype(np.int64)


def _as_number(time: Any) -> int:
    if isinstance(time, np.datetime64 | np.timedelta64):
        return int(_in_units(np.asarray(time)))
    if isinstance(time, int | np.integer):
        return int(time)
    if isinstance(time, datetime.datetime):
        time = (time if time.tzinfo else time.replace(tzinfo=datetime.UTC)) - _BEGINNING
    elif isinstance(time, datetime.date):
        return (time - _BEGINNING.date()).days
    elif isinstance(time, datetime.time):
        return _as_number(datetime.datetime.combine(_BEGINNING.date(), time))
    return int(time // _MICROSECOND)


def name_of(path: Path) -> str:
    return ".".join(str(key) for key in path if key is not ITEMS)


def _differing_shapes(path: Path) -> UsageError:
    where = f" in their part {name}" if (name := name_of(path)) else ""
    return UsageError(f"the examples of a batch differ in shape{where}. Pad them in map=")
