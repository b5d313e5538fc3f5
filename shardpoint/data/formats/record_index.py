"""Where the records of one TFRecord file lie. One scan finds that, and the run's store keeps it for the next start."""

import contextlib
import hashlib
import struct
import zlib
from array import array
from collections.abc import Iterable, Iterator

import numpy as np

from shardpoint.data.chunks import CHUNK_BYTES, first_of_each_chunk
from shardpoint.data.files import File
from shardpoint.data.formats.inflate import WINDOW_BYTES, InflateError, inflate
from shardpoint.errors import DamagedError, MissingError, StorageError, UsageError
from shardpoint.format.coding import masked_crc
from shardpoint.format.dtypes import Array
from shardpoint.stores.store import Store

HEADER, FOOTER = 12, 4
_SCAN_BYTES = 4 << 20
_SIGNATURES = {b"\x1f\x8b": "gzip", b"\x78\x9c": "zlib", b"\x78\x01": "zlib", b"\x78\x5e": "zlib", b"\x78\xda": "zlib"}


class PlainIndex:
    offsets: Array  # where each record begins, and where the last one ends
    firsts: Array  # the first record of each chunk

    def __init__(self, file: File, cache: Store | None) -> None:
        self.file, self._cache = file, cache
        identity = f"{file.url}\n{file.version}"
        self._path = f"data-index/{hashlib.sha256(identity.encode()).hexdigest()[:32]}"

    def recall(self) -> bool:
        """Gives whether the run's store had it."""
        offsets = self._recalled("")
        if offsets is not None:
            self.offsets, self.firsts = offsets, first_of_each_chunk(offsets[:-1])
        return offsets is not None

    def scan(self) -> None:
        self.offsets = _offsets(self.file, self._parts())
        self.firsts = first_of_each_chunk(self.offsets[:-1])
        self._keep("", self.offsets.tobytes())

    def read(self, chunk: int, start: int, stop: int) -> bytes:
        return self.file.store.read_range(self.file.name, start, stop - start)

    def _parts(self) -> Iterator[bytes]:
        store, name, _ = self.file
        size = store.size(name)
        return (store.read_range(name, start, min(_SCAN_BYTES, size - start)) for start in range(0, size, _SCAN_BYTES))

    def _recalled(self, suffix: str) -> Array | None:
        with contextlib.suppress(MissingError):
            data = self._cache.read(self._path + suffix) if self._cache else b""
            if len(data) >= FOOTER and masked_crc(data[:-FOOTER]) == data[-FOOTER:]:
                return np.frombuffer(data[:-FOOTER], "<i8")
        return None

    def _keep(self, suffix: str, data: bytes) -> bool:
        with contextlib.suppress(StorageError):  # it only saves time
            if self._cache:
                self._cache.write(self._path + suffix, data + masked_crc(data))
                return True
        return False


class CompressedIndex(PlainIndex):
    """Offsets are those of the unpacked file. A chunk is the records that begin between two access points."""

    # For each chunk: its access point's offset in the file, spare bits and unpacked offset; where the chunk ends in the
    # file; and where its packed window begins and ends among the windows.
    _points: Array
    _windows: bytes | None = None  # only where the run's store does not have them

    def recall(self) -> bool:
        points = self._recalled("-points")
        offsets = None if points is None else self._recalled("-offsets")
        if points is not None and offsets is not None:
            self._take(offsets, points.reshape(-1, 6))
        return offsets is not None

    def _take(self, offsets: Array, points: Array) -> None:
        self.offsets, self._points, self.firsts = offsets, points, np.searchsorted(offsets, points[:, 2])

    def scan(self) -> None:
        found, windows, marks = [(0, 0, 0, 0, 0, 0)], bytearray(), [(0, 0)]

        def unpacked() -> Iterator[bytes]:
            size, window = 0, b""
            for data, consumed, spare_bits in inflate(self._parts()):
                size, window = size + len(data), (window + data[-WINDOW_BYTES:])[-WINDOW_BYTES:]
                marks.append((size, consumed))
                if spare_bits is not None and size - found[-1][2] >= CHUNK_BYTES:
                    windows.extend(zlib.compress(window, 1))
                    found.append((consumed, spare_bits, size, 0, found[-1][5], len(windows)))
                yield data

        try:
            offsets = _offsets(self.file, unpacked())
        except InflateError as error:
            raise DamagedError(f"{self.file.url} is damaged, or is not compressed: {error}") from error
        points, (sizes, consumed) = np.array(found, "<i8"), np.array(marks).T
        bounds = np.append(np.searchsorted(offsets, points[:, 2]), len(offsets) - 1)
        points[:, 3] = consumed[np.searchsorted(sizes, offsets[bounds[1:]])]
        points = points[np.diff(bounds) > 0]
        self._take(offsets, points)
        self._windows = None if self._keep("-windows", bytes(windows)) else bytes(windows)
        if self._windows is None and self._keep("-offsets", offsets.tobytes()):
            self._keep("-points", points.tobytes())

    def read(self, chunk: int, start: int, stop: int) -> bytes:
        at, spare_bits, unpacked_at, end, window_start, window_stop = self._points[chunk].tolist()
        window = self._window(window_start, window_stop) if at else None
        packed = super().read(chunk, at - bool(spare_bits), end)
        pieces, size = [], unpacked_at
        try:
            for piece in inflate([packed], spare_bits, window):
                pieces.append(piece.data)
                if (size := size + len(piece.data)) >= stop:
                    break
        except InflateError as error:
            raise DamagedError(f"{self.file.url} is damaged after byte {at:,}: {error}") from error
        return b"".join(pieces)[start - unpacked_at : stop - unpacked_at]

    def _window(self, start: int, stop: int) -> bytes:
        if self._windows is None and self._cache:
            with contextlib.suppress(StorageError, DamagedError, zlib.error):
                return zlib.decompress(self._cache.read_range(self._path + "-windows", start, stop - start))
            again = CompressedIndex(self.file, None)
            again.scan()
            self._windows = again._windows
        assert self._windows is not None
        return zlib.decompress(self._windows[start:stop])


def _offsets(file: File, parts: Iterable[bytes]) -> Array:
    offsets, position, window, window_start = array("q", [0]), 0, b"", 0
    checked: dict[bytes, int] = {}  # by header: the size of its record, with the framing
    for part in parts:
        dropped = min(position - window_start, len(window))
        window, window_start = window[dropped:] + part, window_start + dropped
        while len(header := window[position - window_start : position - window_start + HEADER]) == HEADER:
            if header not in checked:
                if masked_crc(header[:8]) != header[8:]:
                    raise _no_record(file, position, header)
                checked[header] = HEADER + struct.unpack("<Q", header[:8])[0] + FOOTER
            position += checked[header]
            offsets.append(position)
    if position != window_start + len(window):
        record = len(offsets) - 1 - (position > window_start + len(window))
        raise DamagedError(f"{file.url} is cut short in record {record}")
    return np.array(offsets, "<i8")


def _no_record(file: File, position: int, header: bytes) -> Exception:
    if not position and header[:2] in _SIGNATURES:
        return UsageError(f'{file.url} is compressed. Give TFRecords compression="{_SIGNATURES[header[:2]]}"')
    return DamagedError(f"{file.url} is damaged at byte {position}, or is no TFRecord file")
