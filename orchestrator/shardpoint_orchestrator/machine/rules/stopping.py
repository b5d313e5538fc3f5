"""The end of a command. However it comes, the newest whole snapshot becomes a checkpoint if the store allows it."""

from dataclasses import replace

from shardpoint.errors import StorageError
from shardpoint.protocol.messages import SyncAt
from shardpoint_orchestrator.machine import phases
from shardpoint_orchestrator.machine import state as s
from shardpoint_orchestrator.machine.commands import Exit, Finish, WentBack
from shardpoint_orchestrator.machine.rules import requests, snapshots, store, survivors, workers
from shardpoint_orchestrator.machine.turn import Turn, span


def advance(turn: Turn) -> None:
    phase = turn.phase
    if turn.wanted.is_interrupted and isinstance(phase, s.Placing | s.Starting | s.Restoring):
        phases.become_stopping(turn, "interrupted")
    elif not isinstance(phase, s.Stopping):
        pass
    elif turn.group:
        _end_workers(turn, phase)
    elif phase.outcome == "finished":
        _finish(turn, phase)
    else:
        _save_last_snapshot(turn, phase)


def _end_workers(turn: Turn, phase: s.Stopping) -> None:
    """Lets the workers first complete the snapshot that a failed one has taken, or a save that only they can."""
    group, save = turn.running, turn.saves.current
    is_saving = (
        isinstance(save, s.Asked | s.Uploading) and save.save.attempt == group.attempt and not save.save.is_overdue
    )
    is_behind = phase.awaited is not None and (turn.snapshots.whole is None or turn.snapshots.whole < phase.awaited)
    is_behind = is_behind and turn.loops.period is not None and len(group.reservations) > 1
    if not is_saving and (turn.now > phase.deadline or not (is_behind or any(turn.offers.made))):
        workers.end(turn)
    elif is_behind and phase.awaited:
        if not phase.has_halted:  # or they would overwrite that snapshot with later ones
            phases.amend(turn, replace(phase, has_halted=True))
            workers.send(turn, SyncAt(phase.awaited.step + 1))
        snapshots.poll(turn)


def _finish(turn: Turn, phase: s.Stopping) -> None:
    if turn.wanted.is_interrupted and turn.saves.trouble:
        phases.amend(turn, replace(phase, outcome="interrupted"))
    elif turn.can_begin_save:
        store.ask(turn, Finish())
        phases.postpone(turn, turn.policy.store_patience + turn.policy.outage_timeout)


def _save_last_snapshot(turn: Turn, phase: s.Stopping) -> None:
    save = turn.saves.current
    unsaved = [kept for kept in turn.snapshots.kept if kept.can_upload and not turn.holds(kept.moment)]
    if turn.snapshots.has_chosen and not unsaved and not turn.saves.in_doubt:
        leave(turn)
    if turn.snapshots.has_chosen and unsaved and turn.wanted.owed != turn.snapshots.kept[-1].moment:
        requests.owe(turn, turn.snapshots.kept[-1].moment)
        phases.postpone(turn, turn.policy.store_patience)
    is_waiting_for_keepers = not turn.snapshots.has_chosen and not turn.saves.in_doubt
    is_calling = turn.store.call is not None and not turn.saves.trouble
    if is_waiting_for_keepers or turn.is_saving or is_calling:  # each has a deadline of its own
        phases.postpone(turn, turn.policy.store_patience)
    elif phase.error is None and turn.saves.trouble:
        until = turn.saves.trouble.since + turn.policy.outage_timeout + turn.policy.store_patience
        if phase.deadline < until:
            phases.set_deadline(turn, until)
    elif turn.store.call and turn.store.call.is_overdue and not isinstance(save, s.Outage):
        leave(turn)
    if turn.now > turn.phase.deadline:
        if phase.error is None:
            phases.become_failing(
                turn, StorageError(f"the last steps could not be saved within {span(turn.policy.outage_timeout)}")
            )
        leave(turn)


def leave(turn: Turn) -> None:
    """Ends the command, unless the machine has gone on to another phase."""
    phase, head, last, kept = turn.phase, turn.store.head.moment, turn.progress.last, turn.snapshots.kept
    if not isinstance(phase, s.Stopping):
        return
    is_lost = turn.snapshots.has_chosen and not turn.group and all(turn.holds(one.moment) for one in kept)
    if turn.group:
        workers.end(turn)
    survivors.advance(turn)
    saved = head.step if head else None
    if phase.outcome != "finished" and last > (saved or 0):
        turn.emit(WentBack(saved or 0, last, turn.snapshots.why_older if is_lost else "they could not be saved"))
    turn.do(Exit(phase.outcome, phase.error, saved, store_is_away=bool(turn.saves.trouble or turn.store.call)))
    phases.become_ended(turn)
