"""Arrow's columns as NumPy's, or as lists of each row's value where NumPy has no such type."""

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from shardpoint.data.stacking import Entries
from shardpoint.errors import UsageError

if TYPE_CHECKING:
    import pyarrow

Column = Any  # whatever has len() and integer indexing


def _arrow() -> Any:
    """It need not be installed, but whoever has one of its arrays has imported it."""
    return sys.modules["pyarrow"]


def require_unique(names: list[object]) -> None:
    if len(set(names)) < len(names):
        raise UsageError(f"the table has several columns named {max(names, key=names.count)}")


def columns_of(table: "pyarrow.Table") -> dict[str, Column]:
    require_unique(table.column_names)
    return {name: column_of(table[name]) for name in table.column_names}


def is_list(kind: "pyarrow.DataType") -> bool:
    return isinstance(kind, _arrow().ListType | _arrow().LargeListType | _arrow().FixedSizeListType)


def _whole(column: Column) -> "pyarrow.Array":
    if isinstance(column, _arrow().ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return column.dictionary_decode() if isinstance(column, _arrow().DictionaryArray) else column


def plain(column: Column) -> "pyarrow.Array":
    array = _whole(column)
    if isinstance(array, _arrow().MapArray):
        return array.cast(_arrow().list_(_arrow().struct([array.type.key_field, array.type.item_field])))
    return plain(array.storage) if isinstance(array, _arrow().ExtensionArray) else array


def column_of(column: Column) -> Column:
    """A null float becomes NaN, and any other null None. A struct becomes a dict of columns."""
    types = _arrow().types
    if str(column.type).endswith(("binary", "string")) and not column.null_count:
        return column.to_numpy(zero_copy_only=False)  # without joining its chunks first
    given = _whole(column)
    if "pickled_object" in getattr(given.type, "extension_name", ""):  # how Ray Data holds any Python value
        return given.to_pylist()
    array = plain(given)
    array = array.cast(_arrow().time64("us"), safe=False) if types.is_time64(array.type) else array
    if types.is_floating(array.type) or types.is_decimal(array.type):
        return (array.cast("float64") if types.is_decimal(array.type) else array).to_numpy(zero_copy_only=False)
    if types.is_struct(array.type) and not _is_tensor_of_any_shape(given.type):
        return {field.name: column_of(one) for field, one in zip(array.type, array.flatten(), strict=True)}
    if array.null_count:
        values = iter(_rows(column_of(given.drop_null())) if array.null_count < len(array) else ())
        return [next(values) if is_valid else None for is_valid in array.is_valid().to_pylist()]
    if types.is_struct(array.type):
        parts = column_of(array)
        return [np.reshape(values, shape) for values, shape in zip(parts["data"], parts["shape"], strict=True)]
    if not is_list(array.type):
        return (array.cast("date32") if types.is_date64(array.type) else array).to_numpy(zero_copy_only=False)
    return _lists(array, given.type)


def _is_tensor_of_any_shape(kind: "pyarrow.DataType") -> bool:
    return "variable_shape" in getattr(kind, "extension_name", "")


def _lists(array: "pyarrow.Array", kind: "pyarrow.DataType") -> Column:
    """Lists of one length become another axis."""
    values, lengths = column_of(array.flatten()), array.value_lengths().to_numpy()
    bounds = list(zip((lengths.cumsum() - lengths).tolist(), lengths.cumsum().tolist(), strict=True))
    if isinstance(kind, _arrow().MapType):
        keys, items = map(_rows, values.values())
        return [Entries(keys[start:stop], items[start:stop]) for start, stop in bounds]
    values = _rows(values)
    if not (isinstance(values, np.ndarray) and len(array) and lengths.min() == lengths.max()):
        return [values[start:stop] for start, stop in bounds]
    if not hasattr(kind, "shape"):
        return values.reshape(len(array), lengths[0], *values.shape[1:])
    tensors = values.reshape(len(array), *kind.shape)
    return tensors.transpose(0, *(axis + 1 for axis in getattr(kind, "permutation", None) or range(len(kind.shape))))


def _rows(column: Column) -> Column:
    if not isinstance(column, dict):
        return column
    return [dict(zip(column, row, strict=True)) for row in zip(*map(_rows, column.values()), strict=True)]


def has_lengths(kind: "pyarrow.DataType") -> bool:
    """Tells whether the rows of such a column could be lists of different lengths."""
    if hasattr(kind, "shape") and not _is_tensor_of_any_shape(kind):
        return False
    kind = getattr(kind, "storage_type", kind)
    inner = (kind.field(number).type for number in range(kind.num_fields))
    return isinstance(kind, _arrow().ListType | _arrow().LargeListType) or any(map(has_lengths, inner))


def _extremes(table: "pyarrow.Table") -> dict[object, list[tuple[int, int]]]:
    """Gives, for each level of lists in a table, the length and the row of the shortest and of the longest."""
    found: dict[object, list[tuple[int, int]]] = {}

    def visit(array: "pyarrow.Array", rows: Any, path: tuple[object, ...]) -> None:
        if _arrow().types.is_struct(array.type):
            for field, values in zip(array.type, array.flatten(), strict=True):
                visit(plain(values), rows, (*path, field.name))
        elif is_list(array.type) and has_lengths(array.type) and array.null_count < len(array):
            lengths = array.value_lengths().drop_null().to_numpy()
            rows = rows[array.is_valid().to_numpy(zero_copy_only=False)]
            found.setdefault(path, []).extend(
                (int(lengths[at]), int(rows[at])) for at in (lengths.argmin(), lengths.argmax())
            )
            if has_lengths(array.type.value_type):
                visit(plain(array.flatten()), np.repeat(rows, lengths), (*path, None))

    for field, column in zip(table.schema, table.columns, strict=True):
        start = 0
        for piece in getattr(column, "chunks", [column]) if has_lengths(field.type) else ():
            visit(plain(piece), np.arange(start, start := start + len(piece)), (field.name,))
    return found


def uneven_rows(parts: Iterable[tuple[int, "pyarrow.Table"]]) -> list[int]:
    """Takes tables with the index of their first row. Gives a few rows that show where lists differ in length."""
    found: dict[object, list[tuple[int, int]]] = {}
    for first, table in parts:
        for path, pairs in _extremes(table).items():
            found.setdefault(path, []).extend((length, first + row) for length, row in pairs)
    return [pair[1] for pairs in found.values() if min(pairs)[0] < max(pairs)[0] for pair in (min(pairs), max(pairs))]
