"""What is wanted of the run: that it stops, and that certain steps become checkpoints."""

from collections.abc import Callable

from shardpoint.protocol.messages import Moment
from shardpoint_orchestrator.machine.commands import Answered, Say
from shardpoint_orchestrator.machine.state import Stopping
from shardpoint_orchestrator.machine.turn import Turn


def stop(turn: Turn, reason: str | None) -> None:
    if not isinstance(turn.phase, Stopping):
        more = f", as {reason}" if reason else ". Ctrl-C again leaves at once"
        turn.emit(Say(f"Saving before leaving{more}", once=True))
    turn.wanted = turn.wanted._replace(is_interrupted=True)


def save(turn: Turn, name: str) -> None:
    turn.wanted = turn.wanted._replace(asked=(*turn.wanted.asked, (name, turn.progress.last)))


def owe(turn: Turn, moment: Moment | None) -> None:
    if moment != turn.wanted.owed:
        turn.wanted = turn.wanted._replace(owed=moment)


def add_score(turn: Turn, step: int, score: dict[str, float]) -> None:
    turn.wanted = turn.wanted._replace(scores=(*turn.wanted.scores, (step, score)))


def keep_scores(turn: Turn, is_unsaved: Callable[[int], bool]) -> None:
    turn.wanted = turn.wanted._replace(scores=tuple(item for item in turn.wanted.scores if is_unsaved(item[0])))


def save_before_head_is_missed(turn: Turn) -> None:
    """Workers go on without the head, until Ray ends every process at once."""
    text = "the cluster's head has not answered for a while. Saving, as Ray ends the run if it stays away for a minute"
    turn.warn(text, once=True)
    if turn.progress.trained and turn.progress.last and (turn.wanted.owed is None or turn.holds(turn.wanted.owed)):
        owe(turn, Moment(turn.progress.last))


def advance(turn: Turn) -> None:
    """A request needs a checkpoint of the step that was done when it came, or of one that the run went back to."""
    if not turn.wanted.asked or not turn.progress.trained:
        return
    asked = tuple((name, min(step, turn.progress.last)) for name, step in turn.wanted.asked)
    waiting = tuple(one for one in asked if not turn.holds(Moment(one[1])))
    for name, _ in (one for one in asked if one not in waiting):
        assert turn.store.head.moment is not None
        turn.emit(Answered(name, turn.store.head.moment.step))
    owed = turn.wanted.owed
    if waiting and (owed is None or turn.holds(owed)):
        owed = Moment(waiting[0][1])
    if (waiting, owed) != (turn.wanted.asked, turn.wanted.owed):
        turn.wanted = turn.wanted._replace(asked=waiting, owed=owed)
