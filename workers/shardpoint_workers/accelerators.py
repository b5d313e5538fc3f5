"""Showing a worker the accelerators that Ray has given to its keeper, and no others."""

import os

import ray

_TPU_VARIABLES = ("TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES", "TPU_CHIPS_PER_HOST_BOUNDS", "TPU_HOST_BOUNDS")

Environment = dict[str, str | None]  # None for a variable that must not be set


def own_environment() -> Environment:
    """Runs in the keeper, where Ray has set the variables that suit its share of the host's chips."""
    ids = ray.get_runtime_context().get_accelerator_ids()
    of_tpus = {name: os.environ.get(name) for name in _TPU_VARIABLES} if ids.get("TPU") else {}
    return {"CUDA_VISIBLE_DEVICES": ",".join(map(str, ids.get("GPU", []))), **of_tpus}


def adopt(environment: Environment) -> None:
    for name, value in environment.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
