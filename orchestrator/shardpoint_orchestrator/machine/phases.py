"""Every change of the machine's phase."""

from dataclasses import replace
from typing import NoReturn

from shardpoint.errors import DivergedError, ShardpointError
from shardpoint.protocol.messages import Handle, Moment
from shardpoint_orchestrator.machine import state as s
from shardpoint_orchestrator.machine.commands import Outcome, Source
from shardpoint_orchestrator.machine.turn import Turn

_GRACE_SECONDS = 5.0  # for the other workers to reach the snapshot that a failed one has taken


class Exited(Exception):
    """Ends the last turn, so that no rule acts after the command to exit."""


def become_placing(turn: Turn, pause: float) -> None:
    turn.phase = s.Placing(turn.now + turn.policy.return_timeout, turn.now, turn.now + pause, turn.now + 5.0)


def become_starting(turn: Turn) -> None:
    turn.phase = s.Starting(turn.now + turn.start_limit)


def become_restoring(turn: Turn, source: Source, orders: tuple[Handle, ...]) -> None:
    turn.phase = s.Restoring(turn.now + turn.start_limit, turn.now, source, orders)


def become_first_step(turn: Turn, is_in_loop: bool) -> None:
    turn.phase = s.FirstStep(turn.now + turn.start_limit, is_in_loop)


def become_training(turn: Turn) -> None:
    turn.phase = s.Training(turn.now + turn.policy.hang_timeout)


def become_after_loop(turn: Turn) -> None:
    if not isinstance(turn.phase, s.AfterLoop):
        turn.phase = s.AfterLoop(turn.now + turn.start_limit)


def become_stopping(turn: Turn, outcome: Outcome) -> None:
    turn.phase = s.Stopping(turn.now + _GRACE_SECONDS, outcome)


def become_failing(turn: Turn, error: ShardpointError, awaited: Moment | None = None) -> None:
    """The first error is the one that the run ends with."""
    if isinstance(error, DivergedError):  # what compares the workers' reports knows only their ranks
        known = [rank for rank in error.ranks if rank < len(turn.cluster.hosts)]
        error = error.reworded(f"{error}\nThat is {turn.names(known)}") if known else error
    if turn.is_failing:
        turn.warn(str(error))
    else:
        turn.phase = s.Stopping(turn.now + _GRACE_SECONDS, "failed", error, awaited)


def become_ended(turn: Turn) -> NoReturn:
    turn.phase = s.Ended(turn.now)
    raise Exited


def amend(turn: Turn, phase: s.Phase) -> None:
    """Changes the details of the phase that the machine is in."""
    assert type(phase) is type(turn.phase)
    turn.phase = phase


def set_deadline(turn: Turn, deadline: float) -> None:
    turn.phase = replace(turn.phase, deadline=deadline)


def postpone(turn: Turn, seconds: float) -> None:
    """Gives the phase at least so much longer."""
    if turn.phase.deadline < turn.now + seconds:
        set_deadline(turn, turn.now + seconds)
