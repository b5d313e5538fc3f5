"""Fetching what the workers have printed from the keepers of their nodes."""

import functools
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass

from shardpoint_orchestrator.output import size
from shardpoint_orchestrator.runtime.cluster.keepers import Keepers
from shardpoint_orchestrator.runtime.threads import TaskQueue
from shardpoint_workers.capture import Chunk, Output

_POLL_SECONDS, _LAST_SECONDS = 1.0, 2.0
_LINE_BYTES = 1 << 20  # that are held of a line which has not ended


@dataclass
class _Followed:
    rank: int
    offset: int = 0
    partial: bytes = b""  # Whole lines are passed on, as a secret can be masked only in one piece.


class Outputs:
    """Apart from `tick`, its methods run in the task queue."""

    def __init__(self, keepers: Keepers, tasks: TaskQueue, write: Callable[[str, int], None]) -> None:
        """`write` takes a line and the rank of its worker."""
        self._keepers, self._tasks, self._write = keepers, tasks, write
        self._followed: dict[str, dict[Output, _Followed]] = {}  # by node
        self._calls: dict[str, Future[dict[Output, Chunk]]] = {}  # the same
        self._polled_at = 0.0

    def follow(self, node: str, output: Output, rank: int) -> None:
        self._followed.setdefault(node, {}).setdefault(output, _Followed(rank)).rank = rank
        self.poll()

    def tick(self) -> None:
        if time.monotonic() - self._polled_at > _POLL_SECONDS:
            self._polled_at = time.monotonic()
            self._tasks.submit(self.poll)

    def poll(self) -> None:
        for holder in self._keepers.holders().values():
            if holder.number >= 0 and holder.node not in self._calls and (own := self._followed.get(holder.node)):
                call = holder.actor.read_output.remote({output: one.offset for output, one in own.items()}).future()
                self._calls[holder.node] = call
                call.add_done_callback(functools.partial(self._tasks.submit, self._take, holder.node))

    def _take(self, node: str, call: Future[dict[Output, Chunk]]) -> None:
        if self._calls.get(node) is not call:
            return
        del self._calls[node]
        chunks = {} if call.exception() else call.result()
        for output, chunk in chunks.items():
            self._read(self._followed[node][output], chunk)
            if chunk.is_last:
                self._end(self._followed[node].pop(output))
        if chunks and self._followed[node].keys() - chunks.keys():  # The keeper must open a file before a crash.
            self.poll()

    def _read(self, followed: _Followed, chunk: Chunk) -> None:
        data = followed.partial + chunk.data
        if chunk.skipped or len(data) > _LINE_BYTES:
            left_out = size(chunk.skipped or len(data))
            self._write(f"({left_out} are left out here, as the worker printed so much)", followed.rank)
            data = chunk.data.partition(b"\n")[2]
        *lines, partial = data.split(b"\n")
        followed.offset, followed.partial = chunk.end, partial[partial.rfind(b"\r", 0, -1) + 1 :]
        for line in lines:  # Of a progress bar that redraws itself, the last state counts.
            self._write(line.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace"), followed.rank)

    def _end(self, followed: _Followed) -> None:
        if followed.partial:
            self._read(followed, Chunk(b"\n", 0, followed.offset, True))

    def close(self) -> None:
        deadline = time.monotonic() + _LAST_SECONDS
        for _ in ("the calls that are under way", "one more of each"):
            self.poll()
            done = wait(self._calls.values(), max(deadline - time.monotonic(), 0)).done
            for node, call in list(self._calls.items()):
                if call in done:
                    self._take(node, call)
        for followed in (one for own in self._followed.values() for one in own.values()):
            self._end(followed)
        self._followed, self._calls = {}, {}
