"""A pandas DataFrame or Series as arrays and plain values, for the state of a callback."""

import importlib
import sys
from typing import Any

import numpy as np

_TEXT = ("str", "string")


def taken_apart(value: Any) -> tuple[object, ...] | None:
    """Gives None for anything else, and for a table with a type or an index that NumPy does not have."""
    pandas = sys.modules.get("pandas")
    if pandas is None or type(value) not in (pandas.DataFrame, pandas.Series):
        return None
    is_series = isinstance(value, pandas.Series)
    parts = [value.index, *([value] if is_series else [value.columns, *(column for _, column in value.items())])]
    for part in parts:
        if isinstance(part, pandas.MultiIndex) or not (isinstance(part.dtype, np.dtype) or str(part.dtype) in _TEXT):
            return None
    return is_series, *((part.name, str(part.dtype), part.to_numpy()) for part in parts)


def put_together(parts: tuple[Any, ...], target: Any) -> Any:
    """Changes `target` in place, if it is of the same kind."""
    pandas = importlib.import_module("pandas")
    is_series, index, *rest = parts
    index = pandas.Index(index[2], index[1], name=index[0])
    found, *columns = (
        pandas.Series(array, index if number or is_series else None, dtype, name)
        for number, (name, dtype, array) in enumerate(rest)
    )
    if not is_series:
        found = pandas.DataFrame(dict(enumerate(columns)), index).set_axis(pandas.Index(found), axis=1)
    if type(target) is not type(found):
        return found
    type(found).__init__(target, found)
    return target
