"""One step of the machine while it is being worked out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from shardpoint_orchestrator.machine.commands import Command, Emit, Notice, Say
from shardpoint_orchestrator.machine.state import Group, State

T = TypeVar("T")

_NAMED = 8  # workers, in one message


def with_item(items: tuple[T, ...], position: int, item: T) -> tuple[T, ...]:
    return (*items[:position], item, *items[position + 1 :])


def span(seconds: float) -> str:
    """Gives a time in hours, minutes and seconds, such as 0:30:00."""
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{rest:02d}"


@dataclass
class Turn(State):
    """Holds a copy of the state, whose parts the rules replace, and the commands so far."""

    commands: list[Command] = field(default_factory=list)

    @property
    def running(self) -> Group:
        assert self.group is not None
        return self.group

    def next_number(self) -> int:
        self.counter += 1
        return self.counter

    def do(self, command: Command) -> None:
        self.commands.append(command)

    def emit(self, notice: Notice) -> None:
        self.do(Emit(notice))

    def warn(self, text: str, once: bool = False) -> None:
        self.emit(Say(text, is_warning=True, once=once))

    def name(self, rank: int) -> str:
        """Names a worker of the running attempt, or else of the last."""
        return f"worker {rank} on {self.cluster.hosts[rank]}"

    def names(self, ranks: Sequence[int]) -> str:
        more = f" and {len(ranks) - _NAMED} more" if len(ranks) > _NAMED else ""
        return ", ".join(map(self.name, ranks[:_NAMED])) + more
