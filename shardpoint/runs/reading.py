"""Looking at runs and checkpoints from Python, without TensorFlow."""

import math
import operator
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import numpy as np

from shardpoint.errors import TimedOutError, UsageError
from shardpoint.format.dtypes import DTYPES, Array, Shape
from shardpoint.format.manifest import PREFIX
from shardpoint.format.records import CheckpointEntry
from shardpoint.format.slices import Slice
from shardpoint.runs.locations import locate
from shardpoint.runs.log import read_log, record_path, refuse_foreign
from shardpoint.runs.reader import CheckpointReader
from shardpoint.stores.store import Options, Store, open_store
from shardpoint.stores.urls import Url


@dataclass(frozen=True)
class CheckpointInfo:
    """Describes a committed checkpoint. It can be given wherever a location is taken.

    Attributes:
        step: The steps that were done.
        prefix: What TensorFlow's own functions take.
        time: When it was committed.
        size: The bytes of its data files.
        workers: How many saved it.
        metrics: What was logged at that step. None stands for NaN or infinity.
        written: How many of those bytes its save sent. The store had the rest from earlier checkpoints.
    """

    step: int
    prefix: str
    time: datetime
    size: int
    workers: int
    metrics: dict[str, float | None]
    written: int = 0

    def __fspath__(self) -> str:
        return self.prefix


def describe(store: Store, entry: CheckpointEntry) -> CheckpointInfo:
    prefix = store.url_of(f"{entry.folder}/{PREFIX}")
    time = datetime.fromtimestamp(entry.time, UTC)
    return CheckpointInfo(entry.step, prefix, time, entry.size, entry.workers, entry.metrics, entry.size - entry.reused)


def checkpoints(url: Url, *, storage_options: Options = None) -> list[CheckpointInfo]:
    """Lists a run's committed checkpoints, oldest first. The last is the one that resumes.

    Args:
        url: The run's folder.
        storage_options: For fsspec.

    Returns:
        Items with `step`, `prefix`, `time`, `size`, `written`, `workers` and `metrics`.
    """
    store = open_store(url, storage_options)
    view = read_log(store)
    refuse_foreign(store, view)
    view.warn()
    return [describe(store, entry) for entry in view.lineage()]


def follow(
    url: Url, *, storage_options: Options = None, poll_seconds: float = 1.0, timeout: float | None = None
) -> Iterator[CheckpointInfo]:
    """Yields a run's newest checkpoint, and then each new one that is still kept, until the run has finished.

    Args:
        url: The run's folder.
        storage_options: For fsspec.
        poll_seconds: How often it looks.
        timeout: After waiting so many seconds for one checkpoint, it raises a TimedOutError. The caller's own time
            does not count.
    """
    if timeout is not None and not timeout >= 0:
        raise UsageError(f"timeout is a number of seconds, or None to wait for ever, and not {timeout}")
    patience = math.inf if timeout is None else timeout
    store = open_store(url, storage_options)
    view = read_log(store)
    refuse_foreign(store, view)
    seen = max((entry.record for entry in view.lineage()[:-1]), default=0)
    deadline = time.monotonic() + patience
    while True:
        fresh = next((entry for entry in view.lineage() if entry.record > seen), None)
        if fresh:
            seen = fresh.record
            yield describe(store, fresh)
            deadline = time.monotonic() + patience
        elif view.record and view.record.kind == "finish":
            return
        elif (left := deadline - time.monotonic()) <= 0:
            raise TimedOutError(f"{store.url} has had no new checkpoint for {patience:g} s, and has not finished")
        else:
            time.sleep(min(poll_seconds, left))
        if store.exists(record_path(view.number + 1)):
            view = read_log(store)


class LazyArray:
    """Stands for a stored tensor. Indexing it with integers, slices and ... reads just that range."""

    def __init__(self, reader: CheckpointReader, key: str) -> None:
        self._reader, self._key = reader, key
        self.name = reader.catalog.name(key)
        self.shape: Shape = reader.tensors[key].shape
        self.dtype = DTYPES[reader.tensors[key].dtype].numpy

    def __repr__(self) -> str:
        return f"<{self.name}: {self._reader.tensors[self._key].dtype}{list(self.shape)}>"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[...], dtype)

    def __getitem__(self, index: Any) -> Any:
        given = index if isinstance(index, tuple) else (index,)
        dots = next((position for position, item in enumerate(given) if item is Ellipsis), len(given))
        before, after = given[:dots], given[dots + 1 :]
        if len(before) + len(after) > len(self.shape):
            raise IndexError(f"too many indices for {self!r}")
        items = [*before, *[slice(None)] * (len(self.shape) - len(before) - len(after)), *after]
        start, shape, within = [], [], []
        for item, length in zip(items, self.shape, strict=True):
            picked = range(length)[item] if isinstance(item, slice) else [range(length)[operator.index(item)]]
            low, high = sorted((picked[0], picked[-1])) if picked else (0, -1)
            start.append(low)
            shape.append(high + 1 - low)
            within.append(slice(None, None, item.step) if isinstance(item, slice) else 0)
        return self._reader.peek(self._key, Slice(tuple(start), tuple(shape)))[(*within, *given[dots : dots + 1])]


def open_checkpoint(location: Url, *, storage_options: Options = None) -> Mapping[str, LazyArray]:
    """Opens one of our checkpoints or one of TensorFlow's, without importing TensorFlow.

    Args:
        location: A run, RUN@STEP, RUN@best, a TensorFlow checkpoint or a SavedModel.
        storage_options: For fsspec.

    Returns:
        A mapping from each key to an array with `name`, `shape` and `dtype`. Indexing one reads just that range.
    """
    reader = locate(location, storage_options).reader
    return {key: LazyArray(reader, key) for key in reader.tensors}
