"""What an attempt starts from: a snapshot if there is one, else the newest good checkpoint, else nothing."""

from shardpoint.errors import DamagedError, MismatchError, PeerError, ShardpointError, StorageError
from shardpoint.protocol.messages import Load, Proceed, Ready
from shardpoint_orchestrator.machine.commands import Inherit, Resume, Source, Started, WentBack
from shardpoint_orchestrator.machine.events import Inherited, Order, Restorable, Resumed
from shardpoint_orchestrator.machine.rules import failures, saving
from shardpoint_orchestrator.machine.state import Call, FirstStep, Idle, Restoring, Starting, Stopping
from shardpoint_orchestrator.machine.turn import Turn


def imported(turn: Turn, sources: dict[str, int]) -> None:
    known = dict(turn.state.sources)
    for path in sorted(path for path, checksum in sources.items() if known.get(path, checksum) != checksum):
        turn.warn(
            f"{path} has changed since the workers last started, and the new workers run the new code. To keep edits "
            "out of a run, start it from a copy, as `shardpoint submit` does"
        )
    turn.set(sources=tuple({**known, **sources}.items()))


def _worst(turn: Turn) -> tuple[int, ShardpointError] | None:
    """All go on or all fall back. A worker that only heard of another's failure has the least to tell."""
    requests = enumerate(turn.group.requests)
    found = [(rank, ready.failure) for rank, ready in requests if isinstance(ready, Ready) and ready.failure]
    return min(found, key=lambda f: (not isinstance(f[1], DamagedError), isinstance(f[1], PeerError)), default=None)


def advance(turn: Turn) -> None:
    state, phase, group = turn.state, turn.state.phase, turn.state.group
    if (
        not isinstance(phase, Starting | Restoring)
        or not group
        or not all(isinstance(r, Ready) for r in group.requests)
    ):
        return
    if isinstance(phase, Starting):
        orders = (state.kept[-1].opened.order, Load()) if state.kept else ()
        source: Source = "snapshot" if state.kept else "checkpoint"
        turn.set(phase=Restoring(turn.now + turn.policy.start_limit, turn.now, source, orders))
    elif phase.source == "checkpoint":
        _ask_store(turn, phase)
    elif failure := _worst(turn):
        _failed(turn, phase, *failure)
    elif phase.orders:
        turn.reply(phase.orders[0])
        turn.set_phase(orders=phase.orders[1:], deadline=turn.now + turn.policy.start_limit)
    elif phase.source == "snapshot" and not (state.trained or state.has_inherited):
        if state.call is None and isinstance(state.save, Idle):
            turn.ask_store(Inherit())
        turn.postpone(turn.policy.start_limit)  # the store's own deadlines bound this wait
    else:
        _proceed(turn, phase.source, state.kept[-1].opened.state if phase.source == "snapshot" else None)


def _ask_store(turn: Turn, phase: Restoring) -> None:
    state = turn.state
    if state.call or not isinstance(state.save, Idle):
        turn.postpone(turn.policy.start_limit)  # the store's own deadlines bound this wait
        return
    rank, failure = _worst(turn) or (0, None)
    turn.ask_store(Resume(not phase.has_asked_store, failure, turn.name(rank)))
    turn.set_phase(has_asked_store=True)


def store_replied(turn: Turn, call: Call, result: object) -> None:
    phase, group = turn.state.phase, turn.state.group
    if isinstance(result, Resumed):
        turn.set(in_doubt=None, trouble=None)
    if not isinstance(phase, Restoring) or group is None or group.attempt != call.attempt:
        return
    if isinstance(result, Order) and phase.has_loaded:  # their variables may hold some of the one that was rejected
        failures.start_over(turn)
    elif isinstance(result, Order):
        turn.reply(result.order)
        turn.set_phase(deadline=turn.now + turn.policy.start_limit, has_loaded=isinstance(result.order, Load))
    elif isinstance(result, Resumed):
        if result.state is None and turn.policy.warm_start:
            turn.set_phase(source="warm start", orders=(turn.policy.warm_start[0], Load()))
        else:
            _proceed(turn, "checkpoint" if result.state else "new", result.state)
    else:
        assert isinstance(result, ShardpointError)
        failure = _worst(turn)
        if isinstance(result, StorageError) and failure is None and turn.state.trained:
            saving.failed(turn, result)  # an outage like any other, after which the resume begins again
            turn.set_phase(has_asked_store=False)
        else:
            _failed(turn, phase, failure[0] if failure else None, result)


def inherited(turn: Turn, result: object) -> None:
    """The claim comes once the workers have loaded the snapshot, so that a start that cannot resume changes nothing."""
    state = turn.state
    if isinstance(result, ShardpointError):
        turn.fail(result)
        return
    assert isinstance(result, Inherited)
    turn.set(trouble=None)
    if result.is_next and not any(state.holds(kept.moment) for kept in state.kept):
        kept = tuple(one._replace(can_upload=True) for one in state.kept)
        turn.set(has_inherited=True, kept=kept, owed=kept[-1].moment if kept else None)
        return
    turn.warn("the run has changed since its last coordinator died, so the snapshots that it left are not used")
    turn.set(heirs=(), kept=(), listing=None, has_chosen=True)
    if state.group and not isinstance(state.phase, Stopping):
        failures.start_over(turn)


def _failed(turn: Turn, phase: Restoring, rank: int | None, error: ShardpointError) -> None:
    state = turn.state
    if isinstance(error, DamagedError) and phase.source == "snapshot":
        turn.set(unusable=(*state.unusable, state.kept[-1].snapshot))
        failures.lose(turn, str(error))  # the variables may hold some of it, so these workers are of no more use
    elif isinstance(error, StorageError) and state.trained:
        failures.lose(turn, str(error), rank)
    elif isinstance(error, MismatchError) and (turn.policy.has_checkpoints or state.kept) and not state.trained:
        advice = "For another model, give checkpoint.url a new place; init_from can start it from this one."
        turn.fail(MismatchError(f"{error}\n{advice}"))
    else:
        turn.fail(error)


def _proceed(turn: Turn, source: Source, restored: Restorable | None) -> None:
    state, group, warm = turn.state, turn.group, turn.policy.warm_start
    progress, before, where = restored or (None, 0, warm[1] if warm else "")
    step, workers = progress.step if progress else 0, len(group.reservations)
    if state.trained and (step < state.last or source != "snapshot"):
        turn.emit(WentBack(step, state.last, state.why_older))
    assert isinstance(state.phase, Restoring)
    turn.emit(Started(source, progress, before, state.hosts, where, state.head.claim, turn.now - state.phase.began))
    # A store that is away must not hold up a start from memory. Such workers look for the claim before they write.
    claim = None if source == "snapshot" else state.head.claim
    skips = tuple(progress.skips) if progress and not state.trained else state.skips
    turn.reply(Proceed(source != "new", progress, claim, skips, state.suspects))
    turn.set(skips=skips, is_spoilt=False)
    turn.set_group(steps=(step,) * workers)
    turn.set(phase=FirstStep(turn.now + turn.policy.start_limit), trained=group.attempt, last=step, unusable=())
    if state.trained and step > max(state.furthest, 0) and source == "snapshot":  # steps whose reports never came
        turn.set(furthest=step, restarts=1)
