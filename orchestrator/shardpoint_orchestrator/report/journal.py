"""RUN/events/: what happened, as JSON lines for reports and as event files for TensorBoard.

A store cannot append, so each flush writes new files. They are for people; no resume reads them.
"""

import contextlib
import json
import logging
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from shardpoint.errors import ShardpointError, StorageError
from shardpoint.stores.store import Store
from shardpoint.stores.threads import REMOTE_THREADS, in_parallel
from shardpoint_orchestrator.report.tensorboard import EventFiles

logger = logging.getLogger("shardpoint")

Event = dict[str, Any]

_MAX_WAITING = 1_000_000  # events, while the store is away


class Journal:
    def __init__(self, store: Store) -> None:
        self._store, self._for_tensorboard = store, EventFiles(store)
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
        """Writes often in a young run, which someone watches, and seldom in an old one, which would pile up files."""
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
            self._for_tensorboard.write(name, events)
            self._files += 1
        except StorageError:
            with self._lock:
                self._waiting = (events + self._waiting)[-_MAX_WAITING:]
            return
        with contextlib.suppress(ShardpointError):  # the next flush tries again
            self._for_tensorboard.merge()


def read_events(store: Store) -> Iterator[Event]:
    """Only a few files are in memory at a time."""

    def parse(name: str, data: bytes) -> list[Event]:
        try:
            events = [json.loads(line) for line in data.splitlines()]
            if all(isinstance(event, dict) and {"kind", "time"} <= event.keys() for event in events):
                return events
        except ValueError:
            pass
        logger.warning("%s is damaged, and left out", store.url_of(f"events/{name}"))
        return []

    names = [name for name in store.names("events") if name.endswith(".jsonl") and name[0].isdigit()]
    for start in range(0, len(names), REMOTE_THREADS):
        some = names[start : start + REMOTE_THREADS]
        files = in_parallel(lambda name: store.read(f"events/{name}"), some, REMOTE_THREADS)
        for name, data in zip(some, files, strict=True):
            yield from parse(name, data)
