"""One step of the machine while it is being worked out, and the moves that every part of the machine makes."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, TypeVar

from shardpoint.errors import DivergedError, ShardpointError
from shardpoint.protocol.messages import Moment
from shardpoint_orchestrator.machine.commands import Command, Emit, KillWorkers, Notice, Say, Send, Store, StoreRequest
from shardpoint_orchestrator.machine.state import Call, Group, State, Stopping

T = TypeVar("T")

_NAMED = 8  # workers, in one message
GRACE_SECONDS = 5.0  # for the other workers to reach the snapshot that a failed one has taken


def with_item(items: tuple[T, ...], position: int, item: T) -> tuple[T, ...]:
    return (*items[:position], item, *items[position + 1 :])


def span(seconds: float) -> str:
    """In hours, minutes and seconds, such as 0:30:00."""
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{rest:02d}"


class Turn:
    """Holds the newest state and the commands so far. No state is ever changed in place."""

    __slots__ = ("commands", "now", "policy", "state")

    def __init__(self, state: State) -> None:
        self.state, self.now, self.policy = state, state.now, state.policy
        self.commands: list[Command] = []

    @property
    def group(self) -> Group:
        assert self.state.group is not None
        return self.state.group

    def set(self, **changes: Any) -> None:
        self.state = self.state._replace(**changes)

    def set_group(self, **changes: Any) -> None:
        self.state = self.state._replace(group=self.group._replace(**changes))

    def set_phase(self, **changes: Any) -> None:
        self.set(phase=replace(self.state.phase, **changes))

    def postpone(self, seconds: float) -> None:
        """Gives the phase at least so much longer."""
        if self.state.phase.deadline < self.now + seconds:
            self.set_phase(deadline=self.now + seconds)

    def number(self) -> int:
        self.set(counter=self.state.counter + 1)
        return self.state.counter

    def do(self, command: Command) -> None:
        self.commands.append(command)

    def emit(self, notice: Notice) -> None:
        self.do(Emit(notice))

    def warn(self, text: str, once: bool = False) -> None:
        self.emit(Say(text, is_warning=True, once=once))

    def next_sequence(self) -> int:
        self.set_group(sent=self.group.sent + 1)
        return self.group.sent

    def send(self, message: Any) -> None:
        self.do(Send(self.group.attempt, self.next_sequence(), message))

    def reply(self, message: Any) -> None:
        """To the request that all workers have made."""
        self.set_group(requests=(None,) * len(self.group.requests))
        self.send(message)

    def ask_store(self, request: StoreRequest) -> float:
        """Gives the call's deadline."""
        assert self.state.call is None
        deadline = self.now + self.policy.store_patience
        self.set(call=Call(request, self.state.attempts, deadline))
        self.do(Store(request))
        return deadline

    def name(self, rank: int) -> str:
        """In the running attempt, or else in the last."""
        return f"worker {rank} on {self.state.hosts[rank]}"

    def names(self, ranks: Sequence[int]) -> str:
        more = f" and {len(ranks) - _NAMED} more" if len(ranks) > _NAMED else ""
        return ", ".join(map(self.name, ranks[:_NAMED])) + more

    def _with_hosts(self, error: ShardpointError) -> ShardpointError:
        """What compares the workers' reports knows only their ranks."""
        ranks = {int(rank) for rank in re.findall(r"\bworker (\d+)\b(?! on )", str(error))}
        known = sorted(ranks.intersection(range(len(self.state.hosts))))
        return DivergedError(f"{error}\nThat is {self.names(known)}") if known else error

    def end_workers(self) -> None:
        """What they have left in the keepers must then be looked at."""
        self.do(KillWorkers(self.group.attempt))
        self.set(group=None, listing=None, has_chosen=not (self.state.trained or self.policy.inheritance))

    def stop(
        self,
        outcome: Literal["finished", "interrupted", "failed"],
        error: ShardpointError | None = None,
        awaited: Moment | None = None,
    ) -> None:
        self.set(phase=Stopping(self.now + GRACE_SECONDS, outcome, error, awaited))

    def fail(self, error: ShardpointError, awaited: Moment | None = None) -> None:
        """The first error is the one that the run ends with."""
        phase, error = self.state.phase, self._with_hosts(error) if isinstance(error, DivergedError) else error
        if isinstance(phase, Stopping) and phase.error:
            self.warn(str(error))
        else:
            self.stop("failed", error, awaited)
