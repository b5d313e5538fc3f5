"""Tables in memory, from pandas and Arrow, as columns that are indexed by position."""

import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from shardpoint.errors import UsageError

if TYPE_CHECKING:
    import pyarrow

Column = Any  # whatever has len() and integer indexing


def is_a(thing: object, module: str, *names: str) -> bool:
    """Checks a type without importing its module, which need not be installed."""
    found = sys.modules.get(module)
    return found is not None and isinstance(thing, tuple(getattr(found, name) for name in names))


def by_position(column: Column) -> Column:
    """pandas indexes by label, which after a shuffle or a filter is not the position. Arrow indexes by column."""
    if is_a(column, "pandas", "DataFrame"):
        _require_unique(list(column.columns))
        return {name: by_position(series) for name, series in column.items()}
    if is_a(column, "pandas", "Series", "Index"):
        if column.dtype.kind in "iufb" and not isinstance(column.dtype, np.dtype) and column.hasnans:
            raise _null(column.name, "the table")
        values = column.to_numpy()
        return values.tolist() if values.dtype == object else values
    if is_a(column, "pyarrow", "Table", "RecordBatch"):
        refuse_nulls(column, "the table")
        return arrow_columns(column)
    if is_a(column, "pyarrow", "Array", "ChunkedArray"):
        return by_position(sys.modules["pyarrow"].table({"values": column}))["values"]
    return column


def _require_unique(names: list[object]) -> None:
    if len(set(names)) < len(names):
        raise UsageError(f"the table has several columns named {max(names, key=names.count)}")


def _null(name: object, where: str) -> UsageError:
    return UsageError(f"{where} has a null in the column {name}, where a number is needed. Fill it in, or leave it out")


def _is_list(kind: "pyarrow.DataType") -> bool:
    types = sys.modules["pyarrow"].types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _plain(column: Column) -> "pyarrow.Array":
    arrow = sys.modules["pyarrow"]
    array = column.combine_chunks() if isinstance(column, arrow.ChunkedArray) else column
    array = array.storage if isinstance(array, arrow.ExtensionArray) else array
    return array.dictionary_decode() if arrow.types.is_dictionary(array.type) else array


def refuse_nulls(table: "pyarrow.Table", where: str) -> None:
    """NumPy would turn them into NaN, and whole numbers into floats. Among text they become None."""
    types = sys.modules["pyarrow"].types

    def check(name: str, array: "pyarrow.Array") -> None:
        kind = array.type
        if array.null_count and (types.is_primitive(kind) or types.is_decimal(kind) or _is_list(kind)):
            raise _null(name, where)
        if _is_list(kind):
            check(name, _plain(array.flatten()))
        elif types.is_struct(kind):
            for field, values in zip(kind, array.flatten(), strict=True):
                check(f"{name}.{field.name}", _plain(values))

    for name, column in zip(table.column_names, table.columns, strict=True):
        for piece in getattr(column, "chunks", [column]):
            check(name, _plain(piece))


def arrow_columns(table: "pyarrow.Table") -> dict[str, Column]:
    _require_unique(table.column_names)
    return {name: _to_numpy(_plain(table[name])) for name in table.column_names}


def _to_numpy(array: "pyarrow.Array") -> Column:
    """Lists of one length become another axis, and those of several a list of arrays."""
    types = sys.modules["pyarrow"].types
    if types.is_struct(array.type):
        return {field.name: _to_numpy(_plain(one)) for field, one in zip(array.type, array.flatten(), strict=True)}
    if types.is_decimal(array.type):
        return array.cast("float64").to_numpy()
    if not _is_list(array.type) or not len(array):
        return array.to_numpy(zero_copy_only=False)
    values, lengths = _to_numpy(_plain(array.flatten())), array.value_lengths().to_numpy()
    if isinstance(values, dict):
        return array.to_pylist()
    if isinstance(values, np.ndarray) and lengths.min() == lengths.max():
        return values.reshape(len(array), lengths[0], *values.shape[1:])
    return [
        values[stop - length : stop] for length, stop in zip(lengths.tolist(), lengths.cumsum().tolist(), strict=True)
    ]
