"""Gathering bytes from all workers, with no collective but a sum."""

from collections.abc import Callable

import numpy as np

from shardpoint.format.dtypes import Array


def gather_by_sum(data: bytes, rank: int, sizes: Array, add_up: Callable[[Array], Array]) -> list[bytes]:
    """Each worker fills its own place among zeros. `sizes` has the length of every worker's data."""
    starts = np.cumsum([0, *-(-sizes // 8) * 8])
    joined = np.zeros(starts[-1], np.uint8)
    joined[starts[rank] :][: len(data)] = np.frombuffer(data, np.uint8)
    summed = add_up(joined.view(np.int64)).tobytes() if len(joined) else b""
    return [summed[start : start + size] for start, size in zip(starts, sizes, strict=False)]
