"""Finding a cut between two hosts, or a frozen worker. The workers behind either just stand still."""

from collections import Counter

from shardpoint.protocol.messages import NO_ANSWER
from shardpoint_orchestrator.machine.commands import CheckRoutes
from shardpoint_orchestrator.machine.events import RoutesChecked
from shardpoint_orchestrator.machine.rules import failures
from shardpoint_orchestrator.machine.state import Stopping
from shardpoint_orchestrator.machine.turn import Turn

_STILL_SECONDS = 3.0  # without a step, before the first check
_ANSWER_SECONDS = 10.0
_NAMED = 4  # routes, in a message


def watch(turn: Turn) -> None:
    group = turn.group
    if group is None or isinstance(turn.phase, Stopping):
        return
    if turn.routes.is_checking:
        if turn.now - turn.routes.checked_at > _ANSWER_SECONDS:
            turn.routes = turn.routes._replace(is_checking=False)
        return
    if turn.suspicion:
        is_due = turn.routes.checked_at < turn.suspicion.since
    else:  # ever more rarely, since a step may be long
        still = turn.now - turn.wait.since
        pause = _STILL_SECONDS if turn.routes.cut_since else min(still / 2, 60.0)
        is_due = still > _STILL_SECONDS and turn.now - turn.routes.checked_at > pause
    silence = turn.now - min(group.heard)
    is_silent = silence > min(_STILL_SECONDS, turn.policy.peer_timeout) and all(group.sequences)
    is_missed = is_silent and len(group.heard) > 1 and not turn.suspicion and turn.now - turn.routes.checked_at > 1
    if is_missed or (is_due and len({one.node for one in group.reservations}) > 1):
        turn.routes = turn.routes._replace(is_checking=True, checked_at=turn.now)
        turn.do(CheckRoutes(group.attempt))


def checked(turn: Turn, event: RoutesChecked) -> None:
    cuts = _cuts(event)
    goes_on = turn.routes.cut_since is not None and turn.routes.cut_since >= turn.wait.since
    since = (turn.routes.cut_since if goes_on else turn.routes.checked_at) if cuts else None
    turn.routes = turn.routes._replace(is_checking=False, cut_since=since)
    if isinstance(turn.phase, Stopping):
        return
    if (rank := _frozen(turn, event)) is not None:
        silence = turn.now - turn.running.heard[rank]
        failures.lose(turn, f"{turn.name(rank)} has not answered for {silence:.0f} s", rank, is_gone=True)
    elif since is not None and (turn.suspicion or turn.now - since > turn.policy.peer_timeout):
        hosts = turn.cluster.hosts
        texts = {
            (hosts[a], hosts[b]): f"{turn.name(a)} cannot reach {turn.name(b)} at {event.addresses[b]} ({why})"
            for a, b, why in cuts
        }
        advice = "Workers must reach each other on ports 20000 to 31999"
        worst = Counter(rank for a, b, _ in cuts for rank in (b, a)).most_common(1)[0][0]
        failures.lose(turn, f"{'; '.join(list(texts.values())[:_NAMED])}. {advice}", worst)


def _frozen(turn: Turn, event: RoutesChecked) -> int | None:
    """Finds a worker that is silent to its peers too. One that only the coordinator cannot hear may be training."""
    for rank, own in enumerate(event.faults):
        others = (faults for faults in event.faults if faults and rank in faults)
        is_unreachable = any(others) if own is None else own.get(rank) == NO_ANSWER
        if is_unreachable and turn.now - turn.running.heard[rank] > turn.policy.peer_timeout:
            return rank
    return None


def _cuts(event: RoutesChecked) -> list[tuple[int, int, str]]:
    """Leaves out a host that is silent to the coordinator too, and a server that its own host cannot reach."""
    return [
        (source, target, why)
        for source, faults in enumerate(event.faults)
        for target, why in (faults or {}).items()
        if (own := event.faults[target]) is not None and own.get(target) != why
    ]
