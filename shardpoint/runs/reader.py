"""Reading tensors from a checkpoint by range, each byte verified."""

import contextlib
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from crc32c import crc32c

from shardpoint.errors import DamagedError, MissingError, RemovedError, VersionError
from shardpoint.format import changed_rows, migrations, safetensors, table
from shardpoint.format import manifest as manifests
from shardpoint.format.dtypes import DTYPES, ENCODED, Array, raw_bytes
from shardpoint.format.graph import Graph, read_graph
from shardpoint.format.index import Index, Piece, Tensor, data_name, read_index
from shardpoint.format.manifest import BLOCK_BYTES, MANIFEST, PREFIX, Catalog, Extension, Manifest, join
from shardpoint.format.records import Folder
from shardpoint.format.sealed import unseal
from shardpoint.format.slices import Slice
from shardpoint.format.values import Encoded, decode
from shardpoint.plan.reads import Read, ReadItem, plan_reads, requests
from shardpoint.plan.reports import GRAPH_KEY
from shardpoint.runs.log import read_log
from shardpoint.stores.backend import Readable
from shardpoint.stores.store import Store, fill
from shardpoint.stores.threads import LOCAL_THREADS, REMOTE_THREADS, in_parallel

_SCRATCH_BYTES = 32 << 20  # for what is read and not wanted
_CHUNK_BYTES = 512 << 10  # checked while it is still in the processor's cache


class Files(Protocol):
    url: str
    remote: bool

    def name(self, file: int) -> str: ...

    def size(self, file: int) -> int: ...

    def stream(self, file: int, start: int, size: int, consume: Callable[[Readable], None]) -> None: ...


class StoredFiles:
    def __init__(self, store: Store, prefix: str, catalog: Catalog) -> None:
        self._store, self._prefix, self._catalog = store, prefix, catalog
        self.url = store.url_of(prefix)
        self.remote = store.backend.remote

    def _path(self, file: int) -> str:
        listed = self._catalog.safetensors
        return listed.files[file] if listed else data_name(self._prefix, file, self._catalog.index.file_count)

    def name(self, file: int) -> str:
        return self._store.url_of(self._path(file))

    def size(self, file: int) -> int:
        with _expecting(self._store, self._path(file)):
            return self._store.size(self._path(file))

    def stream(self, file: int, start: int, size: int, consume: Callable[[Readable], None]) -> None:
        with _expecting(self._store, self._path(file)):
            self._store.stream(self._path(file), start, size, consume)


@contextlib.contextmanager
def _expecting(store: Store, path: str) -> Iterator[None]:
    """A file of a checkpoint that the log still lists is lost. One of a checkpoint that it omits was removed."""
    try:
        yield
    except MissingError:
        folder = path.partition("/")[0]
        record = read_log(store).record if Folder.parse(folder) else None
        if record and all(entry.folder != folder for entry in record.checkpoints):
            raise RemovedError(f"{store.url_of(folder)} was removed by the run's writer. Open a newer one") from None
        raise DamagedError.of(store.url_of(path), "is missing") from None


@contextlib.contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except DamagedError as error:
        raise DamagedError.of(name, f"is damaged: {error}") from None
    except VersionError as error:
        raise VersionError(f"cannot read {name}: {error}") from None


def _read(store: Store, path: str, limit: int) -> bytes:
    with _expecting(store, path):
        return store.read(path, limit)


def open_foreign(store: Store, prefix: str) -> "CheckpointReader":
    data = _read(store, f"{prefix}.index", table.MAX_BYTES)
    with _blaming(store.url_of(f"{prefix}.index")):
        catalog = Catalog(read_index(data), None)
    return CheckpointReader(catalog, StoredFiles(store, prefix, catalog))


def open_safetensors(store: Store, name: str) -> "CheckpointReader":
    """Opens one file, or those that an index lists. It reads only their headers."""
    places: dict[str, str] = {}
    if name.endswith(safetensors.INDEX_SUFFIX):
        data = _read(store, name, safetensors.MAX_HEADER_BYTES)
        with _blaming(store.url_of(name)):
            places = safetensors.read_weight_map(data)
    files = sorted(set(places.values())) or [name]

    def header(number: int) -> tuple[dict[str, Tensor], dict[str, str], dict[str, tuple[int, int]]]:
        with _expecting(store, file := files[number]):
            size, start = store.size(file), safetensors.LENGTH_BYTES
        length = int.from_bytes(store.read_range(file, 0, start), "little") if size > start else 0
        with _blaming(store.url_of(file)):
            if not 0 < length <= min(size - start, safetensors.MAX_HEADER_BYTES):
                raise DamagedError("it is cut short, or is no safetensors file")
            return safetensors.read_header(store.read_range(file, start, length), number)

    tensors, paths = dict[str, Tensor](), dict[str, str]()
    headers = list(in_parallel(header, range(len(files)), REMOTE_THREADS))
    for file, (own, own_paths, _) in zip(files, headers, strict=True):
        tensors |= {key: tensor for key, tensor in own.items() if not places or places.get(key) == file}
        paths |= own_paths
    for key in places.keys() - tensors.keys():
        raise DamagedError.of(store.url_of(places[key]), f"lacks {key}, which its index lists")
    catalog = Catalog(Index(len(files), tensors), None, safetensors.Safetensors(files, paths, headers[0][2]))
    return CheckpointReader(catalog, StoredFiles(store, name, catalog))


def read_manifest(store: Store, folder: str) -> Manifest:
    path = f"{folder}/{MANIFEST}".lstrip("/")
    data = _read(store, path, manifests.MAX_BYTES)
    with _blaming(store.url_of(path)):
        return migrations.manifest(unseal(data, Manifest))


def open_folder(store: Store, folder: str) -> "CheckpointReader":
    """Opens one of our checkpoints. The folder is empty text where the store's root is the checkpoint."""
    prefix, path = (f"{folder}/{name}".lstrip("/") for name in (PREFIX, MANIFEST))
    manifest = read_manifest(store, folder)
    data = _read(store, f"{prefix}.index", table.MAX_BYTES)
    with _blaming(store.url_of(f"{prefix}.index")):
        if crc32c(data) != manifest.index_crc32c:
            raise DamagedError("it does not match the checksum in the manifest")
        index = read_index(data)
    with _blaming(store.url_of(path)):
        catalog = join(index, manifest)
    return CheckpointReader(catalog, StoredFiles(store, prefix, catalog))


class _Changed(NamedTuple):
    key: str
    piece: Piece
    changes: Array
    part: Slice  # of the piece
    out: Array


class CheckpointReader:
    def __init__(self, catalog: Catalog, files: Files) -> None:
        self.catalog = catalog
        self.files = files
        self.tensors = catalog.index.tensors
        self.manifest = catalog.manifest
        self.block_bytes = catalog.manifest.block_bytes if catalog.manifest else BLOCK_BYTES
        self.is_foreign = catalog.manifest is None or catalog.manifest.foreign  # TensorFlow chose what it holds
        self._sizes: dict[int, int] = {}

    def graph(self) -> Graph | None:
        """Gives None in a checkpoint that goes by names."""
        if GRAPH_KEY not in self.tensors:
            return None
        data = self.read(GRAPH_KEY) if self.tensors[GRAPH_KEY][:2] == ("string", ()) else None
        with _blaming(self.files.url):
            extension = self.manifest.graph if self.manifest else Extension()
            return migrations.graph(read_graph(b"" if data is None else data.item(), extension))

    def check_sizes(self, keys: Iterable[str]) -> None:
        """Sees that the files are long enough for these tensors, before memory is set aside on the index's word."""
        pieces = [piece for key in keys for piece in self.tensors[key].stored if piece.size]
        unknown = list({piece.file for piece in pieces} - self._sizes.keys())
        self._sizes.update(zip(unknown, in_parallel(self.files.size, unknown, REMOTE_THREADS), strict=True))
        for piece in pieces:
            if piece.offset + piece.size > self._sizes[piece.file]:
                raise DamagedError.of(self.files.name(piece.file), "is cut short")

    def read(self, key: str, part: Slice | None = None) -> Array:
        tensor = self.tensors[key]
        part = part or Slice.whole(tensor.shape)
        if tensor.nbytes > BLOCK_BYTES:
            self.check_sizes([key])
        out = np.empty(part.shape, DTYPES[tensor.dtype].numpy)
        self.fill([(ReadItem(key, part), out)])
        return out

    def peek(self, key: str, part: Slice) -> Array:
        """Reads no more than the slice's own range, even where that leaves it unverified.

        TensorFlow keeps one checksum a tensor, so a part of a large one can be verified only by reading all of it.
        """
        tensor = self.tensors[key]
        if self.manifest or tensor.nbytes <= BLOCK_BYTES or part.shape == tensor.shape:
            return self.read(key, part)
        self.check_sizes([key])
        out = np.empty(part.shape, DTYPES[tensor.dtype].numpy)
        self.fill([(ReadItem(key, part), out)], lambda reads: self.run([_narrowed(read) for read in reads]))
        return out

    def fill(self, items: Sequence[tuple[ReadItem, Array]], run: Callable[[list[Read]], None] | None = None) -> None:
        """Reads each slice into its array, which is contiguous and of its shape, from whichever pieces overlap it."""
        reads: list[Read] = []
        copies: list[tuple[Array, Array]] = []
        changed: list[_Changed] = []
        scratch_bytes = 0

        def flush() -> None:
            (run or self.run)(reads)
            for target, source in copies:
                target[...] = source
            in_parallel(self._apply, changed, LOCAL_THREADS)
            for pending in (reads, copies, changed):
                pending.clear()

        for (key, wanted, *_), out in items:
            tensor = self.tensors[key]
            for piece in tensor.pieces:
                if not piece.size:
                    continue
                if piece.changes and (common := piece.slice.overlap(wanted)):
                    if scratch_bytes > _SCRATCH_BYTES:
                        flush()
                        scratch_bytes = 0
                    scratch = np.empty(piece.changes.size, np.uint8)
                    scratch_bytes += scratch.nbytes
                    reads += plan_reads(key, piece.changes, self.block_bytes, 0, scratch.data)
                    changed.append(_Changed(key, piece, scratch, common, out[common.index_in(wanted)]))
                if piece.slice == wanted and tensor.dtype not in ENCODED:  # the usual case, without the geometry
                    reads += plan_reads(key, piece, self.block_bytes, 0, raw_bytes(out).data)
                    continue
                common = piece.slice.overlap(wanted)
                if common is None:
                    continue
                target = out[common.index_in(wanted)]
                if tensor.dtype in ENCODED:
                    target[...] = self._decode(key, piece)[common.index_in(piece.slice)]
                    continue
                first, stop = common.span_in(piece.slice)
                if stop - first != common.size or not target.flags.c_contiguous:  # cut another way than it is wanted
                    rows = piece.slice.along(0, common.start[0] - piece.slice.start[0], common.shape[0])
                    if scratch_bytes > _SCRATCH_BYTES and not piece.changes:  # whose base must be read before them
                        flush()
                        scratch_bytes = 0
                    scratch = np.empty(rows.shape, out.dtype)
                    scratch_bytes += scratch.nbytes
                    copies.append((target, scratch[common.index_in(rows)]))
                    first, target = rows.span_in(piece.slice)[0], scratch
                reads += plan_reads(key, piece, self.block_bytes, first * out.itemsize, raw_bytes(target).data)
        flush()

    def _apply(self, changed: _Changed) -> None:
        key, piece, changes, part, out = changed
        assert piece.changes is not None
        with _blaming(f"{self.catalog.name(key)} in {self.files.name(piece.changes.file)}"):
            changed_rows.apply(changes, piece.slice, part, out)

    def _decode(self, key: str, piece: Piece) -> Array:
        data = bytearray(piece.size)
        self.run([Read(key, piece.file, piece.offset, piece.size, 0, (), 0, memoryview(data))])
        with _blaming(f"{self.catalog.name(key)} in {self.files.name(piece.file)}"):
            return decode(Encoded(self.tensors[key].dtype, piece.slice.shape, bytes(data), piece.crc))

    def verify(self, advance: Callable[[int], None], files: Container[int] | None = None) -> list[str]:
        """Reads every byte, or those of some data files, and keeps none. Gives what is wrong, at most once a file."""
        problems: dict[int, str] = {}
        reads: list[Read] = []
        for key, tensor in self.tensors.items():
            for piece in (piece for piece in tensor.stored if files is None or piece.file in files):
                if tensor.dtype not in ENCODED:
                    reads += plan_reads(key, piece, self.block_bytes, 0, memoryview(b""))
                    continue
                try:
                    self.check_sizes([key])
                    self._decode(key, piece)
                except DamagedError as error:
                    problems.setdefault(piece.file, str(error))
                advance(piece.size)

        def check(request: list[Read]) -> None:
            try:
                self._request(request)
            except DamagedError as error:
                problems.setdefault(request[0].file, str(error))
            advance(sum(read.size for read in request))

        in_parallel(check, requests(reads), self._threads)
        return [problems[file] for file in sorted(problems)]

    @property
    def _threads(self) -> int:
        return REMOTE_THREADS if self.files.remote else LOCAL_THREADS

    def run(self, reads: list[Read]) -> None:
        in_parallel(self._request, requests(reads), self._threads)

    def _request(self, reads: list[Read]) -> None:
        def consume(stream: Readable) -> None:
            for read in reads:
                if not _receive(stream, read):
                    problem = f"is damaged: {self.catalog.name(read.key)} does not match its checksum"
                    raise DamagedError.of(self.files.name(read.file), problem)

        first, last = reads[0], reads[-1]
        self.files.stream(first.file, first.offset, last.offset + last.size - first.offset, consume)


def _narrowed(read: Read) -> Read:
    if len(read.target) == read.size:
        return read
    return read._replace(offset=read.offset + read.skip, size=len(read.target), checks=(), skip=0)


def _receive(stream: Readable, read: Read) -> bool:
    """Takes one read off the stream. False where a checksum fails."""
    crc, position, stop = read.crc, 0, read.skip + len(read.target)
    spare = memoryview(bytearray(min(read.size - len(read.target), _CHUNK_BYTES)))
    for end, expected in read.checks or [(read.size, 0)]:
        while position < end:
            if read.skip <= position < stop:
                chunk = read.target[position - read.skip : min(position + _CHUNK_BYTES, end) - read.skip]
            else:
                chunk = spare[: (min(end, read.skip) if position < read.skip else end) - position]
            fill(stream, chunk)
            crc = crc32c(chunk, crc)
            position += len(chunk)
        if read.checks and crc != expected:
            return False
    return True
