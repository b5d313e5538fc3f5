"""Random access to TFRecord files in any store."""

import contextlib
import contextvars
import functools
import hashlib
import operator
import os
import struct
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase

import numpy as np

from shardpoint.errors import DamagedError, MissingError, StorageError, UsageError
from shardpoint.format.coding import masked_crc
from shardpoint.format.dtypes import Array
from shardpoint.stores.store import Options, Store, Url, open_store, split_url
from shardpoint.stores.threads import REMOTE_THREADS, in_parallel

_HEADER, _FOOTER = 12, 4
_SCAN_BYTES = 4 << 20
_FETCH_THREADS = 16

# Inside a run: its store, which keeps the offsets of each file so that a resume scans nothing, and the worker's rank.
current_run: contextvars.ContextVar[tuple[Store, int] | None] = contextvars.ContextVar("current_run", default=None)


class TFRecords:
    """The serialized records of some uncompressed files, as `examples`. A * in a file's name matches in its folder."""

    def __init__(self, urls: Url | Iterable[Url], storage_options: Options = None) -> None:
        store_at = functools.cache(lambda folder: open_store(folder, storage_options))
        self._files: list[tuple[Store, str]] = []
        for url in [urls] if isinstance(urls, str | os.PathLike) else urls:
            folder, name = split_url(url)
            store = store_at(folder)
            names = [n for n in store.names() if fnmatchcase(n, name.replace("[", "[[]"))] if "*" in name else [name]
            if not names:
                raise UsageError(f"no file matches {store.url_of(name)}")
            self._files += [(store, name) for name in names]
        if not self._files:
            raise UsageError("TFRecords needs at least one file")
        cache, rank = current_run.get() or (None, 0)
        # Each worker begins elsewhere, and so finds many files already scanned by the others.
        order = np.random.default_rng(rank).permutation(len(self._files)).tolist()
        found = in_parallel(lambda file: _offsets(cache, *self._files[file]), order, REMOTE_THREADS)
        self._offsets = [offsets for _, offsets in sorted(zip(order, found, strict=True), key=operator.itemgetter(0))]
        self._starts = np.cumsum([0, *(len(offsets) - 1 for offsets in self._offsets)])
        self._pool = ThreadPoolExecutor(_FETCH_THREADS, "shardpoint-records")

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> bytes:
        index = range(len(self))[operator.index(index)]
        file = int(np.searchsorted(self._starts, index, side="right")) - 1
        record = index - int(self._starts[file])
        start, stop = self._offsets[file][record : record + 2].tolist()
        store, name = self._files[file]
        framed = store.read_range(name, start, stop - start)
        data = framed[_HEADER:-_FOOTER]
        if masked_crc(data) != framed[-_FOOTER:]:
            raise DamagedError(f"record {record} of {store.url_of(name)} does not match its checksum")
        return data

    def __getitems__(self, indices: Sequence[int]) -> list[bytes]:
        is_remote = any(store.backend.remote for store, _ in self._files)
        return list((self._pool.map if is_remote else map)(self.__getitem__, indices))


def _offsets(cache: Store | None, store: Store, name: str) -> Array:
    if cache is None:
        return _scan(store, name)
    identity = f"{store.url_of(name)}\n{store.version(name)}"
    path = f"data-index/{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
    with contextlib.suppress(MissingError):
        data = cache.read(path)
        if len(data) > _FOOTER and masked_crc(data[:-_FOOTER]) == data[-_FOOTER:]:
            return np.frombuffer(data[:-_FOOTER], "<u8")
    offsets = _scan(store, name)
    with contextlib.suppress(StorageError):  # it only saves time
        cache.write(path, offsets.tobytes() + masked_crc(offsets.tobytes()))
    return offsets


def _scan(store: Store, name: str) -> Array:
    """Where each record begins, and where the last one ends."""
    size = store.size(name)
    offsets, window, window_start = [0], b"", 0
    while (position := offsets[-1]) < size:
        if position + _HEADER > window_start + len(window):
            window, window_start = store.read_range(name, position, min(_SCAN_BYTES, size - position)), position
        header = window[position - window_start : position - window_start + _HEADER]
        if masked_crc(header[:8]) != header[8:]:
            if not position and header[:2] in (b"\x1f\x8b", b"\x78\x9c", b"\x78\x01", b"\x78\xda"):
                raise UsageError(
                    f"{store.url_of(name)} is compressed, which rules out random access. Write it uncompressed"
                )
            raise DamagedError(f"{store.url_of(name)} is damaged at byte {position}, or is no TFRecord file")
        offsets.append(position + _HEADER + struct.unpack("<Q", header[:8])[0] + _FOOTER)
    if position > size:
        raise DamagedError(f"{store.url_of(name)} is cut short in record {len(offsets) - 2}")
    return np.array(offsets, "<u8")
