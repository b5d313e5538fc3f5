"""Finding the rows in which a table differs from its base. It compares every byte, so it misses no change."""

import functools
from typing import NamedTuple

import numpy as np

from shardpoint.format import changed_rows
from shardpoint.format.dtypes import Array
from shardpoint.plan.changes import ItemId
from shardpoint.plan.reports import running_checksums

_CHUNK_BYTES = 2 << 20
_SAMPLE_ROWS, _SAMPLE_BYTES = 128, 64  # the second is of each row


class Found(NamedTuple):
    changes: Array  # as they are stored. Empty if no row differs
    share: float  # of the rows
    merged: tuple[int, bytes] | None  # the checksums of the table as it is
    sample: Array


def compare(item: ItemId, now: Array, base: Array, with_checksums: bool) -> Found:
    """Takes the bytes of both."""
    rows = now.reshape(item.slice.shape[0], -1)
    is_changed = _differing(rows, base.reshape(rows.shape))
    if not (count := np.count_nonzero(is_changed)):
        return Found(np.empty(0, np.uint8), 0.0, None, sample(item, now))
    merged = running_checksums(now.data) if with_checksums else None
    return Found(changed_rows.encode(is_changed, rows), count / len(rows), merged, sample(item, now))


def _as_words(rows: Array) -> Array:
    return rows.view(f"u{next(size for size in (8, 4, 2, 1) if rows.shape[1] % size == 0)}")


def _differing(these: Array, those: Array) -> Array:
    """NumPy reduces a short axis slowly. So eight comparisons at a time are taken as one word, and compared again."""
    found, step = np.empty(len(these), bool), max(_CHUNK_BYTES // these.shape[1], 1)
    these, those = _as_words(these), _as_words(those)
    for start in range(0, len(found), step):
        unequal = these[start : start + step] != those[start : start + step]
        while unequal.shape[1] % 2 == 0:
            unequal = _as_words(unequal) != 0
        is_narrow = unequal.shape[1] < 16
        found[start : start + step] = functools.reduce(np.logical_or, unequal.T) if is_narrow else unequal.any(axis=1)
    return found


def sample(item: ItemId, data: Array) -> Array:
    """Gives the start of some rows, which are the same ones each time and on every worker."""
    rows = data.reshape(item.slice.shape[0], -1)
    return rows[_picked(len(rows)), :_SAMPLE_BYTES]


@functools.lru_cache(256)
def _picked(count: int) -> Array:
    return np.random.Generator(np.random.PCG64(count)).integers(count, size=_SAMPLE_ROWS)
