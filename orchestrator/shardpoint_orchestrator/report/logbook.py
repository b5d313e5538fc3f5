"""RUN/output/: the newest of what the workers and the coordinator have printed, with secrets masked.

A store cannot append. So the last file is written again as it grows, until it is full and the next begins.
"""

import contextlib
import json
import re
import secrets
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import wait
from typing import NamedTuple

from shardpoint.errors import MissingError, ShardpointError
from shardpoint.stores.store import Store
from shardpoint.stores.threads import in_background
from shardpoint_orchestrator.config.secrets import redactor

_NAME = re.compile(r"(\d{9})-[0-9a-f]+\.jsonl")
_FILES, _FILE_BYTES, _LINE_CHARACTERS = 256, 128 << 10, 8000
_WAITING_LINES = 50_000  # while the store is away or slow
_WRITE_SECONDS = 2.0
_FIRST_SECONDS = 10.0  # within which most starts that are refused have ended


class Entry(NamedTuple):
    time: float
    worker: int | None  # None for the coordinator
    text: str


def _names(store: Store) -> list[str]:
    return [name for name in store.names("output") if _NAME.fullmatch(name)]


class Logbook:
    """Any thread may add to it. Nothing here blocks but `close`."""

    def __init__(self, store: Store) -> None:
        self._store, self._command = store, secrets.token_hex(4)
        self._waiting: deque[Entry] = deque(maxlen=_WAITING_LINES)
        self._stored: deque[str] | None = None  # the names of all files
        self._own: list[str] = []
        self._data, self._is_written = b"", True  # of the last file
        self._is_closed, self._keeps = threading.Event(), True
        self.has_claimed = False
        self._ended = in_background(self._work)

    def add(self, text: str, worker: int | None = None) -> None:
        self._waiting.append(Entry(round(time.time(), 3), worker, text))

    def close(self, patience: float, keeps: bool = True) -> None:
        """Unless it `keeps`, it writes no more. A command that never claimed the run then also removes its files."""
        self._keeps = keeps
        self._is_closed.set()
        wait([self._ended], patience)

    def _work(self) -> None:
        began = time.monotonic()
        while not self._is_closed.wait(_WRITE_SECONDS):
            if self.has_claimed or time.monotonic() - began > _FIRST_SECONDS:
                with contextlib.suppress(ShardpointError):  # The next turn tries again.
                    self._write()
        if self._keeps:
            self._write()
        for name in () if self._keeps or self.has_claimed else self._own:
            self._store.delete(f"output/{name}")

    def _write(self) -> None:
        if self._stored is None:
            self._stored = deque(_names(self._store))
        while self._waiting or not self._is_written:
            if not self._own or (self._is_written and len(self._data) >= _FILE_BYTES):
                number = int(self._stored[-1][:9]) + 1 if self._stored else 0
                self._own, self._data = [*self._own[-_FILES:], f"{number:09d}-{self._command}.jsonl"], b""
                self._stored.append(self._own[-1])
            self._data, self._is_written = self._data + b"".join(self._lines(_FILE_BYTES - len(self._data))), False
            self._store.write(f"output/{self._own[-1]}", self._data)
            self._is_written = True
            while self.has_claimed and len(self._stored) > _FILES:
                self._store.delete(f"output/{self._stored[0]}")
                self._stored.popleft()
            if len(self._data) < _FILE_BYTES:
                return

    def _lines(self, room: int) -> Iterator[bytes]:
        while self._waiting and room > 0:
            entry = self._waiting.popleft()
            for text in redactor.text(entry.text).split("\n"):
                text = text if len(text) <= _LINE_CHARACTERS else f"{text[:_LINE_CHARACTERS]} ..."
                room -= len(line := json.dumps(entry._replace(text=text)._asdict()).encode() + b"\n")
                yield line


class LogReader:
    """Each call of `new` gives the entries that no call has given yet."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._seen: dict[str, int] = {}  # by file: its bytes
        self._whole: set[str] = set()

    def new(self) -> Iterator[Entry]:
        names = _names(self._store)
        for name in (name for name in names if name not in self._whole):
            with contextlib.suppress(MissingError):  # It has just made room for a newer one.
                data, seen = self._store.read(f"output/{name}"), self._seen.get(name, 0)
                self._seen[name] = max(end := data.rfind(b"\n") + 1, seen)
                self._whole |= {name} if name not in names[-2:] else set()  # Two commands may be writing.
                for line in data[seen:end].splitlines():
                    with contextlib.suppress(ValueError, TypeError):
                        yield Entry(**json.loads(line))
