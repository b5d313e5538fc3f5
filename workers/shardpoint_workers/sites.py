"""Where a reservation is, and showing its worker the accelerators that Ray has reserved for it and no others."""

import os
import socket
from typing import NamedTuple

import ray

_TPU_VARIABLES = ("TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES", "TPU_CHIPS_PER_HOST_BOUNDS", "TPU_HOST_BOUNDS")

Environment = dict[str, str | None]  # None for a variable that must not be set


class Site(NamedTuple):
    node: str
    host: str
    accelerators: Environment


def own_site() -> Site:
    """Runs as a task that asks for all of a reservation, for which Ray sets the variables that suit those chips.

    The reservation keeps the same chips after the task has ended.
    """
    context = ray.get_runtime_context()
    ids, host = context.get_accelerator_ids(), f"{socket.gethostname()} ({ray.util.get_node_ip_address()})"
    of_tpus = {name: os.environ.get(name) for name in _TPU_VARIABLES} if ids.get("TPU") else {}
    return Site(
        context.get_node_id(), host, {"CUDA_VISIBLE_DEVICES": ",".join(map(str, ids.get("GPU", []))), **of_tpus}
    )


def adopt(environment: Environment) -> None:
    for name, value in environment.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
