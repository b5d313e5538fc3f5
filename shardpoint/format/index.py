"""A bundle's index: where the bytes of each tensor lie.

The index is a LevelDB table. The key "" holds TensorFlow's BundleHeaderProto, and each other key a BundleEntryProto
with the dtype, shape, file, offset, size and masked CRC32C. Ours are uncompressed, and TensorFlow's may use Snappy.

A tensor that spans files or workers has one entry that lists its slices, which cover it exactly once. Each slice has an
entry of its own. Tensors that TensorFlow cannot read in slices stay whole unless they are sharded: those of the dtypes
that dtypes.py marks, and those of a rank over 8.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from shardpoint.errors import DamagedError, VersionError
from shardpoint.format import protos
from shardpoint.format.coding import mask, unmask
from shardpoint.format.dtypes import DTYPES, ENCODED, NAMES, Shape
from shardpoint.format.slices import Slice, tiles
from shardpoint.format.table import read_table, write_table

MAX_TENSOR_BYTES = 1 << 50
MAX_RANK = 64
NO_CHECKSUM = -1  # of a piece in a safetensors file
_BUNDLE_VERSION = 1
_FULL_EXTENT = -1


class Piece(NamedTuple):
    """Holds one stored run of bytes: a whole tensor, or a slice of it."""

    slice: Slice
    file: int
    offset: int
    size: int
    crc: int
    blocks: bytes = b""  # the running checksum at the end of each block but the last; kept in the manifest
    changes: "Piece | None" = None  # where the rows lie that differ from these bytes. See changed_rows.py


class Tensor(NamedTuple):
    dtype: str
    shape: Shape
    pieces: tuple[Piece, ...]

    @property
    def nbytes(self) -> int:
        return sum(piece.size for piece in self.pieces)

    @property
    def has_changes(self) -> bool:
        return any(piece.changes for piece in self.pieces)

    @property
    def stored(self) -> list[Piece]:
        """Gives its pieces and their changes."""
        return [*self.pieces, *(piece.changes for piece in self.pieces if piece.changes)]


@dataclass(frozen=True)
class Index:
    file_count: int
    tensors: dict[str, Tensor]


def data_name(prefix: str, file: int, file_count: int) -> str:
    return f"{prefix}.data-{file:05d}-of-{file_count:05d}"


def write_index(index: Index) -> bytes:
    header = protos.Header(num_shards=index.file_count, version={"producer": _BUNDLE_VERSION})
    rows = {b"": header.SerializeToString()}
    for key, tensor in index.tensors.items():
        name = key.encode(errors="surrogateescape")
        if len(tensor.pieces) == 1 and tensor.pieces[0].slice.shape == tensor.shape:
            rows[name] = _piece_entry(tensor.dtype, tensor.pieces[0])
            continue
        entry = _entry(tensor.dtype, tensor.shape)
        for piece in tensor.pieces:
            extents = list(zip(*piece.slice, strict=True))
            entry.slices.add(extent=[{"start": start, "length": length} for start, length in extents])
            rows[_slice_key(name, extents)] = _piece_entry(tensor.dtype, piece)
        rows[name] = entry.SerializeToString()
    return write_table(rows)


def _entry(dtype: str, shape: Shape) -> Any:
    entry = protos.Entry(dtype=DTYPES[dtype].number)
    entry.shape.SetInParent()
    for size in shape:
        entry.shape.dim.add(size=size)
    return entry


def _piece_entry(dtype: str, piece: Piece) -> bytes:
    entry = _entry(dtype, piece.slice.shape)
    entry.shard_id, entry.offset, entry.size, entry.crc32c = piece.file, piece.offset, piece.size, mask(piece.crc)
    return bytes(entry.SerializeToString())


def read_index(data: bytes) -> Index:
    rows = read_table(data)
    try:
        header = protos.Header.FromString(rows.pop(b"", b""))
        if header.num_shards < 1:
            raise DamagedError("it has no header")
        if header.endianness or header.version.min_consumer > _BUNDLE_VERSION:
            raise VersionError("it is big-endian, or of a newer bundle version than this release reads")
        tensors = {
            name.decode(errors="surrogateescape"): _read_tensor(name, rows, header.num_shards)
            for name in rows
            if not name.startswith(b"\0")
        }
    except DecodeError as error:
        raise DamagedError("an entry is malformed") from error
    return Index(header.num_shards, tensors)


def _read_tensor(name: bytes, rows: dict[bytes, bytes], file_count: int) -> Tensor:
    entry = protos.Entry.FromString(rows[name])
    label, slices = name.decode(errors="replace"), entry.slices
    if entry.dtype not in NAMES:
        raise VersionError(f"{label} has dtype number {entry.dtype}, which this release does not know")
    dtype, shape = NAMES[entry.dtype], _shape(entry)
    itemsize = DTYPES[dtype].itemsize
    if (
        len(shape) > MAX_RANK
        or min(shape, default=0) < 0
        or math.prod(filter(None, shape)) * itemsize > MAX_TENSOR_BYTES
    ):
        raise DamagedError(f"{label} claims the impossible shape {shape[:MAX_RANK]}")
    parts = [_read_slice(name, shape, stored, rows) for stored in slices] if slices else [(Slice.whole(shape), entry)]
    if slices and not tiles([part for part, _ in parts], shape):
        raise DamagedError(f"the slices of {label} leave a gap or overlap")
    for part, stored in parts:
        fits = part.size <= stored.size <= MAX_TENSOR_BYTES if dtype in ENCODED else stored.size == part.size * itemsize
        item = 0 <= stored.shard_id < file_count and 0 <= stored.offset <= MAX_TENSOR_BYTES
        agrees = stored is entry or (stored.dtype == entry.dtype and _shape(stored) == part.shape)
        if not (fits and item and agrees):
            raise DamagedError(f"the entry of {label} contradicts its shape, dtype or the number of files")
    return Tensor(dtype, shape, tuple(Piece(s, e.shard_id, e.offset, e.size, unmask(e.crc32c)) for s, e in parts))


def _shape(entry: Any) -> Shape:
    return tuple([dim.size for dim in entry.shape.dim])


def _read_slice(name: bytes, shape: Shape, stored: Any, rows: dict[bytes, bytes]) -> tuple[Slice, Any]:
    extents = [(e.start, e.length if e.HasField("length") else _FULL_EXTENT) for e in stored.extent]
    row = rows.get(_slice_key(name, extents)) if len(extents) == len(shape) else None
    if row is None:
        raise DamagedError(f"a slice of {name.decode(errors='replace')} has no entry")
    lengths = tuple(
        full if length == _FULL_EXTENT else length for (_, length), full in zip(extents, shape, strict=True)
    )
    return Slice(tuple(start for start, _ in extents), lengths), protos.Entry.FromString(row)


def _slice_key(name: bytes, extents: list[tuple[int, int]]) -> bytes:
    """Gives a slice's key in TensorFlow's ordered code: 0, the name, the rank, then each start and length."""
    escaped = b"\0\xff".join(part.replace(b"\xff", b"\xff\0") for part in name.split(b"\0"))
    rank = bytes([1, len(extents)]) if extents else b"\0"
    return b"\0" + escaped + b"\0\1" + rank + b"".join(_ordered(number) for extent in extents for number in extent)


def _ordered(number: int) -> bytes:
    """Encodes a signed number in as many bytes as it has leading ones, each byte adding seven bits."""
    width = max(number, ~number).bit_length() // 7 + 1
    marker = ((1 << width) - 1) << 7 * width
    return (number % (1 << 8 * width) ^ marker).to_bytes(width, "big")
