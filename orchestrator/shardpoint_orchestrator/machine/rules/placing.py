"""Which reservations the workers run on, when they start, and when they move to others."""

import itertools
import math
from dataclasses import replace

from shardpoint.errors import ShardpointError
from shardpoint_orchestrator.machine import phases
from shardpoint_orchestrator.machine.commands import Place, Seated, StartWorkers, TakeOver
from shardpoint_orchestrator.machine.events import Draining, Reservation, ReservationsChanged
from shardpoint_orchestrator.machine.rules import requests, survivors, workers
from shardpoint_orchestrator.machine.state import Placing, State, Training
from shardpoint_orchestrator.machine.turn import Turn, span

_STRAGGLER_SECONDS = 20.0  # for a reservation that is coming, in a recovery
_FAILURE_SECONDS = 600.0  # for which a failure counts against its node
_AVOID_SECONDS = 3600.0


def cluster_changed(turn: Turn, event: ReservationsChanged | Draining) -> None:
    if isinstance(event, Draining):
        turn.cluster = turn.cluster._replace(draining=event.nodes)
    else:
        turn.cluster = turn.cluster._replace(reservations=event)


def took_over(turn: Turn, has_checkpoints: bool) -> None:
    turn.cluster = turn.cluster._replace(takeover="saved" if has_checkpoints else "done")


def count_failure(turn: Turn, reservation: Reservation) -> None:
    """A node is avoided after two failures with no progress between them, or three in ten minutes."""
    node, recent = reservation.node, [one for one in turn.cluster.failures if turn.now - one[1] < _FAILURE_SECONDS]
    turn.cluster = turn.cluster._replace(failures=(*recent, (node, turn.now)))
    nodes = [name for name, _ in turn.cluster.failures]
    is_repeated = nodes.count(node) > 2 or (turn.progress.restarts > 1 and nodes[-2:] == [node, node])
    if is_repeated and node not in dict(turn.cluster.avoided):
        turn.cluster = turn.cluster._replace(avoided=(*turn.cluster.avoided, (node, turn.now + _AVOID_SECONDS)))
        turn.warn(
            f"workers keep failing on {reservation.host}. For an hour the run uses other nodes, if it can get enough"
        )


def _wanted(state: State) -> list[Reservation]:
    """Chooses no draining node, and an avoided one only if the others are too few."""
    avoided = dict(state.cluster.avoided)
    usable = sorted(one for one in state.cluster.reservations.ready if one.node not in state.cluster.draining)
    good = [one for one in usable if one.node not in avoided]
    if len(good) < state.policy.least:
        good += [one for one in usable if one.node in avoided]
    return sorted(good[: state.policy.most])


def _places(state: State, reservations: list[Reservation]) -> list[Seated]:
    """Gives them by rank. A reservation keeps its seat, and a new one takes a vacant seat, so that few ranks change."""
    numbers, before = [one.number for one in reservations], dict(state.cluster.seats)
    vacant = (seat for number, seat in state.cluster.seats if number not in numbers)
    free = itertools.chain(vacant, itertools.count(max(before.values(), default=-1) + 1))
    seats = sorted((before[number] if number in before else next(free), number) for number in numbers)
    return [Seated(number, seat, rank, len(seats)) for rank, (seat, number) in enumerate(seats)]


def next_places(state: State) -> list[Seated]:
    return _places(state, _wanted(state))


def _ahead(state: State, wanted: list[Reservation]) -> frozenset[Seated]:
    """A standby expects the place of the worker beside it. One that is to be added expects its own."""
    assert state.group is not None
    is_able = all(one and not one.starts_together for one in state.group.standings)
    if not (is_able and (state.takes_snapshots or state.store.head.moment)):
        return frozenset()
    running = _places(state, list(state.group.reservations))
    return frozenset({one.reservation: one for one in (*_places(state, wanted), *running)}.values())


def follow_cluster(turn: Turn) -> None:
    """Has running workers regroup where that is due, and says which reservations are needed."""
    if any(until < turn.now for _, until in turn.cluster.avoided):
        turn.cluster = turn.cluster._replace(
            avoided=tuple(item for item in turn.cluster.avoided if item[1] >= turn.now)
        )
    group = turn.group
    wanted = _wanted(turn)
    if group is None or not isinstance(turn.phase, Training) or turn.cluster.leaving:
        warm = [one.number for one in wanted if group and turn.cluster.leaving and one.number not in _staying(turn)]
        _place(turn, wanted, warm, turn.cluster.placed.ahead if warm else frozenset())
        return
    running = {one.number for one in group.reservations}
    # A reservation whose keeper is being replaced is not ready for a moment, which is no reason to move.
    has_better = running <= {one.number for one in turn.cluster.reservations.ready} and not running >= {
        w.number for w in wanted
    }
    has_better = has_better and len(wanted) >= turn.policy.least and (turn.takes_snapshots or not turn.saves.trouble)
    staying = _staying(turn) if has_better else set()
    new = [one for one in wanted if one.number not in staying]
    if any(one.node in turn.cluster.draining for one in group.reservations):
        turn.cluster = turn.cluster._replace(leaving="a node is draining")
    elif has_better and all(one.is_warm for one in new):  # it trains on until they are ready
        is_more = len(wanted) > len(running)
        turn.cluster = turn.cluster._replace(leaving=f"{'more workers' if is_more else 'better nodes'} are available")
    standing_by = wanted if turn.policy.standby else new if has_better else []
    _place(turn, wanted, [one.number for one in standing_by], _ahead(turn, wanted) if standing_by else frozenset())


def _staying(state: State) -> set[int]:
    """Gives the reservations whose workers would go on after a resize."""
    ranks, group = survivors.could_stay(state, next_places(state)), state.group
    return {group.reservations[rank].number for rank in ranks} if group else set()


def _place(turn: Turn, wanted: list[Reservation], warm: list[int], ahead: frozenset[Seated]) -> None:
    running = frozenset(one.number for one in (turn.group.reservations if turn.group else ()))
    keep = {*running, *(one.number for one in wanted)}
    holders = {keeper for kept in turn.snapshots.kept for keeper in kept.snapshot.keepers}
    keep.update(
        one.number for one in turn.cluster.reservations.ready if one.keeper in holders or not turn.snapshots.has_chosen
    )
    place = Place(
        turn.cluster.draining.union(dict(turn.cluster.avoided)), frozenset(keep), frozenset(warm), ahead, running
    )
    if place != turn.cluster.placed:
        turn.cluster = turn.cluster._replace(placed=place)
        turn.do(place)


def advance(turn: Turn) -> None:
    phase, cluster = turn.phase, turn.cluster.reservations
    if isinstance(phase, Placing) and not turn.survivors.have_halted:  # which has a deadline of its own
        phases.postpone(turn, turn.policy.return_timeout)
    is_settled = turn.snapshots.has_chosen and turn.survivors.have_halted
    if not isinstance(phase, Placing) or turn.wanted.is_interrupted or not is_settled:
        return
    wanted, waited = _wanted(turn), turn.now - phase.began
    is_first = turn.cluster.attempts == (turn.policy.inheritance.attempt if turn.policy.inheritance else 0)
    if turn.cluster.takeover == "asked":  # a claim would keep the earlier command from saving
        if turn.now > phase.deadline:
            took_over(turn, has_checkpoints=False)
        return
    if len(wanted) >= turn.policy.least:
        patience = turn.policy.start_timeout if is_first else _STRAGGLER_SECONDS
        # Survivors that can go on with fewer need not wait, since one that comes later joins them between two steps.
        can_shrink = {one.standing.workers for one in turn.survivors.members} == {None}
        avoided = dict(turn.cluster.avoided)
        is_complete = len(wanted) == turn.policy.most and not any(one.node in avoided for one in wanted)
        if turn.now >= phase.not_before and (is_complete or can_shrink or not cluster.are_coming or waited > patience):
            _start(turn, wanted)
        return
    is_hopeless = is_first and not cluster.are_coming and cluster.hopeless_after is not None
    if (
        is_first and turn.cluster.takeover == "no" and not (cluster.are_coming or is_hopeless)
    ):  # it may hold our resources
        turn.cluster = turn.cluster._replace(takeover="asked")
        turn.do(TakeOver())
    elif turn.now > phase.deadline or (is_hopeless and waited > (cluster.hopeless_after or 0)):
        within = "" if is_first else f" within workers.return_timeout ({span(turn.policy.return_timeout)})"
        phases.become_failing(
            turn, ShardpointError(f"too few workers{within}: {cluster.shortage}. Lower workers.count, or add nodes")
        )
    elif not cluster.are_coming and turn.now > phase.warn_at:
        turn.warn(f"waiting for workers: {cluster.shortage}")
        phases.amend(turn, replace(phase, warn_at=math.inf))
        if turn.snapshots.kept:  # the wait may be long, and the remaining nodes may go too
            requests.owe(turn, turn.snapshots.kept[-1].moment)


def _start(turn: Turn, reservations: list[Reservation]) -> None:
    resumes = bool(
        turn.snapshots.kept or turn.store.head.moment or turn.policy.has_checkpoints or turn.cluster.takeover == "saved"
    )
    if not resumes:
        survivors.dismiss(turn, "there is no snapshot or checkpoint to go back to")
    places, by_number = _places(turn, reservations), {one.number: one for one in reservations}
    ranked, stayed = [by_number[one.reservation] for one in places], survivors.take(turn, places)
    hosts, seats = tuple(one.host for one in ranked), tuple((one.reservation, one.seat) for one in places)
    turn.cluster = turn.cluster._replace(attempts=turn.cluster.attempts + 1, hosts=hosts, seats=seats, leaving=None)
    workers.begin_attempt(turn, ranked, stayed)
    phases.become_starting(turn)
    _place(turn, ranked, [], frozenset())  # new standbys would slow the start down
    turn.do(StartWorkers(turn.cluster.attempts, tuple(ranked), resumes, tuple(dict(seats).values()), frozenset(stayed)))
