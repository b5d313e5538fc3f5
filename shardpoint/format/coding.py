"""The integers and checksums that TensorFlow's files are made of."""

import struct

from crc32c import crc32c

from shardpoint.errors import DamagedError

_MASK_DELTA = 0xA282EAD8
_WORD = 0xFFFFFFFF


def mask(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + _MASK_DELTA) & _WORD


def unmask(masked: int) -> int:
    rotated = (masked - _MASK_DELTA) & _WORD
    return (rotated >> 17 | rotated << 15) & _WORD


def masked_crc(data: bytes) -> bytes:
    """Gives the four bytes that follow `data` in a table block or a TFRecord."""
    return struct.pack("<I", mask(crc32c(data)))


def varint(number: int) -> bytes:
    out = bytearray()
    while number > 0x7F:
        out.append(number & 0x7F | 0x80)
        number >>= 7
    out.append(number)
    return bytes(out)


def read_varint(data: bytes, position: int) -> tuple[int, int]:
    if position < len(data) and data[position] < 0x80:
        return data[position], position + 1
    number = 0
    for count, byte in enumerate(data[position : position + 10]):
        number |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return number, position + count + 1
    raise DamagedError("a number in it is cut short")
