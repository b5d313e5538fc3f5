"""What people ask of a live run: to stop, or to save now."""

from shardpoint.protocol.messages import Moment
from shardpoint_orchestrator.machine.commands import Answered, Say
from shardpoint_orchestrator.machine.state import Stopping
from shardpoint_orchestrator.machine.turn import Turn


def stop(turn: Turn, reason: str | None) -> None:
    if not isinstance(turn.state.phase, Stopping):
        more = f", as {reason}" if reason else ". Ctrl-C again leaves at once"
        turn.emit(Say(f"Saving before leaving{more}", once=True))
    turn.set(is_interrupted=True)


def save(turn: Turn, name: str) -> None:
    turn.set(asked=(*turn.state.asked, (name, turn.state.last)))


def save_before_head_is_missed(turn: Turn) -> None:
    """Workers go on without the head, until Ray ends every process at once."""
    text = "the cluster's head has not answered for a while. Saving, as Ray ends the run if it stays away for a minute"
    turn.warn(text, once=True)
    state = turn.state
    if state.trained and state.last and (state.owed is None or state.holds(state.owed)):
        turn.set(owed=Moment(state.last))


def advance(turn: Turn) -> None:
    """A request needs a checkpoint of the step that was done when it came, or of one that the run went back to."""
    state = turn.state
    if not state.asked or not state.trained:
        return
    asked = tuple((name, min(step, state.last)) for name, step in state.asked)
    waiting = tuple(one for one in asked if not state.holds(Moment(one[1])))
    for name, _ in (one for one in asked if one not in waiting):
        assert state.head.moment is not None
        turn.emit(Answered(name, state.head.moment.step))
    owed = state.owed
    if waiting and (owed is None or state.holds(owed)):
        owed = Moment(waiting[0][1])
    if (waiting, owed) != (state.asked, state.owed):
        turn.set(asked=waiting, owed=owed)
