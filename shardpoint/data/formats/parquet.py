"""Parquet files in any store, through pyarrow."""

import collections
import contextlib
import functools
import io
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from shardpoint.data import arrow
from shardpoint.data.chunks import ChunkCache, ChunkedFiles, first_of_each_chunk
from shardpoint.data.files import File, find
from shardpoint.data.source import each
from shardpoint.errors import DamagedError, UsageError
from shardpoint.format.dtypes import Nest
from shardpoint.stores.store import Options
from shardpoint.stores.threads import REMOTE_THREADS, in_parallel
from shardpoint.stores.urls import Url

if TYPE_CHECKING:
    import pyarrow.parquet

_PROBED_CHUNKS = 8


class Parquet(ChunkedFiles):
    """Serves the rows of some files, as examples that are dicts of column to value.

    Args:
        urls: One or several, each a file, a folder, or a pattern with * or **. Folders such as day=3 become columns.
        columns: The ones to read. By default they are those of the first file, except an index that pandas added.
        storage_options: For fsspec.
    """

    def __init__(
        self, urls: Url | Iterable[Url], columns: Sequence[str] | None = None, storage_options: Options = None
    ) -> None:
        try:
            import pyarrow.parquet

            from shardpoint.data.formats.schemas import Schemas
        except ImportError as error:
            raise UsageError("Parquet needs pyarrow. Install Shardpoint with its [parquet] extra") from error
        self._arrow = pyarrow
        self.files = find(urls, storage_options)
        self._footers = list(in_parallel(self._footer, self.files, REMOTE_THREADS))
        wanted = [columns] if isinstance(columns, str) else columns
        self._schemas = Schemas(self.files, [metadata for _, metadata in self._footers], wanted)
        self._chunks: list[tuple[int, list[int]]] = []  # a file, and some of its row groups
        counts, sizes = [0], []
        for file, (_, metadata) in enumerate(self._footers):
            groups = [n for n in range(metadata.num_row_groups) if metadata.row_group(n).num_rows]
            own = np.array([self._size(metadata.row_group(n)) for n in groups], np.int64)
            for places in np.split(np.arange(len(groups)), first_of_each_chunk(own.cumsum() - own))[1:]:
                self._chunks.append((file, [groups[place] for place in places]))
                counts.append(sum(metadata.row_group(groups[place]).num_rows for place in places))
                sizes.append(max(own[places].sum(), 1))
        self.starts, self.sizes = np.cumsum(counts), np.array(sizes, np.int64)
        self.file_starts = np.cumsum([0, *(metadata.num_rows for _, metadata in self._footers)])

    @contextlib.contextmanager
    def _reading(self, file: File) -> Iterator[None]:
        try:
            yield
        except (self._arrow.ArrowException, OSError) as error:
            raise DamagedError(f"{file.url} is damaged, or is no Parquet file: {error}") from error

    def _footer(self, file: File) -> tuple[int, "pyarrow.parquet.FileMetaData"]:
        size = file.store.size(file.name)
        with self._reading(file):
            return size, self._arrow.parquet.read_metadata(_Ranges(file, size))

    def _size(self, group: Any) -> int:
        return sum(one.total_uncompressed_size for one in _parts_of(group, self._schemas.common.names))

    @functools.cached_property
    def _cache(self) -> ChunkCache:
        return ChunkCache(self)

    def __getitem__(self, index: int) -> dict[str, Nest]:
        indices = np.array([range(len(self))[operator.index(index)]])
        self._cache.expect(indices)
        return dict(each(operator.itemgetter(0), self._cache.take(indices)))

    def load(self, chunk: int) -> dict[str, Nest]:
        return arrow.columns_of(self._table(chunk, self._schemas.common.names))

    def _table(self, chunk: int, names: Sequence[str]) -> "pyarrow.Table":
        number, groups = self._chunks[chunk]
        file, (size, metadata) = self.files[number], self._footers[number]
        with self._reading(file):
            reader = self._arrow.parquet.ParquetFile(
                _Ranges(file, size), metadata=metadata, pre_buffer=True, page_checksum_verification=True
            )
            table = reader.read_row_groups(groups, names, use_threads=False)
        return self._schemas.conformed(number, table, names)

    def uneven_rows(self) -> list[int]:
        return self._uneven_rows

    @functools.cached_property
    def _uneven_rows(self) -> list[int]:
        """Reads the first chunks, and a few whose footers count other numbers of values in a row, or empty lists."""
        names = [field.name for field in self._schemas.common if arrow.has_lengths(field.type)]
        if not names:
            return []
        unlike = collections.defaultdict[str, dict[object, int]](dict)  # by part, and what a footer says of it: a chunk
        for chunk, (file, groups) in enumerate(self._chunks):
            for group in map(self._footers[file][1].row_group, groups):
                for part in _parts_of(group, names):
                    has_empty = bool(part.statistics and part.statistics.null_count)
                    unlike[part.path_in_schema].setdefault((part.num_values / group.num_rows, has_empty), chunk)
        chunks = {chunk for found in unlike.values() for chunk in list(found.values())[:3]}
        chosen = sorted(chunks | {*range(min(_PROBED_CHUNKS, len(self._chunks)))})
        return arrow.uneven_rows((int(self.starts[chunk]), self._table(chunk, names)) for chunk in chosen)


def _parts_of(group: Any, names: Sequence[str]) -> list[Any]:
    """Gives what a row group's footer says of each of the stored parts of these columns."""
    parts, starts = map(group.column, range(group.num_columns)), tuple(f"{name}." for name in names)
    return [one for one in parts if f"{one.path_in_schema}.".startswith(starts)]


class _Ranges(io.RawIOBase):
    """Shows a store's file to pyarrow, with one request for each read."""

    def __init__(self, file: File, size: int) -> None:
        self._file, self._size, self._position = file, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(self._size - self._position, 0)
        data = self._file.store.read_range(self._file.name, self._position, left if size < 0 else min(size, left))
        self._position += len(data)
        return data
