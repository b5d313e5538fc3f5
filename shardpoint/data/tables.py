"""Tables in memory, from pandas, Arrow and Hugging Face, as columns that are indexed by position."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from shardpoint.data import arrow
from shardpoint.data.arrow import Column
from shardpoint.format.dtypes import Nest


def is_a(thing: object, module: str, *names: str) -> bool:
    """Checks a type without importing its module, which need not be installed."""
    found = sys.modules.get(module)
    return found is not None and isinstance(thing, tuple(getattr(found, name, ()) for name in names))


def is_table(thing: object) -> bool:
    kinds = {"pandas": ["DataFrame"], "pyarrow": ["Table", "RecordBatch"], "datasets": ["Dataset", "Column"]}
    return any(is_a(thing, module, *names) for module, names in kinds.items())


def by_position(column: Column) -> Column:
    """pandas indexes by label, which after a shuffle or a filter is not the position. Arrow indexes by column."""
    if is_a(column, "pandas", "DataFrame"):
        arrow.require_unique(list(column.columns))
        return {name: by_position(series) for name, series in column.items()}
    if is_a(column, "pandas", "Series", "Index"):
        return _of_pandas(column)
    if is_a(column, "pyarrow", "Table", "RecordBatch"):
        return arrow.columns_of(column)
    if is_a(column, "pyarrow", "Array", "ChunkedArray"):
        return arrow.column_of(column)
    return HuggingFace(column) if is_a(column, "datasets", "Dataset", "Column") else column


def _of_pandas(column: Any) -> Column:
    """A null float becomes NaN, and any other null None."""
    if is_a(column.dtype, "pandas", "ArrowDtype"):
        return arrow.column_of(sys.modules["pyarrow"].array(column))
    present = column.dropna().to_numpy() if column.hasnans else column.to_numpy()
    if not column.hasnans:
        return present.tolist() if present.dtype == object else present
    if present.dtype.kind == "f":
        return column.to_numpy(present.dtype, na_value=np.nan)
    values, missing = iter(present), np.nan if len(present) and isinstance(present[0], float) else None
    return [missing if is_null else next(values) for is_null in column.isna()]


class HuggingFace:
    """Gives the examples of a Hugging Face dataset, whose Python floats do not show whether they are float64."""

    def __init__(self, given: Any) -> None:
        self._given, self._dataset, names = given, given, list[str]()
        while is_a(self._dataset, "datasets", "Column"):
            self._dataset, names = self._dataset.source, [self._dataset.column_name, *names]
        kind = sys.modules["pyarrow"].struct(self._dataset.features.arrow_schema)
        for name in names:
            kind = kind.field(name).type
        self._names = names[:1] or self._dataset.format["columns"] or self._dataset.column_names
        form, schema = self._dataset.format, self._dataset.features.arrow_schema
        self._typed = (form["type"] is None and _typing(kind)) or (lambda value: value)
        # These formats cut floats to float32 unless they are given a dtype.
        cuts = form["type"] in ("numpy", "tensorflow") and "dtype" not in form["format_kwargs"] and len(names) < 2
        wide = [one.name for one in schema if cuts and one.name in self._names and _holds_float64(one.type)]
        self._wide = self._dataset.with_format("numpy", wide, dtype=None) if wide else None

    def __len__(self) -> int:
        return len(self._given)

    def __getitem__(self, index: int) -> Nest:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[Nest]:
        rows = self._given.__getitems__(indices) if self._given is self._dataset else self._given[indices]
        if self._wide is None:
            return list(map(self._typed, rows))
        wide = self._wide.__getitems__(indices)
        if self._given is not self._dataset:
            return [row[self._names[0]] for row in wide]
        return [{**row, **more} for row, more in zip(rows, wide, strict=True)]

    def uneven_rows(self) -> list[int]:
        schema = self._dataset.features.arrow_schema
        names = [name for name in self._names if name in schema.names and arrow.has_lengths(schema.field(name).type)]
        if not names or self._dataset.format["type"] == "custom":
            return []
        if not arrow.uneven_rows(
            [(0, self._dataset.data.table.select(names))]
        ):  # at once, before a shuffle or a filter
            return []
        tables = self._dataset.with_format("arrow", names).iter(_ROWS_AT_ONCE)
        return arrow.uneven_rows(
            (number * _ROWS_AT_ONCE, table) for number, table in zip(range(_LOOKS), tables, strict=False)
        )


_ROWS_AT_ONCE, _LOOKS = 1000, 20


def _holds_float64(kind: Any) -> bool:
    return _holds_float64(kind.value_type) if arrow.is_list(kind) else str(kind) == "double"


def _typing(kind: Any) -> Callable[[Nest], Nest] | None:
    """Gives what turns the floats in a value of this Arrow type into NumPy's, or None if it has none."""
    types, kind = sys.modules["pyarrow"].types, getattr(kind, "storage_type", kind)
    if types.is_floating(kind):
        make = np.float64 if types.is_float64(kind) else float
        return lambda value: make(np.nan if value is None else value)
    if arrow.is_list(kind) and (inner := _typing(kind.value_type)):
        return lambda value: list(map(inner, value)) if isinstance(value, list) else value
    if types.is_struct(kind) and (fields := {one.name: typed for one in kind if (typed := _typing(one.type))}):
        return lambda value: (
            value and {**value, **{name: typed(value[name]) for name, typed in fields.items() if name in value}}
        )
    return None
