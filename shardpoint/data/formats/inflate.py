"""Reading a gzip or zlib file from the middle.

A first read of the whole file notes access points. Each is the boundary of two deflate blocks, with the 32 kB of output
before it, which is all that the decoder needs to go on from there. Python's zlib module can neither find such a
boundary nor start on one, since it may lie within a byte. So this calls the C library.
indexed_gzip will not do: it loads all windows of a file at once, where a worker fetches only those that it needs.
"""

import ctypes
import ctypes.util
import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

WINDOW_BYTES = 32 << 10
_OUT_BYTES = 1 << 20
_RAW, _WITH_HEADER = -15, 47
_STREAM_END, _NEEDS_INPUT, _TO_END_OF_BLOCK = 1, -5, 5
_GZIP_TRAILER = 8


class InflateError(ValueError):
    """The bytes are no deflate stream, or it ends too early."""


class _Stream(ctypes.Structure):
    _fields_ = [
        *(("next_in", ctypes.c_void_p), ("avail_in", ctypes.c_uint), ("total_in", ctypes.c_ulong)),
        *(("next_out", ctypes.c_void_p), ("avail_out", ctypes.c_uint), ("total_out", ctypes.c_ulong)),
        *(("msg", ctypes.c_char_p), ("internal", ctypes.c_void_p * 4), ("data_type", ctypes.c_int)),
        *(("adler", ctypes.c_ulong), ("reserved", ctypes.c_ulong)),
    ]


@functools.cache
def _library() -> Any:
    library = ctypes.CDLL(ctypes.util.find_library("z") or "libz.so.1")
    library.zlibVersion.restype = ctypes.c_char_p
    return library


class Piece(NamedTuple):
    data: bytes
    consumed: int  # of the input, so far
    spare_bits: int | None  # at an access point: how many bits of the last consumed byte belong to the next block


def inflate(parts: Iterable[bytes], spare_bits: int = 0, window: bytes | None = None) -> Iterator[Piece]:
    """Unpacks from a file's start, or with a `window` from an access point. The byte with spare bits comes first."""
    library, stream, out = _library(), _Stream(), ctypes.create_string_buffer(_OUT_BYTES)
    pointer, is_raw = ctypes.byref(stream), window is not None
    library.inflateInit2_(pointer, _RAW if is_raw else _WITH_HEADER, library.zlibVersion(), ctypes.sizeof(stream))
    if window is not None:
        library.inflateSetDictionary(pointer, window, len(window))
    given = to_skip = 0
    has_ended = False
    try:
        for part in parts:
            if spare_bits and not given:
                library.inflatePrime(pointer, spare_bits, part[0] >> 8 - spare_bits)
                to_skip = 1
            given += len(part)
            left, start = len(part), ctypes.cast(ctypes.c_char_p(part), ctypes.c_void_p).value or 0
            while True:
                skipped = min(to_skip, left)
                to_skip, left = to_skip - skipped, left - skipped
                stream.next_in, stream.avail_in = start + len(part) - left, left
                stream.next_out, stream.avail_out = ctypes.addressof(out), _OUT_BYTES
                result = library.inflate(pointer, _TO_END_OF_BLOCK)
                if result == _NEEDS_INPUT:
                    break
                if result not in (0, _STREAM_END):
                    raise InflateError((stream.msg or b"it cannot be unpacked").decode())
                left, has_ended, state = stream.avail_in, result == _STREAM_END, stream.data_type
                is_between_blocks = state & 0xC0 == 0x80 and not has_ended
                data = ctypes.string_at(out, _OUT_BYTES - stream.avail_out)
                yield Piece(data, given - left, state & 7 if is_between_blocks else None)
                if has_ended:  # gzip files that were joined are one
                    library.inflateReset2(pointer, _WITH_HEADER)
                    to_skip, is_raw = _GZIP_TRAILER * is_raw, False
        if not has_ended:
            raise InflateError("it is cut short")
    finally:
        library.inflateEnd(pointer)
