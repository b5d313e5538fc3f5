"""Saying for what the run waits, whenever it has not got on for a while, and looking where the workers are."""

from shardpoint_orchestrator.machine import state as s
from shardpoint_orchestrator.machine.commands import Locate, Say
from shardpoint_orchestrator.machine.events import Located
from shardpoint_orchestrator.machine.turn import Turn, span

_REMINDER_SECONDS = 25.0
_SLOW_SECONDS = 5.0  # No shorter step counts as slow.
_LOOK_SECONDS = 5.0  # for the workers' stacks to come
_NAMED = 20


def got_on(turn: Turn) -> None:
    turn.wait = turn.wait._replace(what=None)


def _where(turn: Turn) -> object:
    return type(turn.phase), turn.cluster.attempts, turn.progress.last


def remind(turn: Turn) -> None:
    wait = turn.wait
    where = _where(turn)
    if where != wait.what:
        turn.wait = s.Wait(where, turn.now, turn.now, named=wait.named)
    elif turn.now - wait.said_at >= _REMINDER_SECONDS:
        turn.wait = wait._replace(said_at=turn.now)
        found = f". {wait.verdict}" if wait.verdict else ""
        turn.emit(Say(f"Waiting {span(turn.now - wait.since)} so far for {_awaited(turn)}{found}"))
        _look(turn)
    elif not wait.look and turn.now - wait.since >= _patience(turn):
        _look(turn)


def _patience(turn: Turn) -> float:
    """Gives the time after which the workers count as slow. The last step may have been a first, which traces."""
    if not isinstance(turn.phase, s.Training):
        return min(_REMINDER_SECONDS - _LOOK_SECONDS, turn.start_limit / 2)
    usual = turn.loops.step_seconds
    return min(max(min(10 * usual, 2 * usual + 60), _SLOW_SECONDS), turn.policy.hang_timeout / 2)


def _look(turn: Turn) -> None:
    if turn.group and not all(turn.group.requests) and not isinstance(turn.phase, s.Restoring | s.Stopping):
        turn.wait = turn.wait._replace(look=turn.next_number())
        turn.do(Locate(turn.wait.look))


def located(turn: Turn, event: Located) -> None:
    """A slow place, such as a callback at each epoch's end, is warned of once."""
    wait, usual = turn.wait, turn.loops.step_seconds
    if event.number != wait.look or wait.what != _where(turn):
        return
    turn.wait = wait._replace(verdict=event.verdict)
    is_slow_step = isinstance(turn.phase, s.Training) and turn.now - wait.since > 2 * usual and not turn.is_saving
    if is_slow_step and event.verdict and not wait.verdict and event.verdict not in wait.named:
        turn.wait = turn.wait._replace(named=(*wait.named, event.verdict)[-_NAMED:])
        took = f"has taken {turn.now - wait.since:.0f} s so far, and the last took {usual:.2g} s"
        turn.warn(f"step {turn.progress.last + 1} {took}. {event.verdict}")


def _awaited(turn: Turn) -> str:
    phase, group, save = turn.phase, turn.group, turn.saves.current
    is_stepping = isinstance(phase, s.FirstStep | s.Training) and group is not None and not any(group.requests)
    if isinstance(phase, s.Placing) and turn.cluster.takeover == "asked":
        return "the earlier command of this run to save and leave"
    if not turn.survivors.have_halted:
        return "the other workers to come to a stop"
    if not turn.snapshots.has_chosen:
        return "the snapshot keepers to say what they hold"
    if isinstance(phase, s.Placing):
        return "the pause before the next start to end" if turn.now < phase.not_before else _workers(turn)
    if isinstance(save, s.Uploading) and not (is_stepping and save.save.is_overdue):
        ranks = turn.names(sorted(save.missing)) if save.save.attempt else "the snapshot keepers"
        return f"{ranks} to upload step {save.save.moment.step}"
    if turn.store.call or (turn.saves.trouble and not is_stepping):
        return "the store" + (f": {turn.saves.trouble.cause}" if turn.saves.trouble else "")
    if group is None or not isinstance(phase, s.Starting | s.Restoring | s.FirstStep | s.Training | s.AfterLoop):
        return "the last save"
    behind = [rank for rank, request in enumerate(group.requests) if request is None]
    if isinstance(phase, s.FirstStep | s.Training):
        behind = [rank for rank in behind if turn.loops.steps[rank] == min(turn.loops.steps)] or behind
    doing = {
        s.Starting: "start, and reach run.track",
        s.Restoring: "restore",
        s.AfterLoop: "finish the code after the loop",
    }.get(type(phase), f"finish step {turn.progress.last + 1}")
    return f"{turn.names(behind) or 'the workers'} to {doing}"


def _workers(turn: Turn) -> str:
    cluster = turn.cluster.reservations
    return "the workers' processes to start" if cluster.are_coming else f"workers: {cluster.shortage}"
