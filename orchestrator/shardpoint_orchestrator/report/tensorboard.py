"""A run's event files for TensorBoard, which keeps them all open and so needs them to be few.

A store cannot append. So each flush adds a file, and the newest files are merged into one now and then.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import Any

from google.protobuf.message import DecodeError

from shardpoint.format import protos
from shardpoint.format.coding import masked_crc
from shardpoint.stores.store import Store
from shardpoint.stores.threads import REMOTE_THREADS, in_parallel

_PREFIX = "events.out.tfevents."
_MERGED = ".merged"  # added to the name of the last file that went into it, so that it sorts in that one's place
_SESSION_START = 1  # makes TensorBoard drop what it has from this step on
_MOST_FILES = 32  # beside those that are full
_FULL_BYTES = 64 << 20


class EventFiles:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._sizes: dict[str, int] | None = None  # by name, oldest first

    def write(self, name: str, events: list[dict[str, Any]]) -> None:
        data = b"".join(map(_framed, _messages(events)))
        self._store.write(f"events/{_PREFIX}{name}", data)
        if self._sizes is not None:
            self._sizes[_PREFIX + name] = len(data)

    def merge(self) -> None:
        """A kill leaves some points twice at worst, and TensorBoard shows the later ones."""
        sizes, self._sizes = self._sizes or self._list(), None  # after a failure they are listed again
        for names in _to_merge(sizes):
            parts = in_parallel(lambda name: self._store.read(f"events/{name}"), names, REMOTE_THREADS)
            data = _joined(parts)
            self._store.write(f"events/{names[-1]}{_MERGED}", data)
            in_parallel(lambda name: self._store.delete(f"events/{name}"), names, REMOTE_THREADS)
            sizes = {name: size for name, size in sizes.items() if not names[0] <= name <= names[-1]}
            sizes[names[-1] + _MERGED] = len(data)
        self._sizes = dict(sorted(sizes.items()))

    def _list(self) -> dict[str, int]:
        """Ours alone: TensorFlow's own files have a time where ours have a claim, which begins with zeros."""
        names = [name for name in self._store.names("events") if name.startswith(f"{_PREFIX}0")]
        sizes = in_parallel(lambda name: self._store.size(f"events/{name}"), names, REMOTE_THREADS)
        return dict(zip(names, sizes, strict=True))


def _to_merge(sizes: dict[str, int]) -> list[list[str]]:
    """A file is merged only with newer ones that are as large together, so each byte is rewritten a few times."""
    names = list(sizes)
    names = names[max((n + 1 for n, name in enumerate(names) if sizes[name] >= _FULL_BYTES), default=0) :]
    if len(names) <= _MOST_FILES:
        return []
    newer = sum(sizes[name] for name in names)
    groups: list[list[str]] = []
    size = 0
    for name in names:
        newer -= sizes[name]
        if groups and size < _FULL_BYTES:
            groups[-1].append(name)
            size += sizes[name]
        elif groups or sizes[name] <= newer:
            groups.append([name])
            size = sizes[name]
    return [group for group in groups if len(group) > 1]


def _joined(parts: Sequence[bytes]) -> bytes:
    """A TensorBoard that has read the parts is told to drop them, as it is about to get them again."""
    whole = [part[: _end_of_records(part)] for part in parts]  # a part that is cut short would hide the later ones
    first = next((event for part in whole for event in _events(part) if event.step), None)
    start = [] if first is None else [_version(first.wall_time), _restart(first.wall_time, first.step)]
    return b"".join([*map(_framed, start), *whole])


def _version(time: float) -> Any:
    return protos.Event(wall_time=time, file_version="brain.Event:2")


def _restart(time: float, after_step: int) -> Any:
    return protos.Event(wall_time=time, step=after_step + 1, session_log={"status": _SESSION_START})


def _messages(events: list[dict[str, Any]]) -> Iterator[Any]:
    yield _version(events[0]["time"])
    for event in events:
        if event["kind"] == "attempt":
            yield _restart(event["time"], event["step"])
        elif event.get("logs"):
            values = [
                {"tag": name, "simple_value": float("nan" if v is None else v)} for name, v in event["logs"].items()
            ]
            yield protos.Event(wall_time=event["time"], step=event["step"], summary={"value": values})


def _framed(message: Any) -> bytes:
    data: bytes = message.SerializeToString()
    length = struct.pack("<Q", len(data))
    return length + masked_crc(length) + data + masked_crc(data)


def _records(data: bytes) -> Iterator[tuple[int, int]]:
    """Gives where the message of each whole record begins and ends."""
    start = 12
    while start <= len(data) and (end := start + struct.unpack_from("<Q", data, start - 12)[0]) + 4 <= len(data):
        yield start, end
        start = end + 16


def _end_of_records(data: bytes) -> int:
    return max((end + 4 for _, end in _records(data)), default=0)


def _events(data: bytes) -> Iterator[Any]:
    for start, end in _records(data):
        try:
            yield protos.Event.FromString(data[start:end])
        except DecodeError:
            return
