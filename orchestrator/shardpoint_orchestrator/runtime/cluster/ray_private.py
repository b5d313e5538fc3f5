"""All of Ray's private API that Shardpoint uses. A test fails when a release moves it."""

import json

import ray
from ray._private import ray_constants, worker
from ray._private.state import state
from ray.autoscaler.v2.sdk import get_cluster_status
from ray.experimental.internal_kv import _internal_kv_get


def silence_worker_deaths() -> None:
    """Ray tells the driver at length of each worker that dies, whatever log_to_driver says. We say it in a line."""
    assert callable(worker.print_to_stdstream)
    worker.print_to_stdstream = lambda *args, **kwargs: None


def is_driver() -> bool:
    return bool(worker.global_worker.mode == ray.SCRIPT_MODE)


def draining_nodes() -> set[str]:
    return set(state.get_draining_nodes())


def can_grow() -> bool:
    """Tells whether nodes are on their way, or something such as KubeRay manages them. Ray does not tell its limits."""
    status = get_cluster_status(ray.get_runtime_context().gcs_address)
    is_managed = any(node.instance_id for node in (*status.active_nodes, *status.idle_nodes))
    # The older autoscaler reports only here.
    older = json.loads(_internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS) or "{}").get("autoscaler_report") or {}
    is_launching = status.pending_launches or status.pending_nodes or status.failed_launches
    return bool(is_managed or is_launching or older.get("pending_launches") or older.get("pending_nodes"))
