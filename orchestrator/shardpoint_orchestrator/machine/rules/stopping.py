"""The end of a command. However it comes, the newest whole snapshot becomes a checkpoint if the store allows it."""

from shardpoint.errors import StorageError
from shardpoint.protocol.messages import SyncAt
from shardpoint_orchestrator.machine.commands import Exit, Finish, WentBack
from shardpoint_orchestrator.machine.rules import snapshots
from shardpoint_orchestrator.machine.state import (
    Asked,
    Committing,
    Ended,
    Idle,
    Outage,
    Placing,
    Restoring,
    Starting,
    Stopping,
    Uploading,
)
from shardpoint_orchestrator.machine.turn import Turn, span


def advance(turn: Turn) -> None:
    state, phase = turn.state, turn.state.phase
    if state.is_interrupted and isinstance(phase, Placing | Starting | Restoring):
        turn.stop("interrupted")
    elif not isinstance(phase, Stopping):
        pass
    elif state.group:
        _end_workers(turn, phase)
    elif phase.outcome == "finished":
        _finish(turn)
    else:
        _rescue(turn, phase)


def _end_workers(turn: Turn, phase: Stopping) -> None:
    """Not before they have completed the snapshot that a failed one has taken, or a save that only they can."""
    group, save = turn.group, turn.state.save
    is_saving = isinstance(save, Asked | Uploading) and save.save.attempt == group.attempt and not save.save.is_overdue
    is_behind = phase.awaited is not None and (group.whole is None or group.whole < phase.awaited)
    is_behind = is_behind and group.period is not None and len(group.reservations) > 1
    if not is_saving and (turn.now > phase.deadline or not (is_behind or any(group.offers))):
        turn.end_workers()
    elif is_behind and phase.awaited:
        if not group.is_halted:  # or they would overwrite that snapshot with later ones
            turn.set_group(is_halted=True)
            turn.send(SyncAt(phase.awaited.step + 1))
        snapshots.poll(turn)


def _finish(turn: Turn) -> None:
    state = turn.state
    if state.is_interrupted and state.trouble:
        turn.set_phase(outcome="interrupted")
    elif isinstance(state.save, Idle) and state.call is None and turn.now >= state.save.deadline:
        turn.ask_store(Finish())
        turn.postpone(turn.policy.store_patience + turn.policy.outage_timeout)


def _rescue(turn: Turn, phase: Stopping) -> None:
    state, save = turn.state, turn.state.save
    unsaved = [kept for kept in state.kept if kept.can_upload and not state.holds(kept.moment)]
    if state.has_chosen and not unsaved and not state.in_doubt:
        leave(turn)
        return
    if state.has_chosen and unsaved and state.owed != state.kept[-1].moment:
        turn.set(owed=state.kept[-1].moment)
        turn.postpone(turn.policy.store_patience)
    is_waiting_for_keepers = not state.has_chosen and not state.in_doubt
    is_saving = isinstance(save, Asked | Uploading | Committing) and not save.save.is_overdue
    is_calling = state.call is not None and not state.trouble
    if is_waiting_for_keepers or is_saving or is_calling:  # each has a deadline of its own
        turn.postpone(turn.policy.store_patience)
    elif phase.error is None and state.trouble:
        until = state.trouble.since + turn.policy.outage_timeout + turn.policy.store_patience
        if phase.deadline < until:
            turn.set_phase(deadline=until)
    elif state.call and state.call.is_overdue and not isinstance(save, Outage):
        leave(turn)
        return
    if turn.now > turn.state.phase.deadline:
        if phase.error is None:
            turn.fail(StorageError(f"the last steps could not be saved within {span(turn.policy.outage_timeout)}"))
        leave(turn)


def leave(turn: Turn) -> None:
    state, phase = turn.state, turn.state.phase
    if not isinstance(phase, Stopping):
        return
    if state.group:
        turn.end_workers()
    saved = state.head.moment.step if state.head.moment else None
    if phase.outcome != "finished" and state.last > (saved or 0):
        is_lost = state.has_chosen and not state.group and all(state.holds(kept.moment) for kept in state.kept)
        turn.emit(WentBack(saved or 0, state.last, state.why_older if is_lost else "they could not be saved"))
    turn.do(Exit(phase.outcome, phase.error, saved, store_is_away=state.trouble is not None or state.call is not None))
    turn.set(
        phase=Ended(turn.now), listing=None, has_chosen=True, kept=(), save=Idle(turn.now), trouble=None, call=None
    )
