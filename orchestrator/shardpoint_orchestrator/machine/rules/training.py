"""The running workers: their steps, their sync points, and the end of their loop."""

from typing import Any

from shardpoint.errors import DivergedError, UsageError
from shardpoint.format.records import storable
from shardpoint.plan.logs import means
from shardpoint.protocol import messages as m
from shardpoint_orchestrator.machine.commands import Regrouping, Reported
from shardpoint_orchestrator.machine.rules import failures, saving, snapshots
from shardpoint_orchestrator.machine.state import AfterLoop, FirstStep, Starting, Stopping, Training
from shardpoint_orchestrator.machine.turn import Turn, with_item

_RESAVE_SECONDS = 10.0  # after a save that failed, since the next regular one may be hours away
_UNWIND_SECONDS = 30.0  # for the `finally` blocks of a function that is left, and for one to return after a `break`

_DOING = {
    m.Ready: "called run.track",
    m.SyncRequest: "is in its loop",
    m.Average: "called run.evaluate or run.export",
    m.Parked: "has ended its loop",
    m.Returned: "returned",
}


def step_done(turn: Turn, rank: int, done: m.StepDone) -> None:
    state, group = turn.state, turn.group
    turn.emit(Reported(done.step, done.logs, done))
    steps, cost = with_item(group.steps, rank, done.step), max(group.snapshot_seconds, done.snapshot_seconds)
    step = min(steps)
    if step <= state.last:
        turn.set_group(steps=steps, snapshot_seconds=cost)
    else:
        pace = group.pace.after(done.seconds, cost) if turn.policy.snapshot_every == "auto" else group.pace
        turn.set_group(steps=steps, snapshot_seconds=0.0, pace=pace)
        turn.set(last=step, furthest=max(step, state.furthest), restarts=0 if step > state.furthest else state.restarts)
    if isinstance(state.phase, Training) or (isinstance(state.phase, FirstStep) and step > state.last):
        turn.set(phase=Training(turn.now + turn.policy.hang_timeout))


def heard(turn: Turn, rank: int, message: Any) -> None:
    phase, group = turn.state.phase, turn.group
    if isinstance(phase, Stopping):
        return
    match message:
        case m.SyncWanted():
            _call_sync(turn)
        case m.NextBoundary(step):
            boundaries = with_item(group.boundaries, rank, step)
            turn.set_group(boundaries=boundaries if None in boundaries else (None,) * len(boundaries))
            if None not in boundaries:
                turn.send(m.SyncAt(max(one or 0 for one in boundaries)))
        case m.Evaluating():
            turn.set(wait=turn.state.wait._replace(what=None))
            _allow_more_time(turn)
        case m.Working():  # a step that spins in a collective must still time out
            if isinstance(phase, Starting | AfterLoop) or (isinstance(phase, FirstStep) and not phase.is_in_loop):
                _allow_more_time(turn)
        case m.LoopExited():
            turn.set_group(exited=group.exited | {rank})
            if len(turn.group.exited) == len(group.reservations):
                _enter_after_loop(turn)
        case _:
            turn.set_group(requests=with_item(group.requests, rank, message), parked_at=turn.now)


def _allow_more_time(turn: Turn) -> None:
    state = turn.state
    if not turn.group.has_left and not (state.is_interrupted and isinstance(state.phase, AfterLoop)):
        turn.postpone(turn.policy.hang_timeout if isinstance(state.phase, Training) else turn.policy.start_limit)


def _enter_after_loop(turn: Turn) -> None:
    if not isinstance(turn.state.phase, AfterLoop):
        turn.set(phase=AfterLoop(turn.now + turn.policy.start_limit))


def advance(turn: Turn) -> None:
    state, phase, group = turn.state, turn.state.phase, turn.state.group
    if group is None or not isinstance(phase, Starting | FirstStep | Training | AfterLoop):
        return
    if saving.is_under_way(state) and not group.has_left:  # workers may be waiting for it, and it has its own deadline
        turn.postpone(turn.policy.hang_timeout if isinstance(phase, Training) else turn.policy.start_limit)
        if group.offers_due is not None and group.offers_due < turn.now + turn.policy.start_limit:
            saving.expect_offers(turn)
    if any(group.requests):
        _answer_requests(turn)
    state, phase, group = turn.state, turn.state.phase, turn.state.group
    if group is None or group.has_left:
        return
    if isinstance(phase, Training):
        if state.is_interrupted or group.leaving or _is_save_due(turn) or _period(turn) != group.period:
            _call_sync(turn)
    elif state.is_interrupted and isinstance(phase, FirstStep):
        if phase.is_in_loop:
            _call_sync(turn)
        else:
            turn.stop("interrupted")
    elif state.is_interrupted and isinstance(phase, AfterLoop):
        _interrupt_after_loop(turn)


def _interrupt_after_loop(turn: Turn) -> None:
    """After a `break`, steps may be in no snapshot. They are saved when the function returns, which gets a while."""
    state, group = turn.state, turn.group
    if (
        any(isinstance(request, m.Parked) for request in group.requests)
        or group.offers_due
        or saving.is_under_way(state)
    ):
        return
    moment = m.Moment(state.last)
    is_kept = any(kept.moment >= moment for kept in state.kept) or (group.whole is not None and group.whole >= moment)
    if state.holds(moment) or is_kept or not state.last or turn.now >= state.phase.deadline - 1:
        turn.stop("interrupted")
    elif state.phase.deadline > turn.now + _UNWIND_SECONDS:
        turn.set_phase(deadline=turn.now + _UNWIND_SECONDS)
    elif group.takes_snapshots:
        snapshots.poll(turn)


def _call_sync(turn: Turn) -> None:
    if not turn.group.is_syncing:
        turn.set_group(is_syncing=True)
        turn.send(m.Hold())


def _period(turn: Turn) -> int | None:
    every, group = turn.policy.snapshot_every, turn.group
    return None if not group.takes_snapshots else every if isinstance(every, int) else group.pace.period


def _is_save_due(turn: Turn) -> bool:
    state, policy = turn.state, turn.policy
    if turn.group.offers_due is not None or not saving.can_begin(state):
        return False
    elapsed = turn.now - state.saved_at
    if state.owed and not state.holds(state.owed):
        return not state.trouble or elapsed > min(_RESAVE_SECONDS, policy.outage_timeout / 2)
    return policy.save_seconds is not None and elapsed >= policy.save_seconds


def _answer_requests(turn: Turn) -> None:
    group = turn.group
    requests: tuple[Any, ...] = group.requests
    kinds = set(map(type, requests))
    if group.has_left:
        if kinds == {m.Returned}:
            failures.start_over(turn)
    elif len(kinds) > 1:
        if type(None) not in kinds or {m.Average, m.Returned} <= kinds:
            first = sorted([type(one) for one in requests].index(kind) for kind in kinds - {type(None)})
            doings = ", and ".join(f"{turn.name(rank)} {_DOING[type(requests[rank])]}" for rank in first)
            turn.fail(UsageError(f"{doings}. Every worker must make the same calls, and end its loop at the same step"))
    elif kinds == {m.SyncRequest}:
        _decide(turn, requests)
    elif kinds == {m.Average}:
        turn.reply(m.Means(means(request.sums for request in requests)))
        _allow_more_time(turn)
    elif kinds == {m.Parked}:
        _parked(turn, requests)
    elif kinds == {m.Returned}:
        turn.stop("finished")


def _decide(turn: Turn, requests: tuple[m.SyncRequest, ...]) -> None:
    state, step, score = turn.state, requests[0].step, means(request.score for request in requests)
    has_stepped = isinstance(state.phase, Training)
    save = (has_stepped and _is_save_due(turn)) or any(request.save for request in requests)
    known = (*state.head.metrics, *(storable(unsaved) for _, unsaved in state.scores))
    if score and turn.policy.retention.would_rank(known, storable(score)):
        turn.set(scores=(*state.scores, (step, score)))
        save = True
    stop = any(request.stop for request in requests)
    leave = has_stepped and (state.is_interrupted or turn.group.leaving is not None)
    if save and has_stepped:  # so that it is made up for, should these workers fail or leave first
        turn.set(owed=m.Moment(step))
        if turn.group.offers_due is None:
            saving.expect_offers(turn)
    if isinstance(state.phase, FirstStep | AfterLoop):  # each call of run.fit is a loop
        turn.set(phase=FirstStep(turn.now + turn.policy.start_limit, is_in_loop=True))
    turn.set_group(is_syncing=leave, period=_period(turn))
    turn.reply(m.Decision(save, stop, leave, turn.group.period))


def _parked(turn: Turn, requests: tuple[m.Parked, ...]) -> None:
    """The workers go on once the head holds their state. To leave, a whole snapshot may do instead."""
    parked, moment = requests[0], requests[0].moment
    if any(request.moment != moment for request in requests):
        steps = " and ".join(map(str, sorted({request.moment.step for request in requests})))
        turn.fail(DivergedError(f"the workers ended their loops at different steps: {steps}"))
        return
    if turn.group.offers_due is not None:  # they went here instead of making an offer
        turn.set_group(offers_due=None)
    if not parked.is_leaving:
        _enter_after_loop(turn)
    turn.postpone(turn.policy.start_limit)  # the store's own deadlines bound this wait
    state, group = turn.state, turn.group
    leave = parked.is_leaving or (state.is_interrupted and not parked.has_returned)
    if state.holds(moment):
        _go_on(turn, leave)
        return
    if state.owed != moment:
        turn.set(owed=moment)
    if not parked.can_save:
        if state.is_interrupted:
            _go_on(turn, leave=True)
        elif not saving.to_upload(turn.state) and not state.in_doubt:
            failures.lose(turn, f"the snapshot of step {moment.step} was lost before it was saved")
        return
    # After a signal the workers save, unless that has failed and their keepers may do better.
    if group.period and (bool(state.trouble) if state.is_interrupted else parked.is_leaving):
        if group.listed_at < group.parked_at:
            snapshots.poll(turn)
            return
        if group.whole == moment:
            _go_on(turn, leave=True)
            return
    if saving.can_begin(state):
        saving.expect_offers(turn)
        turn.reply(m.SaveNow())


def _go_on(turn: Turn, leave: bool) -> None:
    turn.reply(m.GoOn(leave))
    if leave:
        if turn.group.leaving and not turn.state.is_interrupted:
            turn.emit(Regrouping(turn.group.leaving))
        turn.set_group(has_left=True)
        turn.set_phase(deadline=turn.now + _UNWIND_SECONDS)
