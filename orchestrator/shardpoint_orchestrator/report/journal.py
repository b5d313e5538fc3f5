"""RUN/events/: what happened, as JSON lines for reports and as event files for TensorBoard.

A store cannot append, so each flush writes new files. They are for people; no resume reads them.
"""

import json
import logging
import struct
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from shardpoint.errors import StorageError
from shardpoint.format import protos
from shardpoint.format.coding import masked_crc
from shardpoint.stores.store import Store
from shardpoint.stores.threads import REMOTE_THREADS, in_parallel

logger = logging.getLogger("shardpoint")

Event = dict[str, Any]

_SESSION_START = 1  # makes TensorBoard drop what it has from this step on
_MAX_WAITING = 1_000_000  # events, while the store is away


class Journal:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._thread = ThreadPoolExecutor(1, "shardpoint-events")
        self._lock = threading.Lock()
        self._waiting: list[Event] = []
        self._flush: Future[None] | None = None
        self._files = 0
        self._began = self._flushed = time.monotonic()
        self.claim: int | None = None  # nothing is written to a run that this process has not claimed

    def add(self, kind: str, **fields: Any) -> None:
        with self._lock:
            self._waiting.append({"kind": kind, "time": round(time.time(), 4), **fields})

    def tick(self) -> None:
        """Often in a young run, where someone is watching; seldom in an old one, which would pile up files."""
        now = time.monotonic()
        if now - self._flushed > min(max((now - self._began) / 100, 10), 600):
            self.flush()

    def flush(self) -> None:
        self._flushed = time.monotonic()
        if self.claim is not None and (self._flush is None or self._flush.running() or self._flush.done()):
            self._flush = self._thread.submit(self._write)

    def close(self, patience: float) -> None:
        self.flush()
        if self._flush:
            try:
                self._flush.result(patience)
            except TimeoutError:
                logger.warning("the last events were not written")
        self._thread.shutdown(wait=False)

    def _write(self) -> None:
        with self._lock:
            events, self._waiting = self._waiting, []
        if not events:
            return
        name = f"{self.claim:012d}-{self._files:09d}"
        try:
            self._store.write(f"events/{name}.jsonl", "".join(json.dumps(event) + "\n" for event in events).encode())
            self._store.write(f"events/events.out.tfevents.{name}", b"".join(map(_framed, _for_tensorboard(events))))
            self._files += 1
        except StorageError:
            with self._lock:
                self._waiting = (events + self._waiting)[-_MAX_WAITING:]


def _for_tensorboard(events: list[Event]) -> Iterator[Any]:
    yield protos.Event(wall_time=events[0]["time"], file_version="brain.Event:2")
    for event in events:
        if event["kind"] == "attempt":
            yield protos.Event(wall_time=event["time"], step=event["step"] + 1, session_log={"status": _SESSION_START})
        elif event.get("logs"):
            values = [
                {"tag": name, "simple_value": float("nan" if v is None else v)} for name, v in event["logs"].items()
            ]
            yield protos.Event(wall_time=event["time"], step=event["step"], summary={"value": values})


def _framed(message: Any) -> bytes:
    data: bytes = message.SerializeToString()
    length = struct.pack("<Q", len(data))
    return length + masked_crc(length) + data + masked_crc(data)


def read_events(store: Store) -> list[Event]:
    def read(name: str) -> list[Event]:
        try:
            events = [json.loads(line) for line in store.read(f"events/{name}").splitlines()]
            if all(isinstance(event, dict) and {"kind", "time"} <= event.keys() for event in events):
                return events
        except ValueError:
            pass
        logger.warning("%s is damaged, and left out", store.url_of(f"events/{name}"))
        return []

    names = [name for name in store.names("events") if name.endswith(".jsonl") and name[0].isdigit()]
    return [event for events in in_parallel(read, names, REMOTE_THREADS) for event in events]
