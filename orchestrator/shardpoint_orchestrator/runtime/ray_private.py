"""All of Ray's private API that Shardpoint uses. A test fails when a release moves it."""

from ray._private import worker
from ray._private.state import state


def hush() -> None:
    """Ray tells the driver at length of each worker that dies, whatever log_to_driver says. We say it in a line."""
    assert callable(worker.print_to_stdstream)
    worker.print_to_stdstream = lambda *args, **kwargs: None


def draining_nodes() -> set[str]:
    return set(state.get_draining_nodes())


def can_grow() -> bool:
    """Whether an autoscaler may add nodes."""
    groups = state.get_cluster_config()
    return groups is not None and any(group.max_count != 0 for group in groups.node_group_configs)
