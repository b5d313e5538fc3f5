"""Noticing that an attempt has failed, and deciding whether another follows, and when."""

from collections.abc import Collection
from dataclasses import replace

from shardpoint.errors import (
    ConfigKeyError,
    DivergedError,
    NotFiniteError,
    ShardpointError,
    StorageError,
    TrainingError,
)
from shardpoint.protocol.messages import Average, Failed, Standing
from shardpoint_orchestrator.machine import phases
from shardpoint_orchestrator.machine import state as s
from shardpoint_orchestrator.machine.commands import Recovering, Restarting, Setback
from shardpoint_orchestrator.machine.rules import placing, progress, snapshots, survivors, workers
from shardpoint_orchestrator.machine.turn import Turn, span

_SILENCE_SECONDS = 3.0  # after which a worker counts as frozen, once its peers have failed or its upload is overdue
_BLAME_SECONDS = 1.5  # for the true cause to show, after a worker has reported a failed collective
_MAX_BACKOFF_SECONDS = 60.0
_MOST_IN_PLACE = 3  # failures with no progress, after which the survivors may be the cause

_ERRORS = {"failure": ShardpointError, "retry": TrainingError, "rollback": NotFiniteError}
_UNFINISHED = {
    s.Starting: "the workers have not reached run.track",
    s.Restoring: "the restore has not ended",
    s.FirstStep: "the first step has not ended",
    s.AfterLoop: "the code after the loop has neither ended, computed nor printed",
}


def start_over(turn: Turn, pause: float = 0.0) -> None:
    """Ends the workers. Others follow, unless a signal has come."""
    workers.end(turn)
    phases.become_placing(turn, pause)


def regroup(turn: Turn, gone: Collection[int] = (), pause: float = 0.0) -> None:
    """Ends the attempt. The workers that can, go on in the next."""
    if turn.wanted.is_interrupted:
        start_over(turn)
        return
    survivors.halt(turn, gone)
    phases.become_placing(turn, pause)


def fall_back(turn: Turn, reason: str) -> None:
    """Restarts workers that could not join each other. That is no failure of the run's, and does not count as one."""
    turn.emit(Restarting(reason))
    start_over(turn)


def differ(turn: Turn, error: ShardpointError) -> None:
    """Ends the run because its workers differ, unless that may come of a regroup."""
    if not restarts_instead(turn, error):
        phases.become_failing(turn, error)


def restarts_instead(turn: Turn, error: ShardpointError) -> bool:
    if turn.group is None or isinstance(turn.phase, s.Stopping):
        return False
    if turn.is_regrouping:
        fall_back(turn, f"the regroup failed: {error}")
    elif progress.may_have_drifted(turn):
        advice = "Survivors keep Python values that start afresh in a newcomer, such as the count of `enumerate`"
        turn.warn(f"{error}\n{advice}. Use run.step, or track them")
        fall_back(turn, "survivors and newcomers differ")
    return turn.group is None


def lose(
    turn: Turn, cause: str, rank: int | None = None, kind: Setback = "failure", details: str = "", is_gone: bool = False
) -> None:
    """Recovers from a failure that new workers may not meet. `rank` is the worker to blame, if one is.

    `details` follow the cause wherever there is room for a traceback. A worker that `is_gone` is not asked to halt.
    """
    gone = [rank] if is_gone and rank is not None else []
    group = turn.running
    if isinstance(turn.phase, s.Stopping):
        workers.end(turn)
        return
    if turn.loops.has_left:  # their state was safe, and their attempt was about to end
        regroup(turn, gone)
        return
    restarts = progress.count_restart(turn)
    if turn.wanted.is_interrupted:
        turn.warn(cause + details)
        start_over(turn)
    elif restarts > turn.policy.max_restarts:
        after = f" after step {turn.progress.last}" if turn.progress.furthest >= 0 else ""
        workers.end(turn)
        phases.become_failing(
            turn, _ERRORS[kind](f"giving up{after}, after {restarts - 1} restarts with no progress: {cause}{details}")
        )
    else:
        turn.emit(Recovering(cause, turn.progress.last, kind, details))
        doublings = restarts - (1 if kind == "retry" else 2)  # what was flaky needs a moment even the first time
        pause = min(2.0 ** min(doublings, 10), _MAX_BACKOFF_SECONDS) if doublings >= 0 and kind != "rollback" else 0.0
        if pause and restarts > 1:
            turn.warn(f"that is {restarts} failures with no progress, so the next start waits {pause:.0f} s")
        if rank is not None:
            placing.count_failure(turn, group.reservations[rank])
        if restarts > _MOST_IN_PLACE and kind != "rollback":
            start_over(turn, pause)
        else:
            regroup(turn, gone, pause)


def require_snapshot(turn: Turn) -> None:
    """Workers cannot go on with their start if the snapshot that it is from has lost a part."""
    chosen = turn.snapshots.kept[-1:] if turn.snapshots.has_chosen and not turn.snapshots.listing else ()
    if (
        chosen
        and turn.group
        and isinstance(turn.phase, s.Starting | s.Restoring)
        and not snapshots.is_held(turn, *chosen)
    ):
        lose(turn, f"a process that held a part of the snapshot of step {chosen[0].moment.step} was lost")


def reported(turn: Turn, rank: int, failed: Failed) -> None:
    if isinstance(turn.phase, s.Stopping):
        return
    if not failed.is_waiting:  # a newcomer whose collective has failed is replaced, like one that has died
        is_newcomer = failed.may_be_a_peer and turn.running.standings[rank] is None
        workers.stands(turn, [rank], None if is_newcomer else _raised(turn, rank))
    if failed.retry:
        lose(turn, f"{turn.name(rank)} raised {failed.retry}", kind="retry", details=f"\n{failed.error}")
    elif failed.may_be_a_peer:
        if turn.suspicion is None or (turn.suspicion.failed.is_passing and not failed.is_passing):
            turn.suspicion = s.Suspicion(turn.now, rank, failed)
    elif isinstance(failed.error, StorageError) and turn.progress.furthest >= 0:
        lose(turn, f"{turn.name(rank)}: {failed.error}", rank)
    else:
        _blame(turn, rank, failed)


def _raised(turn: Turn, rank: int) -> Standing:
    before = turn.running.standings[rank] or Standing()
    return replace(before, obstacle=before.obstacle or f"the function of {turn.name(rank)} has raised an exception")


def _blame(turn: Turn, rank: int, failed: Failed) -> None:
    error = failed.error
    if failed.is_joining or turn.is_regrouping:
        fall_back(turn, str(error).rpartition("\n")[2])
        return
    if isinstance(error, DivergedError) and restarts_instead(turn, error):
        return
    phases.become_failing(
        turn,
        error if isinstance(error, ConfigKeyError) else error.reworded(f"{turn.name(rank)}: {error}"),
        failed.snapshot,
    )


def watch(turn: Turn) -> None:
    """Enforces the deadlines of the phases in which workers run."""
    phase, group, limit = turn.phase, turn.group, turn.policy.hang_timeout
    if group is None or isinstance(phase, s.Stopping):
        return
    heard = min(group.heard)
    silence, suspicion = turn.now - heard, turn.suspicion
    if isinstance(phase, s.Starting) and not all(group.sequences):  # a process that is still importing says nothing
        silence = 0.0
    save = turn.saves.current
    is_missed = isinstance(save, s.Uploading) and save.save.attempt == group.attempt and turn.now > save.deadline
    if suspicion and turn.routes.is_checking:  # the cause may lie between two hosts, and the check has a deadline
        return
    if silence > limit or ((suspicion or is_missed) and silence > _SILENCE_SECONDS):
        silent = group.heard.index(heard)
        lose(turn, f"{turn.name(silent)} has not answered for {silence:.0f} s", silent, is_gone=True)
    elif suspicion and turn.now - suspicion.since > _BLAME_SECONDS and silence < _BLAME_SECONDS:
        if suspicion.failed.is_passing and not turn.is_regrouping:
            lose(
                turn,
                f"{turn.name(suspicion.rank)} lost touch with the others",
                details=f", as {suspicion.failed.error}",
            )
        else:
            _blame(turn, suspicion.rank, suspicion.failed)
    elif turn.offers.due is not None and turn.now > turn.offers.due and None in turn.offers.made:
        late = turn.offers.made.index(None)
        lose(turn, f"{turn.name(late)} has not joined a save within {span(turn.policy.start_limit)}", late)
    elif turn.now > phase.deadline:
        _time_out(turn)
    elif _wait_for_each_other(turn):
        waiting = [rank for rank, request in enumerate(group.requests) if request]
        restarts_instead(
            turn, DivergedError(f"the other workers stand still, and do not come to {turn.names(waiting)}")
        )


def _wait_for_each_other(turn: Turn) -> bool:
    """Tells whether, after a regroup, some workers wait at the coordinator while all others have long been idle."""
    requests, still = (
        turn.running.requests,
        turn.now - max(turn.wait.since, turn.loops.worked_at, turn.running.asked_at),
    )
    is_split = any(isinstance(request, Average) for request in requests) and None in requests
    is_training = isinstance(turn.phase, s.Training) and not turn.is_saving
    return turn.progress.is_mixed and is_training and is_split and still > turn.regroup_limit


def _time_out(turn: Turn) -> None:
    phase, group = turn.phase, turn.running
    if turn.is_regrouping:
        fall_back(turn, f"the regroup has passed its deadline of {span(turn.start_limit)}")
        return
    if isinstance(phase, s.Training):
        behind = [rank for rank, step in enumerate(turn.loops.steps) if step == min(turn.loops.steps)]
        what = f"step {min(turn.loops.steps) + 1} has taken longer than recovery.hang_timeout"
        what += f" ({span(turn.policy.hang_timeout)})"
    else:
        behind = [rank for rank, request in enumerate(group.requests) if request is None]
        what = f"{_UNFINISHED[type(phase)]} within {span(turn.policy.start_limit)}"
        what += " (the longer of recovery.hang_timeout and workers.start_timeout)"
    where = f" for {turn.names(behind)}" if behind else ""
    if turn.progress.is_mixed:  # they may be waiting for each other in different places
        survivors.rule_out(turn, "a step has hung since the last regroup")
    found = f". {turn.wait.verdict}" if turn.wait.verdict else ""
    lose(turn, what + where + found, behind[0] if len(behind) == 1 else None)
