"""TFRecord files in any store, plain or compressed."""

import contextvars
import functools
import operator
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from crc32c import crc32c

from shardpoint.data.chunks import ChunkCache, ChunkedFiles, grouped
from shardpoint.data.files import find
from shardpoint.data.formats.record_index import FOOTER, HEADER, CompressedIndex, PlainIndex
from shardpoint.errors import DamagedError, UsageError
from shardpoint.format.coding import mask, masked_crc
from shardpoint.format.dtypes import Array
from shardpoint.group.rank import Rank
from shardpoint.stores.store import Options, Store
from shardpoint.stores.threads import REMOTE_THREADS, in_parallel
from shardpoint.stores.urls import Url

_FETCH_THREADS = 16
_SCAN_THREADS = 4
_PATIENCE_SECONDS, _POLL_SECONDS = 5.0, 0.2

# Inside a run: its store, which keeps the index of each file so that a resume scans nothing, and the worker's rank.
current_run: contextvars.ContextVar[tuple[Store, Rank] | None] = contextvars.ContextVar("current_run", default=None)


class TFRecords(ChunkedFiles):
    """Serves the serialized records of some files, as examples.

    Args:
        urls: One or several, each a file, a folder, or a pattern with * or **.
        storage_options: For fsspec.
        compression: "gzip" or "zlib", if the files were written so.
    """

    def __init__(
        self, urls: Url | Iterable[Url], storage_options: Options = None, compression: str | None = None
    ) -> None:
        if compression and str(compression).lower() not in ("gzip", "zlib"):
            raise UsageError(f'compression is "gzip", "zlib" or None, not {compression!r}')
        self.files, self.has_random_access = find(urls, storage_options), not compression
        cache, rank = current_run.get() or (None, None)
        self._indexes = [(CompressedIndex if compression else PlainIndex)(file, cache) for file in self.files]
        _complete(self._indexes, *((rank.number, rank.layout.workers) if rank else (0, 1)))
        self.file_starts = np.cumsum([0, *(len(index.offsets) - 1 for index in self._indexes)])
        self._file_chunks = np.cumsum([0, *(len(index.firsts) for index in self._indexes)])
        firsts = (start + index.firsts for start, index in zip(self.file_starts, self._indexes, strict=False))
        self.starts = np.concatenate([*firsts, self.file_starts[-1:]])
        self.sizes = np.concatenate([np.diff(one.offsets[one.firsts], append=one.offsets[-1]) for one in self._indexes])
        self._pool = ThreadPoolExecutor(_FETCH_THREADS, "shardpoint-records")

    @functools.cached_property
    def _cache(self) -> ChunkCache:
        return ChunkCache(self)

    def __getitem__(self, index: int) -> bytes:
        index = range(len(self))[operator.index(index)]
        if not self.has_random_access:
            self._cache.expect(np.array([index]))
            return bytes(self._cache.take(np.array([index]))[0])
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[bytes]:
        """A file on a disk is opened once for all its records. In a bucket each takes a request."""
        if not self.has_random_access:
            return list(map(self.__getitem__, indices))
        wanted, found = np.asarray(indices, np.int64), list[Any](indices)
        requests: list[tuple[int, Array]] = []
        for file, places in grouped(np.searchsorted(self.file_starts, wanted, side="right") - 1):
            is_remote = self.files[file].store.backend.remote
            requests += [(file, one) for one in places[:, None]] if is_remote else [(file, places)]

        def fetch(file: int, places: Array) -> None:
            (store, name, _), records = self.files[file], wanted[places] - self.file_starts[file]
            starts, stops = (self._indexes[file].offsets[records + side].tolist() for side in (0, 1))
            for place, record, framed in zip(
                places.tolist(), records, store.read_ranges(name, starts, stops), strict=True
            ):
                found[place] = framed[HEADER:-FOOTER]
                if masked_crc(found[place]) != framed[-FOOTER:]:
                    raise DamagedError(f"record {record} of {self.files[file].url} does not match its checksum")

        in_threads = any(self.files[file].store.backend.remote for file, _ in requests)
        list((self._pool.map if in_threads else map)(fetch, *zip(*requests, strict=True)))
        return found

    def load(self, chunk: int) -> Array:
        file = int(np.searchsorted(self._file_chunks, chunk, side="right")) - 1
        index, (first, stop) = self._indexes[file], self.starts[chunk : chunk + 2] - self.file_starts[file]
        offsets = index.offsets[first : stop + 1]
        data = index.read(chunk - int(self._file_chunks[file]), int(offsets[0]), int(offsets[-1]))
        starts, ends = offsets[:-1] - offsets[0] + HEADER, offsets[1:] - offsets[0] - FOOTER
        records = [data[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]
        stored = np.frombuffer(data, np.uint8)[ends[:, None] + np.arange(FOOTER)].view("<u4")[:, 0]
        found: Any = np.fromiter(map(crc32c, records), np.int64, len(records))
        for record in np.flatnonzero(mask(found) != stored)[:1]:
            raise DamagedError(f"record {first + record} of {self.files[file].url} does not match its checksum")
        return np.fromiter(records, object, len(records))


def _complete(indexes: list[PlainIndex], rank: int, workers: int) -> None:
    """Workers share out the scans. One that waits in vain for another's does it itself, as their files may differ."""

    def still_missing(some: list[PlainIndex]) -> list[PlainIndex]:
        found = in_parallel(lambda index: index.recall(), some, REMOTE_THREADS)
        return [index for index, is_found in zip(some, found, strict=True) if not is_found]

    def scan(some: list[PlainIndex]) -> None:
        in_parallel(lambda index: index.scan(), some, _SCAN_THREADS)

    began, missing = time.monotonic(), set(still_missing(indexes))
    scan([index for index in indexes[rank::workers] if index in missing])
    others = [index for number, index in enumerate(indexes) if index in missing and number % workers != rank]
    heard = time.monotonic()
    patience = _PATIENCE_SECONDS + heard - began
    while others and time.monotonic() < heard + patience:
        time.sleep(_POLL_SECONDS)
        count, others = len(others), still_missing(others)
        heard = time.monotonic() if len(others) < count else heard
    scan(others)
