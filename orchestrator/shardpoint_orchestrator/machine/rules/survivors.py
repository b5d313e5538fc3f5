"""Which workers outlast their attempt, and go on in the next. All others are killed."""

from collections.abc import Collection, Sequence

from shardpoint.protocol import messages as m
from shardpoint_orchestrator.machine.commands import KillWorkers, Restarting, Say, Seated
from shardpoint_orchestrator.machine.events import FromWorker, WorkerLost
from shardpoint_orchestrator.machine.rules import workers
from shardpoint_orchestrator.machine.state import State, Stopping, Survivor, Survivors
from shardpoint_orchestrator.machine.turn import Turn

NO_PLACE = "none could keep the rank or the number of workers that its function depends on"


def obstacle(state: State) -> str:
    """Says why none of the running workers could go on, or gives empty text."""
    if state.progress.has_drifted:
        return "survivors have come to differ from newcomers before"
    standings = state.group.standings if state.group else ()
    return next((one.obstacle for one in standings if one and one.obstacle), "")


def could_stay(state: State, places: Sequence[Seated]) -> frozenset[int]:
    """Gives the ranks of the running workers that fit their reservation's place."""
    group, by_number = state.group, {one.reservation: one for one in places}
    if group is None or obstacle(state):
        return frozenset()
    pairs = zip(group.standings, (by_number.get(one.number) for one in group.reservations), strict=True)
    return frozenset(rank for rank, (one, to) in enumerate(pairs) if one and to and one.fits(to.rank, to.workers))


def rule_out(turn: Turn, reason: str) -> None:
    workers.stands(turn, range(len(turn.running.standings)), m.Standing(reason))


def halt(turn: Turn, gone: Collection[int]) -> None:
    """Ends the attempt, and spares those that may go on. A worker that has yet to finish a step has nothing to keep."""
    group = turn.running
    members = tuple(
        Survivor(rank, group.reservations[rank].number, standing)
        for rank, standing in enumerate(group.standings)
        if standing and rank not in gone
    )
    if members and (reason := obstacle(turn)):
        turn.emit(Restarting(reason))
        members = ()
    if spared := frozenset(one.rank for one in members):
        workers.send(turn, m.Halt(spared))
    deadline = turn.now + turn.policy.peer_timeout + min(2 * turn.loops.step_seconds, turn.policy.hang_timeout)
    turn.survivors = Survivors(group.attempt, members, deadline)
    workers.end(turn, spared)


def heard(turn: Turn, event: FromWorker | WorkerLost) -> None:
    members = turn.survivors.members
    if event.attempt != turn.survivors.attempt or all(one.rank != event.rank for one in members):
        return
    if isinstance(event, WorkerLost):
        _keep(turn, [one for one in members if one.rank != event.rank])
        return
    for message in event.messages:
        match message:
            case m.Halted(m.Standing(reason)) | m.Standing(reason) if reason:
                dismiss(turn, reason)
            case m.Failed(error, is_joining=True, is_waiting=False):
                dismiss(turn, str(error).rpartition("\n")[2])
            case m.Failed(is_waiting=False):
                dismiss(turn, f"the function of {turn.name(event.rank)} has ended")
            case m.Halted(standing):
                now = (
                    one._replace(standing=standing or one.standing, has_halted=True) if one.rank == event.rank else one
                    for one in turn.survivors.members
                )
                turn.survivors = turn.survivors._replace(members=tuple(now))


def advance(turn: Turn) -> None:
    survivors = turn.survivors
    if survivors.members and isinstance(turn.phase, Stopping):
        _keep(turn, ())
    elif not survivors.have_halted and turn.now > survivors.deadline:
        late = [one.rank for one in survivors.members if not one.has_halted]
        turn.emit(Say(f"Replacing {turn.names(late)} too, for not having come to a stop in time"))
        _keep(turn, [one for one in survivors.members if one.has_halted])


def dismiss(turn: Turn, reason: str) -> None:
    if turn.survivors.members:
        turn.emit(Restarting(reason))
        _keep(turn, ())


def take(turn: Turn, places: Sequence[Seated]) -> dict[int, m.Standing]:
    """Gives the standings of those that fit their reservation's place, by their new ranks."""
    by_number = {one.reservation: one for one in places}
    placed = [(one, by_number[one.reservation]) for one in turn.survivors.members if one.reservation in by_number]
    fitting = [(one, to) for one, to in placed if one.standing.fits(to.rank, to.workers)]
    if placed and not fitting:
        dismiss(turn, NO_PLACE)
    _keep(turn, [one for one, _ in fitting])
    turn.survivors = Survivors()
    return {to.rank: one.standing for one, to in fitting}


def _keep(turn: Turn, members: Sequence[Survivor]) -> None:
    if len(members) < len(turn.survivors.members):
        turn.survivors = turn.survivors._replace(members=tuple(members))
        turn.do(KillWorkers(turn.survivors.attempt, frozenset(one.rank for one in members)))
