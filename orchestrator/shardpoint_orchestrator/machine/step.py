"""The machine's one entry."""

import contextlib
import operator

from shardpoint.protocol import messages as m
from shardpoint_orchestrator.machine import events as e
from shardpoint_orchestrator.machine import phases
from shardpoint_orchestrator.machine.commands import Command, Inherit, Reported, Resume, Say, StoodBy
from shardpoint_orchestrator.machine.rules import (
    failures,
    not_finite,
    placing,
    requests,
    restoring,
    routes,
    saving,
    snapshots,
    stopping,
    store,
    survivors,
    training,
    waiting,
    workers,
)
from shardpoint_orchestrator.machine.state import Ended, State
from shardpoint_orchestrator.machine.turn import Turn

_LONGEST_GAP = 1.0  # between two events. After a longer one the coordinator was paused, and nobody else is to blame
_WARNING = 30  # logging's level

# These look at every worker, which is too dear for each one's message.
_WATCHES = routes.watch, failures.watch, waiting.remind, placing.follow_cluster
# These run in turn after every event, until none changes anything.
_ADVANCES = (
    *(
        survivors.advance,
        snapshots.advance,
        failures.require_snapshot,
        requests.advance,
        saving.advance,
        placing.advance,
    ),
    *(restoring.advance, training.advance, stopping.advance),
)


def step(state: State, event: e.Event, now: float) -> tuple[State, list[Command]]:
    if isinstance(state.phase, Ended):
        return state, []
    turn = Turn(**vars(state))
    turn.wall, turn.now = now, state.now + min(now - state.wall, _LONGEST_GAP)
    with contextlib.suppress(phases.Exited):
        _record(turn, event)
        for watch in () if isinstance(event, e.FromWorker) else _WATCHES:
            watch(turn)
        before = None
        while before is None or not all(map(operator.is_, before, vars(turn).values())):
            before = tuple(vars(turn).values())
            for advance in _ADVANCES:
                advance(turn)
    commands = vars(turn).pop("commands")
    return State(**vars(turn)), commands


def _record(turn: Turn, event: e.Event) -> None:
    match event:
        case e.FromWorker() | e.WorkerLost() if turn.group is None:
            survivors.heard(turn, event)
        case e.FromWorker() | e.WorkerLost() | e.RoutesChecked() if (
            turn.group is None or event.attempt != turn.group.attempt
        ):
            pass
        case e.FromWorker():
            _from_worker(turn, event)
        case e.WorkerLost():
            failures.lose(turn, f"{turn.name(event.rank)} died: {event.cause}", event.rank, is_gone=True)
        case e.RoutesChecked():
            routes.checked(turn, event)
        case e.Located():
            waiting.located(turn, event)
        case e.IntervalChosen(seconds):
            saving.space_out(turn, seconds)
        case e.TookOver(has_checkpoints):
            placing.took_over(turn, has_checkpoints)
        case e.Request(None):
            requests.stop(turn, event.reason)
        case e.SaveWanted(name):
            requests.save(turn, name)
        case e.Request(error) if error:
            phases.become_failing(turn, error)
        case e.ReservationsChanged() | e.Draining():
            placing.cluster_changed(turn, event)
        case e.StandbyReady(where, seconds, memory):
            turn.emit(StoodBy(where, seconds, memory))
        case e.HeadSilent():
            requests.save_before_head_is_missed(turn)
        case e.OrphanLost(keeper):
            snapshots.lose_orphan(turn, keeper)
        case e.SnapshotsFound():
            snapshots.found(turn, event)
        case e.SnapshotOpened():
            snapshots.opened(turn, event)
        case e.KeeperUploaded():
            saving.keeper_uploaded(turn, event)
        case e.StoreReplied():
            call = store.replied(turn, event.head)
            if isinstance(call.request, Resume):
                restoring.store_replied(turn, call, event.result)
            elif isinstance(call.request, Inherit):
                restoring.inherited(turn, event.result)
            else:
                saving.store_replied(turn, call, event.result)


def _from_worker(turn: Turn, event: e.FromWorker) -> None:
    rank, group = event.rank, turn.running
    if event.sequence <= group.sequences[rank]:
        return
    if event.sequence > group.sequences[rank] + 1:
        failures.lose(turn, f"a message from {turn.name(rank)} was lost", rank, is_gone=True)
        return
    workers.heard(turn, rank, event.sequence)
    for message in event.messages:
        match message:
            case m.Printed(text, to_stderr):
                turn.emit(m.Printed(f"[worker {rank}] {text}" if rank else text, to_stderr))
            case m.Logged(level, text):
                turn.emit(Say(text, is_warning=level >= _WARNING, once=True))
            case m.LoggedAfterLoop(at, logs):
                turn.emit(Reported(at, logs, None, rank))
            case _ if turn.group is None:  # an earlier message has ended the attempt
                pass
            case m.LeaveWanted():
                requests.stop(turn, "the drill has come to its end")
            case m.StepDone():
                training.step_done(turn, rank, message)
            case m.Offer():
                saving.offered(turn, rank, message)
            case m.Uploaded():
                saving.worker_uploaded(turn, rank, message)
            case m.UploadStalled(moment):
                saving.stalled(turn, rank, moment)
            case m.Failed():
                failures.reported(turn, rank, message)
            case m.NotFinite():
                not_finite.reported(turn, message)
            case m.Skipped() | m.Entered():
                turn.emit(message)
            case m.NoRoom(reason):
                snapshots.no_room(turn, rank, reason)
            case _:
                training.heard(turn, rank, message)
