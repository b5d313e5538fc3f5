"""The coordinator's side of `status`, `save`, `stop` and `stacks`: it writes heartbeats, and looks for requests."""

import contextlib
import functools
import logging
import os
import secrets
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import wait
from typing import Any

from shardpoint.errors import DamagedError, MismatchError, ReplacedError, ShardpointError, UsageError
from shardpoint.format.sealed import seal
from shardpoint.runs.log import read_log
from shardpoint.stores.store import Store
from shardpoint.stores.threads import in_background
from shardpoint_orchestrator.config.secrets import redactor
from shardpoint_orchestrator.control import heartbeats, requests
from shardpoint_orchestrator.control.heartbeats import BEAT_SECONDS, CommandStatus, Failure, Stacks, State
from shardpoint_orchestrator.machine.events import Request, SaveWanted, TookOver
from shardpoint_orchestrator.runtime.threads import Post

logger = logging.getLogger("shardpoint")

_POLL_SECONDS = 1.0
_RATE_SECONDS = 3.0  # at the least, since reports of steps come in bursts
_ANSWERS = 100  # that a heartbeat repeats
_STACKS_SECONDS = 30.0  # for which it repeats the workers' stacks
_CAUSE_CHARACTERS = 1000  # of each end of a long cause
_REASONS = {"stop": "`shardpoint stop` asked", "yield": "a newer command of this run takes over"}


class Heartbeat:
    """It has a thread of its own, so that a slow save does not silence it. Nothing here blocks but `close`."""

    def __init__(self, store: Store, steps: int | None, is_new_run: bool, post: Post) -> None:
        self._store, self._is_new_run, self._post = store, is_new_run, post
        coordinator = f"process {os.getpid()} on {socket.gethostname()}"
        self._beat = CommandStatus(
            command=secrets.token_hex(8), coordinator=coordinator, time=0.0, state="starting", steps=steps
        )
        self._lock, self._is_urgent = threading.Lock(), threading.Event()
        self._samples: deque[tuple[float, int]] = deque(maxlen=60)  # of the time and the step, a second apart or more
        self._step: int | None = None
        self._taken: set[str] = set()
        self.was_asked_to_leave = False
        self.look: Callable[[], Stacks] = Stacks  # It may take seconds.
        self._looked_at, self._began = 0.0, time.monotonic()
        self._earlier_seconds, self.losses = 0.0, 0  # as in CommandStatus. A command that never ended counts as a loss.
        self._has_tidied = self._leaves_no_trace = False
        self._earlier: set[str] = set()  # the commands that were live when this one began
        self._has_begun = threading.Event()
        self._ended = in_background(self._work)

    def tell(self, **changes: Any) -> None:
        with self._lock:
            if self._beat.is_live:
                self._beat = self._beat.model_copy(update=changes)
        self._is_urgent.set()

    def note(self, **changes: Any) -> None:
        """Has the next heartbeat carry these, whenever that is."""
        with self._lock:
            self._beat = self._beat.model_copy(update=changes)

    def restart(self, step: int, hosts: list[str], claim: int) -> None:
        self._samples.clear()
        self._step = step
        self.tell(hosts=hosts, claim=claim, straggler=None, input_share=None)

    def stepped(self, step: int) -> None:
        self._step, now = step, time.monotonic()
        if not self._samples or now - self._samples[-1][0] >= 1:
            self._samples.append((now, step))
        if self._beat.state != "running":
            self.tell(state="running")

    def failed(self, cause: str, state: State = "recovering") -> None:
        cause, most = redactor.text(cause), _CAUSE_CHARACTERS
        cause = cause if len(cause) < 2 * most else f"{cause[:most]}\n...\n{cause[-most:]}"
        cause = cause.encode(errors="backslashreplace").decode()
        self.tell(state=state, hosts=[], failure=Failure(time=time.time(), step=self._step or 0, cause=cause))

    def answer(self, name: str, step: int) -> None:
        self.tell(answers=dict([*self._beat.answers.items(), (name, step)][-_ANSWERS:]))

    @property
    def trained_seconds(self) -> float:
        return self._earlier_seconds + time.monotonic() - self._began

    def _answer_with_stacks(self, name: str) -> None:
        stacks, self._looked_at = self.look(), time.monotonic()
        self.tell(stacks=stacks, looks=[*self._beat.looks, name][-_ANSWERS:])

    def take_over(self) -> None:
        def work() -> None:
            self._has_begun.wait()
            has_checkpoints = False
            try:
                if self._earlier:
                    logger.info("An earlier command of this run may hold the workers. Asking it to save and leave")
                    requests.ask_to_yield(self._store, self._earlier)
                has_checkpoints = bool(read_log(self._store).lineage())
            except ShardpointError as error:
                logger.warning("%s", error)
            self._post(TookOver(has_checkpoints))

        in_background(work)

    def leaves_no_trace(self, error: BaseException | None) -> bool:
        """A start that was refused leaves an existing run as it found it."""
        is_refused = isinstance(error, MismatchError | DamagedError | UsageError) and not self._is_new_run
        return isinstance(error, ReplacedError) or (is_refused and not self._beat.claim)

    def close(self, state: State, error: BaseException | None = None, patience: float = 5.0) -> None:
        if not self._beat.is_live:
            return
        self._leaves_no_trace = self.leaves_no_trace(error)
        if error:
            self.failed(str(error), state)
        else:
            self.tell(state=state, hosts=[])
        wait([self._ended], patience)

    def _work(self) -> None:
        with contextlib.suppress(ShardpointError):  # before its own heartbeat, so that no two ask each other to yield
            found = heartbeats.read_all(self._store)
            self._earlier = {one.command for one in found if one.is_live}
            for last in sorted(found, key=lambda one: one.claim)[-1:]:
                self._earlier_seconds, self.losses = last.trained_seconds, last.losses + last.is_live
        self._has_begun.set()
        due = 0.0
        while True:
            is_urgent = self._is_urgent.is_set()
            self._is_urgent.clear()
            beat = self._beat
            with contextlib.suppress(ShardpointError):  # saves report an outage. The next turn tries again
                if is_urgent or time.monotonic() > due or not beat.is_live:
                    due = 0.0
                    self._write(beat)
                    due = time.monotonic() + BEAT_SECONDS - _POLL_SECONDS
                if beat.claim and not self._has_tidied:
                    self._tidy(beat)
                if beat.is_live:
                    self._take_requests(beat)
            if not beat.is_live:
                return
            self._is_urgent.wait(_POLL_SECONDS)

    def _write(self, beat: CommandStatus) -> None:
        path = heartbeats.path_of(beat.command)
        if self._leaves_no_trace and not beat.is_live:
            self._store.delete(path)
            return
        step, rate = self._step, None
        for then, earlier in list(self._samples)[:1] if beat.state == "running" else ():
            if (seconds := time.monotonic() - then) >= _RATE_SECONDS:
                rate = max((step or 0) - earlier, 0) / seconds or None
        stacks = beat.stacks if beat.is_live and time.monotonic() - self._looked_at < _STACKS_SECONDS else None
        now = {"time": time.time(), "step": step, "rate": rate, "stacks": stacks, "losses": self.losses}
        self._store.write(path, seal(beat.model_copy(update={**now, "trained_seconds": round(self.trained_seconds)})))

    def _take_requests(self, beat: CommandStatus) -> None:
        for wish in requests.waiting(self._store):
            if wish.command == beat.command:
                if wish.name not in self._taken and wish.kind == "stacks":
                    in_background(functools.partial(self._answer_with_stacks, wish.name))
                elif wish.name not in self._taken:
                    self.was_asked_to_leave |= wish.kind != "save"
                    self._post(SaveWanted(wish.name) if wish.kind == "save" else Request(reason=_REASONS[wish.kind]))
                self._taken.add(wish.name)
                self._store.delete(wish.path)

    def _tidy(self, beat: CommandStatus) -> None:
        """Removes what earlier commands have left. One that is starting, or has claimed since, keeps its files."""
        staying = {beat.command}
        for other in heartbeats.read_all(self._store):
            if other.claim >= beat.claim or (not other.claim and other.is_live and other.is_recent):
                staying.add(other.command)
            elif other.command != beat.command:
                self._store.delete(heartbeats.path_of(other.command))
        for wish in requests.waiting(self._store):
            if wish.command not in staying:
                self._store.delete(wish.path)
        self._has_tidied = True
