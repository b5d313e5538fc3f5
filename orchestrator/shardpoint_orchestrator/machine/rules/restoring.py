"""What an attempt starts from: a snapshot if there is one, else the newest good checkpoint, else nothing."""

from dataclasses import replace

from shardpoint.errors import DamagedError, MismatchError, PeerError, ShardpointError, StorageError
from shardpoint.protocol.messages import Load, Proceed, Ready
from shardpoint_orchestrator.machine import phases
from shardpoint_orchestrator.machine.commands import Inherit, Resume, Source, Started, WentBack
from shardpoint_orchestrator.machine.events import Inherited, Order, Restorable, Resumed
from shardpoint_orchestrator.machine.rules import (
    failures,
    not_finite,
    progress,
    saving,
    snapshots,
    store,
    training,
    workers,
)
from shardpoint_orchestrator.machine.state import Call, Restoring, Starting, Stopping
from shardpoint_orchestrator.machine.turn import Turn

RUN_HAS_CHANGED = "the run has changed since its last coordinator died"


def _worst(turn: Turn) -> tuple[int, ShardpointError] | None:
    """All go on or all fall back. A worker that only heard of another's failure has the least to tell."""
    requests = enumerate(turn.running.requests)
    found = [(rank, ready.failure) for rank, ready in requests if isinstance(ready, Ready) and ready.failure]
    return min(found, key=lambda f: (not isinstance(f[1], DamagedError), isinstance(f[1], PeerError)), default=None)


def advance(turn: Turn) -> None:
    phase, group = turn.phase, turn.group
    if (
        not isinstance(phase, Starting | Restoring)
        or not group
        or not all(isinstance(r, Ready) for r in group.requests)
    ):
        return
    if isinstance(phase, Starting):
        kept = turn.snapshots.kept
        phases.become_restoring(
            turn, "snapshot" if kept else "checkpoint", (kept[-1].opened.order, Load()) if kept else ()
        )
    elif phase.source == "checkpoint":
        _ask_store(turn, phase)
    elif failure := _worst(turn):
        _failed(turn, phase, *failure)
    elif phase.orders:
        workers.reply(turn, phase.orders[0])
        phases.amend(turn, replace(phase, orders=phase.orders[1:], deadline=turn.now + turn.start_limit))
    elif phase.source == "snapshot" and not (turn.progress.trained or turn.snapshots.has_inherited):
        if turn.is_store_free:
            store.ask(turn, Inherit())
        phases.postpone(turn, turn.policy.start_limit)  # the store's own deadlines bound this wait
    else:
        _proceed(turn, phase.source, turn.snapshots.kept[-1].opened.state if phase.source == "snapshot" else None)


def _ask_store(turn: Turn, phase: Restoring) -> None:
    if not turn.is_store_free:
        phases.postpone(turn, turn.policy.start_limit)  # the store's own deadlines bound this wait
        return
    rank, failure = _worst(turn) or (0, None)
    store.ask(turn, Resume(not phase.has_asked_store, failure, turn.name(rank)))
    phases.amend(turn, replace(phase, has_asked_store=True))


def store_replied(turn: Turn, call: Call, result: object) -> None:
    phase, group = turn.phase, turn.group
    if isinstance(result, Resumed):
        saving.store_works(turn)
    if not isinstance(phase, Restoring) or group is None or group.attempt != call.attempt:
        return
    if isinstance(result, Order) and phase.has_loaded:  # their variables may hold some of the one that was rejected
        failures.start_over(turn)
    elif isinstance(result, Order):
        workers.reply(turn, result.order)
        deadline = turn.now + turn.policy.start_limit  # also in a regroup, as no start may have read the store yet
        phases.amend(turn, replace(phase, deadline=deadline, has_loaded=isinstance(result.order, Load)))
    elif isinstance(result, Resumed):
        if result.state is None and turn.policy.warm_start:
            phases.amend(turn, replace(phase, source="warm start", orders=(turn.policy.warm_start[0], Load())))
        else:
            _proceed(turn, "checkpoint" if result.state else "new", result.state)
    else:
        assert isinstance(result, ShardpointError)
        failure = _worst(turn)
        if isinstance(result, StorageError) and failure is None and turn.progress.trained:
            phases.amend(turn, replace(phase, has_asked_store=False))
            saving.failed(turn, result)  # an outage like any other, after which the resume begins again
        else:
            _failed(turn, phase, failure[0] if failure else None, result)


def inherited(turn: Turn, result: object) -> None:
    """The claim comes once the workers have loaded the snapshot, so that a start that cannot resume changes nothing."""
    if isinstance(result, ShardpointError):
        phases.become_failing(turn, result)
        return
    assert isinstance(result, Inherited)
    saving.store_works(turn)
    if result.is_next and not any(turn.holds(kept.moment) for kept in turn.snapshots.kept):
        snapshots.inherit(turn)
        return
    turn.warn(f"{RUN_HAS_CHANGED}, so its snapshots are not used")
    snapshots.disinherit(turn)
    if turn.group and not isinstance(turn.phase, Stopping):
        failures.start_over(turn)


def _failed(turn: Turn, phase: Restoring, rank: int | None, error: ShardpointError) -> None:
    if isinstance(error, DamagedError) and phase.source == "snapshot":
        snapshots.mark_unusable(turn, turn.snapshots.kept[-1].snapshot)
        failures.lose(turn, str(error))  # Survivors may hold some of it, and the next restore overwrites all of that.
    elif isinstance(error, StorageError) and turn.progress.trained:
        failures.lose(turn, str(error), rank)
    elif (
        isinstance(error, MismatchError)
        and (turn.policy.has_checkpoints or turn.snapshots.kept)
        and not turn.progress.trained
    ):
        advice = "For another model, give checkpoint.url a new place; init_from can start it from this one."
        phases.become_failing(turn, MismatchError(f"{error}\n{advice}"))
    elif turn.is_regrouping:
        failures.fall_back(turn, f"the regroup failed: {error}")
    else:
        phases.become_failing(turn, error)


def _proceed(turn: Turn, source: Source, restored: Restorable | None) -> None:
    warm = turn.policy.warm_start
    stored, before, where = restored or (None, 0, warm[1] if warm else "")
    step = stored.step if stored else 0
    if turn.progress.trained and (step < turn.progress.last or source != "snapshot"):
        turn.emit(WentBack(step, turn.progress.last, turn.snapshots.why_older))
    assert isinstance(turn.phase, Restoring)
    seconds, stayed = turn.now - turn.phase.began, len(turn.running.survivors)
    turn.emit(Started(source, stored, before, turn.cluster.hosts, where, turn.store.head.claim, seconds, stayed))
    # A store that is away must not hold up a start from memory. Such workers look for the claim before they write.
    claim = None if source == "snapshot" else turn.store.head.claim
    not_finite.restored(turn, stored)
    workers.reply(turn, Proceed(source != "new", stored, claim, turn.nan.skips, turn.nan.suspects))
    progress.restored(turn, step, is_snapshot=source == "snapshot")
    training.begin_at(turn, step)
    snapshots.forget_unusable(turn)
    phases.become_first_step(turn, is_in_loop=False)
