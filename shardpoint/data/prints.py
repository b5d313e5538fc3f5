"""Fingerprints of a data set, by which a run notices that its workers or its starts have different ones.

The lowest bit of each says whether the rows differ from each other. Only then does it show their order.
"""

import contextlib
import os
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from crc32c import crc32c

from shardpoint.adapters import datasets, private
from shardpoint.data.arrow import Column

_BYTES = 16 << 20  # of a column in memory
_ROWS = 256  # of any other
_FILES = 1000  # up to which each is looked at


def column_print(column: Column, start: int, stop: int) -> int:
    """Goes by rows that are spread evenly. It gives 0 for a column that only the program's own code can read."""
    column = private.host_view(column) if isinstance(column, tf.Tensor) else column
    if not isinstance(column, np.ndarray | list):
        return 0
    is_numeric = isinstance(column, np.ndarray) and column.dtype.kind not in "OSU"
    fitting = _BYTES * len(column) // max(column.nbytes, 1) if is_numeric and type(column) is np.ndarray else 0
    indices = np.linspace(start, stop - 1, min(stop - start, max(fitting, _ROWS))).round().astype(np.int64)
    if is_numeric:
        rows = np.ascontiguousarray(column[indices]).reshape(len(indices), -1).view(np.uint8)
        return crc32c(rows.data) << 1 | bool((rows != rows[0]).any())
    found = [_row_bytes(column[index]) for index in indices]
    return 0 if None in found else crc32c(repr(found).encode()) << 1 | (len(set(found)) > 1)


def _row_bytes(row: object) -> bytes | None:
    """A path counts by its last part, since each node may have the files in another folder."""
    if isinstance(row, str | bytes | os.PathLike):
        return (row.encode(errors="replace") if isinstance(row, str) else os.fsencode(row)).rpartition(b"/")[2]
    if isinstance(row, list | tuple | np.ndarray | np.generic | int | float):
        with contextlib.suppress(ValueError):
            return None if (array := np.asarray(row)).dtype.hasobject else array.tobytes()
    return None


def pipeline_prints(dataset: tf.data.Dataset) -> list[int]:
    found = [one if one.shape.rank else one[None] for one in datasets.constants(dataset)]
    of_files = [_files_print(one) for one in found if one.dtype == tf.string]
    return [*(column_print(one, 0, len(one)) for one in found), *of_files]


def _files_print(names: tf.Tensor) -> int:
    """Goes by the size and both ends of the local files that some text names, if it names any."""
    found, count = [], names.shape.num_elements()
    for name in filter(os.path.isfile, private.host_view(names).ravel()) if count <= _FILES else ():
        with contextlib.suppress(OSError), open(name, "rb") as file:
            size, start = os.path.getsize(name), file.read(_BYTES // count)
            file.seek(max(size - len(start), len(start)))
            found.append((size, crc32c(file.read(), crc32c(start))))
    return crc32c(repr(found).encode()) << 1


def are_of_other_rows(these: Sequence[int], those: Sequence[int]) -> bool:
    """One part may differ for the same examples, as a feature that was computed on another processor does."""
    telling = [a != b for a, b in zip(these, those, strict=False) if a & b & 1]
    return bool(telling) and all(telling)
