"""The machine's one entry."""

from shardpoint.protocol import messages as m
from shardpoint_orchestrator.machine.commands import Command, Inherit, Reported, Resume, Say
from shardpoint_orchestrator.machine.events import (
    Draining,
    Event,
    FromWorker,
    HeadSilent,
    HeirLost,
    KeeperUploaded,
    Request,
    ReservationsChanged,
    RoutesChecked,
    SaveWanted,
    SnapshotOpened,
    SnapshotsFound,
    StoreReplied,
    TookOver,
    WorkerLost,
)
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
    training,
    waiting,
)
from shardpoint_orchestrator.machine.state import Ended, State
from shardpoint_orchestrator.machine.turn import Turn, with_item

_LONGEST_GAP = 1.0  # between two events. After a longer one the coordinator was paused, and nobody else is to blame
_WARNING = 30  # logging's level


def step(state: State, event: Event, now: float) -> tuple[State, list[Command]]:
    if isinstance(state.phase, Ended):
        return state, []
    turn = Turn(state._replace(wall=now, now=state.now + min(now - state.wall, _LONGEST_GAP)))
    _record(turn, event)
    if not isinstance(event, FromWorker):  # these look at every worker, which is too dear for each one's message
        routes.watch(turn)
        failures.watch(turn)
        waiting.remind(turn)
        placing.follow_cluster(turn)
    before = None
    while turn.state is not before and not isinstance(turn.state.phase, Ended):
        before = turn.state
        for part in (snapshots, requests, saving, placing, restoring, training, stopping):
            part.advance(turn)
    return turn.state, turn.commands


def _record(turn: Turn, event: Event) -> None:
    state = turn.state
    match event:
        case FromWorker() | WorkerLost() | RoutesChecked() if (
            state.group is None or event.attempt != state.group.attempt
        ):
            pass
        case FromWorker():
            _from_worker(turn, event)
        case WorkerLost():
            failures.lose(turn, f"{turn.name(event.rank)} died: {event.cause}", event.rank)
        case RoutesChecked():
            routes.checked(turn, event)
        case TookOver(has_checkpoints):
            turn.set(takeover="saved" if has_checkpoints else "done")
        case Request(None):
            requests.stop(turn, event.reason)
        case SaveWanted(name):
            requests.save(turn, name)
        case Request(error) if error:
            turn.fail(error)
        case ReservationsChanged():
            turn.set(cluster=event)
        case Draining(nodes):
            turn.set(draining=nodes)
        case HeadSilent():
            requests.save_before_head_is_missed(turn)
        case HeirLost(keeper):
            snapshots.lose_heir(turn, keeper)
        case SnapshotsFound():
            snapshots.found(turn, event)
        case SnapshotOpened():
            snapshots.opened(turn, event)
        case KeeperUploaded():
            saving.keeper_uploaded(turn, event)
        case StoreReplied():
            assert state.call is not None
            turn.set(call=None, head=event.head)
            if isinstance(state.call.request, Resume):
                restoring.store_replied(turn, state.call, event.result)
            elif isinstance(state.call.request, Inherit):
                restoring.inherited(turn, event.result)
            else:
                saving.store_replied(turn, state.call, event.result)


def _from_worker(turn: Turn, event: FromWorker) -> None:
    rank, group = event.rank, turn.group
    if event.sequence <= group.sequences[rank]:
        return
    if event.sequence > group.sequences[rank] + 1:
        failures.lose(turn, f"a message from {turn.name(rank)} was lost", rank)
        return
    turn.set_group(
        heard=with_item(group.heard, rank, turn.now), sequences=with_item(group.sequences, rank, event.sequence)
    )
    for message in event.messages:
        match message:
            case m.Printed(text, to_stderr):
                turn.emit(m.Printed(f"[worker {rank}] {text}" if rank else text, to_stderr))
            case m.Logged(level, text):
                turn.emit(Say(text, is_warning=level >= _WARNING, once=True))
            case m.LoggedAfterLoop(at, logs):
                turn.emit(Reported(at, logs, None))
            case _ if turn.state.group is None:  # an earlier message has ended the attempt
                pass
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
            case m.Imported(sources):
                restoring.imported(turn, sources)
            case m.NoRoom(reason):
                snapshots.no_room(turn, rank, reason)
            case _:
                training.heard(turn, rank, message)
