"""The workers of one attempt: starting and ending them, and the messages to and from them."""

from collections.abc import Collection, Mapping, Sequence

from shardpoint.protocol.messages import Request, Standing
from shardpoint_orchestrator.machine.commands import KillWorkers, Send
from shardpoint_orchestrator.machine.events import Reservation
from shardpoint_orchestrator.machine.rules import snapshots
from shardpoint_orchestrator.machine.state import Group, Loops, Offers, Routes
from shardpoint_orchestrator.machine.turn import Turn, with_item


def begin_attempt(turn: Turn, reservations: Sequence[Reservation], survivors: Mapping[int, Standing]) -> None:
    """Makes every part of the state anew that is about one attempt."""
    nothing, zeros = (None,) * len(reservations), (0,) * len(reservations)
    heard, standings = (turn.now,) * len(reservations), tuple(map(survivors.get, range(len(reservations))))
    turn.group = Group(
        turn.cluster.attempts, tuple(reservations), heard, zeros, nothing, standings, frozenset(survivors), turn.now
    )
    turn.loops, turn.offers, turn.routes, turn.suspicion = Loops(nothing, zeros), Offers(nothing), Routes(), None


def end(turn: Turn, spared: frozenset[int] = frozenset()) -> None:
    turn.do(KillWorkers(turn.running.attempt, spared))
    turn.group = None
    snapshots.workers_ended(turn)


def heard(turn: Turn, rank: int, sequence: int) -> None:
    group = turn.running
    sequences = with_item(group.sequences, rank, sequence)
    turn.group = group._replace(heard=with_item(group.heard, rank, turn.now), sequences=sequences)


def stands(turn: Turn, ranks: Collection[int], standing: Standing | None) -> None:
    now = tuple(standing if rank in ranks else one for rank, one in enumerate(turn.running.standings))
    turn.group = turn.running._replace(standings=now)


def have_joined(turn: Turn) -> None:
    turn.group = turn.running._replace(survivors=frozenset())


def asked(turn: Turn, rank: int, request: Request | None) -> None:
    turn.group = turn.running._replace(requests=with_item(turn.running.requests, rank, request), asked_at=turn.now)


def next_sequence(turn: Turn) -> int:
    turn.group = turn.running._replace(sent=turn.running.sent + 1)
    return turn.group.sent


def send(turn: Turn, message: object) -> None:
    turn.do(Send(turn.running.attempt, next_sequence(turn), message))


def reply(turn: Turn, message: object) -> None:
    """Answers the request that all workers have made."""
    turn.group = turn.running._replace(requests=(None,) * len(turn.running.requests))
    send(turn, message)
