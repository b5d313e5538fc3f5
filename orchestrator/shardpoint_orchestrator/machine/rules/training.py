"""The running workers: their steps, their sync points, and the end of their loop."""

from typing import Any

from shardpoint.errors import DivergedError, UsageError
from shardpoint.format.records import storable
from shardpoint.plan.logs import means
from shardpoint.protocol import messages as m
from shardpoint_orchestrator.machine import phases
from shardpoint_orchestrator.machine.commands import Regrouping, Reported, Restarting
from shardpoint_orchestrator.machine.rules import (
    failures,
    placing,
    progress,
    saving,
    snapshots,
    survivors,
    waiting,
    workers,
)
from shardpoint_orchestrator.machine.rules.requests import add_score, owe
from shardpoint_orchestrator.machine.state import AfterLoop, FirstStep, Starting, Stopping, Training
from shardpoint_orchestrator.machine.turn import Turn, with_item

_RESAVE_SECONDS = 10.0  # after a save that failed, since the next regular one may be hours away
_UNWIND_SECONDS = 30.0  # for the `finally` blocks of a function that is left, and for one to return after a `break`

_DOING = {
    m.Ready: "called run.track",
    m.SyncRequest: "is in its loop",
    m.Average: "called run.evaluate or run.export",
    m.Barrier: "called run.barrier",
    m.Parked: "has ended its loop",
    m.Returned: "returned",
}


def begin_at(turn: Turn, step: int) -> None:
    turn.loops = turn.loops._replace(steps=(step,) * len(turn.loops.steps))


def step_done(turn: Turn, rank: int, done: m.StepDone) -> None:
    turn.emit(Reported(done.step, done.logs, done, rank))
    steps, cost = with_item(turn.loops.steps, rank, done.step), max(turn.loops.snapshot_seconds, done.snapshot_seconds)
    is_new = min(steps) > turn.progress.last
    if not is_new:
        turn.loops = turn.loops._replace(steps=steps, snapshot_seconds=cost)
    else:
        pace = turn.loops.pace.after(done.seconds, cost) if turn.policy.snapshot_every == "auto" else turn.loops.pace
        turn.loops = turn.loops._replace(steps=steps, snapshot_seconds=0.0, pace=pace, step_seconds=done.seconds)
        if not turn.loops.has_stepped:
            turn.loops = turn.loops._replace(has_stepped=True)
            progress.started(turn)
            workers.have_joined(turn)
        progress.stepped(turn, min(steps))
    if isinstance(turn.phase, Training) or (isinstance(turn.phase, FirstStep) and is_new):
        phases.become_training(turn)


def heard(turn: Turn, rank: int, message: Any) -> None:
    phase, group = turn.phase, turn.running
    if isinstance(phase, Stopping):
        return
    match message:
        case m.SyncWanted():
            _call_sync(turn)
        case m.NextBoundary(step):
            boundaries = with_item(turn.loops.boundaries, rank, step)
            turn.loops = turn.loops._replace(boundaries=boundaries if None in boundaries else (None,) * len(boundaries))
            if None not in boundaries:
                workers.send(turn, m.SyncAt(max(one or 0 for one in boundaries)))
        case m.Evaluating():
            waiting.got_on(turn)
            _allow_more_time(turn)
        case m.Working():  # a step that spins in a collective must still time out
            turn.loops = turn.loops._replace(worked_at=turn.now)
            is_connecting = isinstance(phase, Starting) and turn.is_regrouping
            is_in_loop = not isinstance(phase, Starting | AfterLoop | FirstStep) or getattr(phase, "is_in_loop", False)
            if not (is_connecting or is_in_loop):
                _allow_more_time(turn)
        case m.Standing():
            workers.stands(turn, [] if turn.loops.has_left else [rank], message)  # one that leaves is no obstacle
        case m.LoopExited():
            turn.loops = turn.loops._replace(exited=turn.loops.exited | {rank})
            if len(turn.loops.exited) == len(group.reservations) and not turn.is_regrouping:
                phases.become_after_loop(turn)
        case _:
            workers.asked(turn, rank, message)


def _allow_more_time(turn: Turn) -> None:
    if not turn.loops.has_left and not (turn.wanted.is_interrupted and isinstance(turn.phase, AfterLoop)):
        phases.postpone(turn, turn.policy.hang_timeout if isinstance(turn.phase, Training) else turn.start_limit)


def advance(turn: Turn) -> None:
    phase, group = turn.phase, turn.group
    if group is None or not isinstance(phase, Starting | FirstStep | Training | AfterLoop):
        return
    if turn.is_saving and not turn.loops.has_left:  # workers may be waiting for it, and it has its own deadline
        phases.postpone(turn, turn.policy.hang_timeout if isinstance(phase, Training) else turn.start_limit)
        if turn.offers.due is not None and turn.offers.due < turn.now + turn.policy.start_limit:
            saving.expect_offers(turn)
    if any(group.requests):
        _answer_requests(turn)
    phase, group = turn.phase, turn.group
    if group is None or turn.loops.has_left:
        return
    if isinstance(phase, Training):
        if (
            turn.wanted.is_interrupted
            or turn.cluster.leaving
            or _is_save_due(turn)
            or _period(turn) != turn.loops.period
        ):
            _call_sync(turn)
    elif turn.wanted.is_interrupted and isinstance(phase, FirstStep):
        if phase.is_in_loop:
            _call_sync(turn)
        else:
            phases.become_stopping(turn, "interrupted")
    elif turn.wanted.is_interrupted and isinstance(phase, AfterLoop):
        _interrupt_after_loop(turn)


def _interrupt_after_loop(turn: Turn) -> None:
    """After a `break`, steps may be in no snapshot. They are saved when the function returns, which gets a while."""
    group = turn.running
    if any(isinstance(request, m.Parked) for request in group.requests) or turn.offers.due or turn.is_saving:
        return
    moment = m.Moment(turn.progress.last)
    is_kept = any(kept.moment >= moment for kept in turn.snapshots.kept) or (
        turn.snapshots.whole is not None and turn.snapshots.whole >= moment
    )
    if turn.holds(moment) or is_kept or not turn.progress.last or turn.now >= turn.phase.deadline - 1:
        phases.become_stopping(turn, "interrupted")
    elif turn.phase.deadline > turn.now + _UNWIND_SECONDS:
        phases.set_deadline(turn, turn.now + _UNWIND_SECONDS)
    elif turn.takes_snapshots:
        snapshots.poll(turn)


def _call_sync(turn: Turn) -> None:
    if not turn.loops.is_syncing:
        turn.loops = turn.loops._replace(is_syncing=True)
        workers.send(turn, m.Hold())


def _period(turn: Turn) -> int | None:
    every = turn.policy.snapshot_every
    return None if not turn.takes_snapshots else every if isinstance(every, int) else turn.loops.pace.period


def _is_save_due(turn: Turn) -> bool:
    policy = turn.policy
    if turn.offers.due is not None or not turn.can_begin_save:
        return False
    elapsed = turn.now - turn.saves.began_at
    if turn.wanted.owed and not turn.holds(turn.wanted.owed):
        return not turn.saves.trouble or elapsed > min(_RESAVE_SECONDS, policy.outage_timeout / 2)
    return policy.save_seconds is not None and elapsed >= (turn.saves.interval or policy.save_seconds)


def _answer_requests(turn: Turn) -> None:
    group = turn.running
    requests: tuple[Any, ...] = group.requests
    kinds = set(map(type, requests))
    newcomers = [rank for rank in range(len(requests)) if rank not in group.survivors]
    if turn.loops.has_left:
        if kinds == {m.Returned}:
            failures.regroup(turn)
    elif m.Barrier in kinds and all(isinstance(requests[rank], m.Barrier) for rank in newcomers):
        for rank in newcomers:
            workers.asked(turn, rank, None)
        workers.send(turn, m.Passed())
    elif len(kinds) > 1:
        if type(None) not in kinds or {m.Average, m.Returned} <= kinds:
            first = sorted([type(one) for one in requests].index(kind) for kind in kinds - {type(None)})
            doings = ", and ".join(f"{turn.name(rank)} {_DOING[type(requests[rank])]}" for rank in first)
            failures.differ(
                turn, UsageError(f"{doings}. Every worker must make the same calls, and end its loop at the same step")
            )
    elif kinds == {m.SyncRequest}:
        _decide(turn, requests)
    elif kinds == {m.Average}:
        workers.reply(turn, m.Means(means(request.sums for request in requests)))
        _allow_more_time(turn)
    elif kinds == {m.Parked}:
        _parked(turn, requests)
    elif kinds == {m.Returned}:
        phases.become_stopping(turn, "finished")


def _decide(turn: Turn, requests: tuple[m.SyncRequest, ...]) -> None:
    step, score = requests[0].step, means(request.score for request in requests)
    has_stepped = isinstance(turn.phase, Training)
    save = (has_stepped and _is_save_due(turn)) or any(request.save for request in requests)
    known = (*turn.store.head.metrics, *(storable(unsaved) for _, unsaved in turn.wanted.scores))
    if score and turn.policy.retention.directed(requests[0].best_mode).would_rank(known, storable(score)):
        add_score(turn, step, score)
        save = True
    stop = any(request.stop for request in requests)
    leave = has_stepped and (turn.wanted.is_interrupted or turn.cluster.leaving is not None)
    if save and has_stepped:  # so that it is made up for, should these workers fail or leave first
        owe(turn, m.Moment(step))
        if turn.offers.due is None:
            saving.expect_offers(turn)
    if isinstance(turn.phase, FirstStep | AfterLoop):  # each call of run.fit is a loop
        phases.become_first_step(turn, is_in_loop=True)
    turn.loops = turn.loops._replace(is_syncing=leave, period=_period(turn))
    workers.reply(turn, m.Decision(save, stop, leave, turn.loops.period))


def _parked(turn: Turn, requests: tuple[m.Parked, ...]) -> None:
    """The workers go on once the head holds their state. To leave, a whole snapshot may do instead."""
    parked, moment = requests[0], requests[0].moment
    if any(request.moment != moment for request in requests):
        steps = " and ".join(map(str, sorted({request.moment.step for request in requests})))
        failures.differ(turn, DivergedError(f"the workers ended their loops at different steps: {steps}"))
        return
    saving.expect_no_offers(turn)  # they may have gone here instead of making one
    if not parked.is_leaving:
        phases.become_after_loop(turn)
    phases.postpone(turn, turn.policy.start_limit)  # the store's own deadlines bound this wait
    group = turn.running
    leave = parked.is_leaving or (turn.wanted.is_interrupted and not parked.has_returned)
    if turn.holds(moment):
        _go_on(turn, leave)
        return
    owe(turn, moment)
    if not parked.can_save:
        if turn.wanted.is_interrupted:
            _go_on(turn, leave=True)
        elif not saving.to_upload(turn) and not turn.saves.in_doubt:
            failures.lose(turn, f"the snapshot of step {moment.step} was lost before it was saved")
        return
    # After a signal the workers save, unless that has failed and their keepers may do better.
    if turn.loops.period and (bool(turn.saves.trouble) if turn.wanted.is_interrupted else parked.is_leaving):
        if turn.snapshots.listed_at < group.asked_at:
            snapshots.poll(turn)
            return
        if turn.snapshots.whole == moment:
            _go_on(turn, leave=True)
            return
    if turn.can_begin_save:
        saving.expect_offers(turn)
        workers.reply(turn, m.SaveNow())


def _go_on(turn: Turn, leave: bool) -> None:
    is_resize = leave and turn.cluster.leaving is not None and not turn.wanted.is_interrupted
    staying = survivors.could_stay(turn, placing.next_places(turn)) if is_resize else frozenset()
    workers.reply(turn, m.GoOn(leave, staying))
    if is_resize:
        turn.emit(Regrouping(turn.cluster.leaving or ""))
    if is_resize and not staying:
        turn.emit(Restarting(survivors.obstacle(turn) or survivors.NO_PLACE))
    workers.stands(turn, set(range(len(turn.running.requests))) - staying, None)
    for rank in staying:
        workers.asked(turn, rank, m.Returned())
    if leave:
        turn.loops = turn.loops._replace(has_left=True)
        phases.set_deadline(turn, turn.now + _UNWIND_SECONDS)
