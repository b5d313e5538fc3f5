"""RUN/status/: each `shardpoint run` rewrites a file of its own every few seconds. No resume reads them."""

import contextlib
import time
from typing import Any, Literal

from shardpoint.errors import DamagedError, MissingError
from shardpoint.format.sealed import Stored, unseal
from shardpoint.stores.store import Store

BEAT_SECONDS = 5.0
_SILENT_SECONDS = 30.0
_WATCH_SECONDS = 8.0
_CERTAIN_SECONDS = 86_400.0  # no two clocks differ by more
_MAX_BYTES = 16 << 20
_TRIES = 4  # a file may be replaced between the request for its size and that for its bytes

State = Literal["new", "starting", "running", "recovering", "stopped", "failed", "finished", "lost"]


class Failure(Stored):
    time: float
    step: int
    cause: str


class StackGroup(Stored):
    workers: list[int]
    threads: list[list[dict[str, Any]]] = []  # Training's comes first. In each, the program's frames do.


class Stacks(Stored):
    verdict: str = ""
    groups: list[StackGroup] = []


class Straggler(Stored):
    worker: int
    host: str
    seconds: float  # by which it is later than the others, in each step
    step_seconds: float


class CommandStatus(Stored):
    command: str  # random text that names one `shardpoint run`
    coordinator: str  # its host and process
    time: float
    state: State
    claim: int = 0  # the record with which it claimed the run, or 0
    step: int | None = None  # None until it has restored the run or begun it
    steps: int | None = None
    rate: float | None = None  # steps a second
    hosts: list[str] = []  # by rank
    failure: Failure | None = None
    answers: dict[str, int] = {}  # by the name of a request to save: the step that was saved
    looks: list[str] = []  # the names of the requests for stacks that it has answered
    stacks: Stacks | None = None  # the last answer, for a short while
    straggler: Straggler | None = None
    input_share: float | None = None  # of the time of the last steps, spent waiting for input
    trained_seconds: float = 0.0  # in this command and those before
    losses: int = 0  # the failures in that time after which the run went back to a checkpoint

    @property
    def is_live(self) -> bool:
        return self.state in ("starting", "running", "recovering")

    @property
    def is_recent(self) -> bool:
        return -BEAT_SECONDS < time.time() - self.time < _SILENT_SECONDS


def path_of(command: str) -> str:
    return f"status/{command}.json"


def read_all(store: Store) -> list[CommandStatus]:
    found = []
    for name in (name for name in store.names("status") if name.endswith(".json")):
        for _ in range(_TRIES):
            with contextlib.suppress(MissingError, DamagedError):
                found.append(unseal(store.read(f"status/{name}", _MAX_BYTES), CommandStatus))
                break
    return found


def current(store: Store) -> list[CommandStatus]:
    """Gives the commands that may yet write to the run, and the last that did. The first is the one that speaks for it.

    The reader's clock may be wrong. So a command whose heartbeat looks old is watched before it is called lost.
    """
    before = {one.command: one.time for one in _not_replaced(store)}
    deadline = time.monotonic() + _WATCH_SECONDS
    while True:
        found = _not_replaced(store)
        alive = [one for one in found if one.is_live and (one.is_recent or one.time != before.get(one.command))]
        in_doubt = any(one.is_live and time.time() - one.time < _CERTAIN_SECONDS for one in found[:1])
        if alive or not in_doubt or time.monotonic() > deadline:
            break
        time.sleep(0.25)
    if alive:  # the writer comes before a command that is starting, unless it has missed heartbeats
        return sorted(alive, key=lambda one: (one.time < alive[0].time - 2 * BEAT_SECONDS, not one.claim))
    return [one.model_copy(update={"state": "lost"}) if one.is_live else one for one in found[:1]]


def _not_replaced(store: Store) -> list[CommandStatus]:
    """Gives the newest first."""
    found = read_all(store)
    newest = max((one.claim for one in found), default=0)
    return sorted((one for one in found if one.claim in (0, newest)), key=lambda one: -one.time)
