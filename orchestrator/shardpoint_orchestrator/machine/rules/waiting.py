"""Saying for what the run waits, whenever it has not got on for a while."""

from shardpoint_orchestrator.machine import state as s
from shardpoint_orchestrator.machine.commands import Say
from shardpoint_orchestrator.machine.turn import Turn, span

_REMINDER_SECONDS = 25.0


def got_on(turn: Turn) -> None:
    turn.wait = turn.wait._replace(what=None)


def remind(turn: Turn) -> None:
    wait = turn.wait
    where = type(turn.phase), turn.cluster.attempts, turn.progress.last
    if where != wait.what:
        turn.wait = s.Wait(where, turn.now, turn.now)
    elif turn.now - wait.said_at >= _REMINDER_SECONDS:
        turn.wait = wait._replace(said_at=turn.now)
        turn.emit(Say(f"Waiting {span(turn.now - wait.since)} so far for {_awaited(turn)}"))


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
