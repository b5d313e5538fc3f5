"""A whole tensor in host memory, and its bytes in a data file.

Numbers lie row-major and little-endian. Strings are a varint length each, a masked checksum of the lengths as 32-bit
words, and then the bytes. Each variant is a varint length, the bytes and the masked running checksum. For both, the
entry's checksum takes each length as a fixed word: 32 bits for a string under 4 GiB, and else 64.
"""

import math
import struct
from typing import NamedTuple

import numpy as np
from crc32c import crc32c

from shardpoint.errors import DamagedError
from shardpoint.format.coding import mask, read_varint, varint
from shardpoint.format.dtypes import ENCODED, Array, Shape, raw_bytes


class Value(NamedTuple):
    dtype: str
    array: Array


class Encoded(NamedTuple):
    dtype: str
    shape: Shape
    data: bytes
    crc: int


def of_bytes(items: list[bytes], shape: Shape) -> Array:
    array = np.empty(len(items), object)
    array[:] = items
    return array.reshape(shape)


def encode(value: Value) -> Encoded:
    if value.dtype in ENCODED:
        data, crc = _ENCODERS[value.dtype](list(value.array.flat))
    else:
        data = raw_bytes(np.ascontiguousarray(value.array)).tobytes()
        crc = crc32c(data)
    return Encoded(value.dtype, value.array.shape, data, crc)


def decode(encoded: Encoded) -> Array:
    """Strings or variants, checked. Their checksum is not that of the stored bytes, so they are encoded again."""
    count = math.prod(encoded.shape)
    if count > len(encoded.data):
        raise DamagedError("it has fewer bytes than elements")
    if encoded.dtype == "string":
        items = split_strings(encoded.data, count, gap=4)
    else:
        items = _split_variants(encoded.data, count)
    if _ENCODERS[encoded.dtype](items) != (encoded.data, encoded.crc):
        raise DamagedError("its bytes do not match their checksum")
    return of_bytes(items, encoded.shape)


def split_strings(data: bytes, count: int, gap: int) -> list[bytes]:
    """Reads `count` lengths, skips `gap` bytes, and cuts the rest by those lengths."""
    lengths, position = [], 0
    for _ in range(count):
        length, position = read_varint(data, position)
        lengths.append(length)
    position += gap
    items = []
    for length in lengths:
        items.append(data[position : position + length])
        position += length
    return items


def _split_variants(data: bytes, count: int) -> list[bytes]:
    items, position = [], 0
    for _ in range(count):
        length, position = read_varint(data, position)
        items.append(data[position : position + length])
        position += length + 4
    return items


def _encode_strings(items: list[bytes]) -> tuple[bytes, int]:
    lengths = [len(item) for item in items]
    crc = crc32c(b"".join(struct.pack("<I" if length < 1 << 32 else "<Q", length) for length in lengths))
    rest = b"".join([struct.pack("<I", mask(crc)), *items])
    return b"".join(map(varint, lengths)) + rest, crc32c(rest, crc)


def _encode_variants(items: list[bytes]) -> tuple[bytes, int]:
    parts, crc = [], 0
    for item in items:
        crc = crc32c(item, crc32c(struct.pack("<Q", len(item)), crc))
        check = struct.pack("<I", mask(crc))
        crc = crc32c(check, crc)
        parts += [varint(len(item)), item, check]
    return b"".join(parts), crc


_ENCODERS = {"string": _encode_strings, "variant": _encode_variants}
