"""What follows when a weight has turned NaN or infinite. No snapshot or checkpoint holds that state."""

from shardpoint.errors import NotFiniteError
from shardpoint.format.manifest import Progress
from shardpoint.protocol.messages import NotFinite
from shardpoint_orchestrator.machine import phases
from shardpoint_orchestrator.machine.commands import Recovering
from shardpoint_orchestrator.machine.rules import failures
from shardpoint_orchestrator.machine.state import Stopping
from shardpoint_orchestrator.machine.turn import Turn


def reported(turn: Turn, found: NotFinite) -> None:
    if isinstance(turn.phase, Stopping):
        return
    is_exact = found.finite_step == found.step - 1
    cause = f"{found.name} holds NaN or infinity after step {found.step}"
    cause += "" if is_exact else f", and was finite after step {max(found.finite_step, 0)}"
    turn.nan = turn.nan._replace(has_ended_attempt=True)
    if not turn.policy.rolls_back:
        advice = "That state is not saved. To skip the batch that leads to it, set recovery.on_nan to rollback"
        phases.become_failing(turn, NotFiniteError(f"{cause}. {advice}"), found.snapshot)
    elif found.has_batches:
        _roll_back(turn, found, cause, is_exact)
    else:
        failures.lose(turn, f"{cause}, and run.steps has no batch that could be skipped", kind="rollback")


def restored(turn: Turn, stored: Progress | None) -> None:
    """The first attempt takes the skips from the checkpoint. Later ones may know of more."""
    skips = tuple(stored.skips) if stored and not turn.progress.trained else turn.nan.skips
    turn.nan = turn.nan._replace(skips=skips, has_ended_attempt=False)


def _roll_back(turn: Turn, found: NotFinite, cause: str, is_exact: bool) -> None:
    """Only the batch that led to NaN is skipped, so the result does not depend on when that was noticed.

    If it is not known which that was, the steps in question are first done again, with a full check after each.
    """
    is_second_pass = is_exact and turn.nan.is_searching and found.step in turn.nan.suspects
    last = max(found.step, turn.nan.suspects.stop - 1) if found.step in turn.nan.suspects else found.step
    turn.nan = turn.nan._replace(suspects=range(found.finite_step, last + 1), is_searching=not is_exact)
    if is_exact:  # later steps will have other batches than those that were skipped for them
        turn.nan = turn.nan._replace(skips=(*(step for step in turn.nan.skips if step <= found.step), found.step))
    if is_second_pass and not turn.wanted.is_interrupted:
        turn.emit(Recovering(cause, turn.progress.last, "search"))
        failures.regroup(turn)
    else:
        failures.lose(turn, cause, kind="rollback")
