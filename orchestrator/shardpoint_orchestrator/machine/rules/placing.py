"""Which reservations the workers run on, when they start, and when they move to others."""

import math

from shardpoint.errors import ShardpointError
from shardpoint_orchestrator.machine.commands import Place, StartWorkers, TakeOver
from shardpoint_orchestrator.machine.events import Reservation
from shardpoint_orchestrator.machine.state import Group, Placing, Starting, State, Training
from shardpoint_orchestrator.machine.turn import Turn, span

_STRAGGLER_SECONDS = 20.0  # for a reservation that is coming, in a recovery


def _wanted(state: State) -> list[Reservation]:
    """None on a draining node, and those on an avoided one only if the others are too few."""
    avoided = dict(state.avoided)
    usable = sorted(one for one in state.cluster.ready if one.node not in state.draining)
    good = [one for one in usable if one.node not in avoided]
    if len(good) < state.policy.least:
        good += [one for one in usable if one.node in avoided]
    return sorted(good[: state.policy.most])


def follow_cluster(turn: Turn) -> None:
    """Has running workers regroup where that is due, and says which reservations are needed."""
    if any(until < turn.now for _, until in turn.state.avoided):
        turn.set(avoided=tuple(item for item in turn.state.avoided if item[1] >= turn.now))
    state, group = turn.state, turn.state.group
    wanted = _wanted(state)
    if group is None or not isinstance(state.phase, Training) or group.leaving:
        _place(turn, wanted, is_warm=bool(group and group.leaving))
        return
    running = {one.number for one in group.reservations}
    # A reservation whose keeper is being replaced is not ready for a moment, which is no reason to move.
    has_better = running <= {one.number for one in state.cluster.ready} and not running >= {w.number for w in wanted}
    has_better = has_better and len(wanted) >= turn.policy.least and (group.takes_snapshots or not state.trouble)
    if any(one.node in state.draining for one in group.reservations):
        turn.set_group(leaving="a node is draining")
    elif has_better and all(one.is_warm for one in wanted):  # it trains on until all have done their imports
        is_more = len(wanted) > len(running)
        turn.set_group(leaving="more workers are available" if is_more else "better nodes are available")
    _place(turn, wanted, is_warm=turn.policy.standby or has_better)


def _place(turn: Turn, wanted: list[Reservation], is_warm: bool) -> None:
    state = turn.state
    numbers = frozenset(one.number for one in wanted)
    keep = set(numbers).union(one.number for one in (state.group.reservations if state.group else ()))
    holders = {keeper for kept in state.kept for keeper in kept.snapshot.keepers}
    keep.update(one.number for one in state.cluster.ready if one.keeper in holders or not state.has_chosen)
    place = Place(state.draining.union(dict(state.avoided)), frozenset(keep), numbers if is_warm else frozenset())
    if place != state.placed:
        turn.set(placed=place)
        turn.do(place)


def advance(turn: Turn) -> None:
    state, phase, cluster = turn.state, turn.state.phase, turn.state.cluster
    if not isinstance(phase, Placing) or state.is_interrupted or not state.has_chosen:
        return
    wanted, waited = _wanted(state), turn.now - phase.began
    is_first = state.attempts == (turn.policy.inheritance.attempt if turn.policy.inheritance else 0)
    if state.takeover == "asked":  # a claim would keep the earlier command from saving
        if turn.now > phase.deadline:
            turn.set(takeover="done")
        return
    if len(wanted) >= turn.policy.least:
        patience = turn.policy.start_timeout if is_first else _STRAGGLER_SECONDS
        avoided = dict(state.avoided)
        is_complete = len(wanted) == turn.policy.most and not any(one.node in avoided for one in wanted)
        if turn.now >= phase.not_before and (is_complete or not cluster.are_coming or waited > patience):
            _start(turn, wanted)
        return
    is_hopeless = is_first and not cluster.are_coming and cluster.hopeless_after is not None
    if is_first and state.takeover == "no" and not (cluster.are_coming or is_hopeless):  # it may hold our resources
        turn.set(takeover="asked")
        turn.do(TakeOver())
    elif turn.now > phase.deadline or (is_hopeless and waited > (cluster.hopeless_after or 0)):
        within = "" if is_first else f" within workers.return_timeout ({span(turn.policy.return_timeout)})"
        turn.fail(ShardpointError(f"too few workers{within}: {cluster.shortage}. Lower workers.count, or add nodes"))
    elif not cluster.are_coming and turn.now > phase.warn_at:
        turn.warn(f"waiting for workers: {cluster.shortage}")
        turn.set_phase(warn_at=math.inf)
        if state.kept:  # the wait may be long, and the remaining nodes may go too
            turn.set(owed=state.kept[-1].moment)


def _start(turn: Turn, reservations: list[Reservation]) -> None:
    state, count = turn.state, len(reservations)
    resumes = bool(state.kept or state.head.moment or turn.policy.has_checkpoints or state.takeover == "saved")
    group = Group(
        attempt=state.attempts + 1,
        reservations=tuple(reservations),
        takes_snapshots=turn.policy.snapshot_every != "never",
        heard=(turn.now,) * count,
        sequences=(0,) * count,
        requests=(None,) * count,
        boundaries=(None,) * count,
        offers=(None,) * count,
        steps=(0,) * count,
    )
    turn.set(hosts=tuple(one.host for one in reservations))
    turn.set(attempts=group.attempt, group=group, phase=Starting(turn.now + turn.policy.start_limit))
    _place(turn, reservations, is_warm=False)  # new standbys would slow the start down
    turn.do(StartWorkers(group.attempt, group.reservations, resumes))
