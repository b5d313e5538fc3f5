"""The one call to the store that may be open, and the head that the last reply told of."""

from shardpoint_orchestrator.machine.commands import Store, StoreRequest
from shardpoint_orchestrator.machine.events import Head
from shardpoint_orchestrator.machine.state import Call, StoreState
from shardpoint_orchestrator.machine.turn import Turn


def ask(turn: Turn, request: StoreRequest) -> float:
    """Gives the call's deadline."""
    assert turn.store.call is None
    deadline = turn.now + turn.policy.store_patience
    turn.store = turn.store._replace(call=Call(request, turn.cluster.attempts, deadline))
    turn.do(Store(request))
    return deadline


def replied(turn: Turn, head: Head) -> Call:
    call, turn.store = turn.store.call, StoreState(head)
    assert call is not None
    return call


def has_just_become_overdue(turn: Turn) -> bool:
    call = turn.store.call
    if call is None or call.is_overdue or turn.now <= call.deadline:
        return False
    turn.store = turn.store._replace(call=call._replace(is_overdue=True))
    return True
