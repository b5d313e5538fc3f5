"""RUN/requests/: empty files whose names ask a live command to save, stop, give its stacks or yield to a newer one.

A request names the command that it is for, so no later start can take it.
"""

import contextlib
import re
import secrets
import time
from collections.abc import Iterator
from typing import Literal, NamedTuple

from shardpoint.errors import ShardpointError, StorageError
from shardpoint.runs.log import read_log
from shardpoint.stores.store import Store
from shardpoint_orchestrator.control import heartbeats

Kind = Literal["save", "stop"]

_NAME = re.compile(r"([0-9a-f]+)-([0-9a-f]+)\.(save|stop|stacks|yield)")
_POLL_SECONDS = 0.25
_SILENT_SECONDS = 3 * heartbeats.BEAT_SECONDS


class Wish(NamedTuple):
    command: str
    name: str
    kind: str

    @property
    def path(self) -> str:
        return f"requests/{self.command}-{self.name}.{self.kind}"


def waiting(store: Store) -> list[Wish]:
    return [Wish(*match.groups()) for name in store.names("requests") if (match := _NAME.fullmatch(name))]


class Answer(NamedTuple):
    state: heartbeats.State
    saved_step: int | None


def ask(store: Store, kind: Kind) -> Answer:
    """Waits until the checkpoint is committed, and after a `stop` until the command has ended."""
    with _asked(store, kind) as (name, commands):
        return _await(store, name, kind, commands)


def ask_for_stacks(store: Store) -> heartbeats.Stacks:
    with _asked(store, "stacks") as (name, commands):
        while (beat := _beat_of(store, commands)).is_live:
            if name in beat.looks and beat.stacks:
                return beat.stacks
            time.sleep(_POLL_SECONDS)
    raise ShardpointError(f"there is no live run at {store.url}. It is {beat.state}")


@contextlib.contextmanager
def _asked(store: Store, kind: str) -> Iterator[tuple[str, set[str]]]:
    """Gives the request's name, and the commands that it went to."""
    found, name = heartbeats.current(store), secrets.token_hex(8)
    wishes = [Wish(one.command, name, kind) for one in found if one.is_live]
    if not wishes:
        states = "".join(f". It is {one.state}" for one in found)
        silent = [one for one in found if one.state == "lost"]  # a full disk silences a live run too
        raise ShardpointError(f"there is no live run at {store.url}{states}{_other_way(silent, kind)}")
    try:
        for wish in wishes:
            try:
                store.write(wish.path, b"")
            except StorageError as error:
                raise StorageError(f"{error}{_other_way(found, kind)}") from error
        yield name, {wish.command for wish in wishes}
    finally:
        for wish in wishes:
            with contextlib.suppress(StorageError):
                store.delete(wish.path)


def _other_way(found: list[heartbeats.CommandStatus], kind: str) -> str:
    if kind != "stop" or not found:
        return ""
    return (
        f". To stop a run that cannot write to its store, send SIGTERM to {found[0].coordinator}, or use `ray job "
        "stop`. It saves once the store has room, and waits up to recovery.outage_timeout for that"
    )


def _beat_of(store: Store, commands: set[str]) -> heartbeats.CommandStatus:
    beat = next(iter(heartbeats.current(store)), None)
    if beat is None or beat.command not in commands:
        raise ShardpointError(f"the command that ran {store.url} has ended or been replaced, with no answer")
    return beat


def _await(store: Store, name: str, kind: Kind, commands: set[str]) -> Answer:
    while True:
        beat = _beat_of(store, commands)
        if name in beat.answers:
            return Answer(beat.state, beat.answers[name])
        if beat.state == "lost":
            raise ShardpointError(f"there is no live run at {store.url}. It is lost: its coordinator has gone silent")
        if not beat.is_live:
            break
        time.sleep(_POLL_SECONDS)
    saved = next((entry.step for entry in reversed(read_log(store).lineage())), None)
    if beat.state == "failed":
        raise ShardpointError(f"the run has failed: {beat.failure.cause if beat.failure else 'see its log'}")
    if saved is None and kind == "save":
        raise ShardpointError("the run has stopped before it had a step to save")
    return Answer(beat.state, saved)


def ask_to_yield(store: Store, commands: set[str]) -> None:
    """Returns when each has ended, or has missed its heartbeats."""
    for command in commands:
        store.write(Wish(command, secrets.token_hex(8), "yield").path, b"")
    seen: dict[tuple[str, float], float] = {}  # for each heartbeat, when it was first read. Clocks may differ
    while True:
        now = time.monotonic()
        live = [
            (one.command, one.time) for one in heartbeats.read_all(store) if one.command in commands and one.is_live
        ]
        if all(now - seen.setdefault(beat, now) > _SILENT_SECONDS for beat in live):
            return
        time.sleep(_POLL_SECONDS)
