"""How far the run has come."""

from shardpoint_orchestrator.machine.turn import Turn


def stepped(turn: Turn, step: int) -> None:
    old = turn.progress
    restarts = 0 if step > old.furthest else old.restarts
    turn.progress = old._replace(last=step, furthest=max(step, old.furthest), restarts=restarts)


def started(turn: Turn) -> None:
    """Notes how long the workers have taken to finish their first step, if they were all new."""
    if not turn.is_regrouping:
        seconds = max(turn.progress.start_seconds, turn.now - turn.running.began)
        turn.progress = turn.progress._replace(start_seconds=seconds)


def found_snapshot(turn: Turn, step: int) -> None:
    """Workers report steps with a delay, so their snapshots may tell of later ones."""
    turn.progress = turn.progress._replace(last=max(turn.progress.last, step))


def restored(turn: Turn, step: int, is_snapshot: bool) -> None:
    old = turn.progress
    turn.progress = old._replace(trained=turn.running.attempt, last=step, is_mixed=turn.is_regrouping)
    if old.trained and is_snapshot and step > max(old.furthest, 0):  # steps whose reports never came
        turn.progress = turn.progress._replace(furthest=step, restarts=1)


def may_have_drifted(turn: Turn) -> bool:
    """Workers that differ are the program's fault, unless some have Python values from before a regroup."""
    if turn.progress.is_mixed:
        turn.progress = turn.progress._replace(has_drifted=True)
    return turn.progress.is_mixed


def count_restart(turn: Turn) -> int:
    turn.progress = turn.progress._replace(restarts=turn.progress.restarts + 1)
    return turn.progress.restarts
