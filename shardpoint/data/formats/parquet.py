"""Parquet files in any store, through pyarrow."""

import contextlib
import functools
import io
import operator
from collections.abc import Iterable, Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from shardpoint.data.chunks import ChunkCache, ChunkedFiles, first_of_each_chunk
from shardpoint.data.files import File, find
from shardpoint.data.source import each
from shardpoint.data.tables import arrow_columns, refuse_nulls
from shardpoint.errors import DamagedError, UsageError
from shardpoint.format.dtypes import Array, Nest
from shardpoint.stores.store import Options
from shardpoint.stores.threads import REMOTE_THREADS, in_parallel
from shardpoint.stores.urls import Url

if TYPE_CHECKING:
    import pyarrow.parquet


class Parquet(ChunkedFiles):
    """Serves the rows of some files, as examples that are dicts of column to value.

    Args:
        urls: One or several. A * in a file's name matches in its folder.
        columns: The ones to read. By default all are, except an index that pandas added.
        storage_options: For fsspec.
    """

    def __init__(
        self, urls: Url | Iterable[Url], columns: Sequence[str] | None = None, storage_options: Options = None
    ) -> None:
        try:
            import pyarrow.parquet
        except ImportError as error:
            raise UsageError("Parquet needs pyarrow. Install Shardpoint with its [parquet] extra") from error
        self._arrow = pyarrow
        self.files = find(urls, storage_options)
        self._footers = list(in_parallel(self._footer, self.files, REMOTE_THREADS))
        self._schema = self._common_schema([columns] if isinstance(columns, str) else columns)
        self._chunks: list[tuple[int, list[int]]] = []  # a file, and some of its row groups
        counts, sizes = [0], []
        for file, (_, metadata) in enumerate(self._footers):
            groups = [n for n in range(metadata.num_row_groups) if metadata.row_group(n).num_rows]
            own = np.array([self._size(metadata.row_group(n)) for n in groups], np.int64)
            for places in np.split(np.arange(len(groups)), first_of_each_chunk(own.cumsum() - own))[1:]:
                self._chunks.append((file, [groups[place] for place in places]))
                counts.append(sum(metadata.row_group(groups[place]).num_rows for place in places))
                sizes.append(own[places].sum())
        self.starts, self.sizes = np.cumsum(counts), np.array(sizes, np.int64)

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

    def _common_schema(self, wanted: Sequence[str] | None) -> "pyarrow.Schema":
        def kinds(file: File, metadata: "pyarrow.parquet.FileMetaData") -> dict[str, "pyarrow.DataType"]:
            found = {field.name: field.type for field in metadata.schema.to_arrow_schema()}
            for name in wanted or ():
                if name not in found:
                    raise UsageError(f"{file.url} has no column {name}. It has {', '.join(found)}")
            names = wanted or [name for name in found if not name.startswith("__index_level_")]
            return {name: _without_encoding(self._arrow, found[name]) for name in names}

        first, *others = (kinds(file, footer[1]) for file, footer in zip(self.files, self._footers, strict=True))
        for file, other in zip(self.files[1:], others, strict=True):
            for name in (name for name in {**first, **other} if first.get(name) != other.get(name)):
                raise UsageError(
                    f"the column {name} is {first.get(name, 'absent')} in {self.files[0].url}, and "
                    f"{other.get(name, 'absent')} in {file.url}. Mend the files, or leave it out of columns="
                )
        return self._arrow.schema(first)

    def _size(self, group: Any) -> int:
        columns = (group.column(number) for number in range(group.num_columns))
        names = tuple(f"{name}." for name in self._schema.names)
        return sum(one.total_uncompressed_size for one in columns if f"{one.path_in_schema}.".startswith(names))

    @functools.cached_property
    def _cache(self) -> ChunkCache:
        return ChunkCache(self)

    def __getitem__(self, index: int) -> dict[str, Nest]:
        indices = np.array([range(len(self))[operator.index(index)]])
        self._cache.expect(indices)
        return dict(each(operator.itemgetter(0), self._cache.take(indices)))

    def load(self, chunk: int) -> "pyarrow.Table":
        number, groups = self._chunks[chunk]
        file, (size, metadata) = self.files[number], self._footers[number]
        with self._reading(file):
            reader = self._arrow.parquet.ParquetFile(
                _Ranges(file, size), metadata=metadata, pre_buffer=True, page_checksum_verification=True
            )
            table = reader.read_row_groups(groups, self._schema.names, use_threads=False)
            table = table.select(self._schema.names).cast(self._schema).combine_chunks()
        refuse_nulls(table, file.url)
        return table

    def pick(self, parts: list[tuple["pyarrow.Table", Array]], order: Array) -> dict[str, Nest]:
        return arrow_columns(self._arrow.concat_tables(table.take(rows) for table, rows in parts).take(order))


def _without_encoding(arrow: ModuleType, kind: "pyarrow.DataType") -> "pyarrow.DataType":
    """Writers differ in how they lay out the same values."""
    if arrow.types.is_dictionary(kind):
        return _without_encoding(arrow, kind.value_type)
    if arrow.types.is_list(kind) or arrow.types.is_large_list(kind):
        return arrow.large_list(_without_encoding(arrow, kind.value_type))
    return {arrow.string(): arrow.large_string(), arrow.binary(): arrow.large_binary()}.get(kind, kind)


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
