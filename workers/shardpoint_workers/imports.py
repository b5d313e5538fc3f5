"""When a worker was importing, for the account of a start."""

import contextlib
import time
from collections.abc import Iterator

from shardpoint.protocol.messages import Entered


class Imports:
    def __init__(self) -> None:
        self._spans: list[tuple[float, float]] = []
        self._since: float | None = None

    def _end(self) -> bool:
        since, self._since = self._since, None
        self._spans += [] if since is None else [(since, time.monotonic())]
        return since is not None

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        self._since = time.monotonic()
        try:
            yield
        finally:
            self._end()

    @contextlib.contextmanager
    def interrupted(self) -> Iterator[None]:
        was_importing = self._end()
        yield
        self._since = time.monotonic() if was_importing else None

    def message(self) -> Entered:
        now = time.monotonic()
        return Entered(tuple((round(now - began, 4), round(now - ended, 4)) for began, ended in self._spans))
