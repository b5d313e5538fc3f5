"""Joining the Ray cluster in RAY_ADDRESS, or starting a private one."""

import contextlib
import logging
import math
import os
import secrets
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator

from shardpoint.errors import ShardpointError
from shardpoint.protocol.config import Workers
from shardpoint_workers.environment import is_terraforms


def is_private() -> bool:
    return os.environ.get("RAY_ADDRESS", "local") in ("", "local")


def hashing() -> dict[str, str]:
    """Gives the variable that makes a set of strings come in the same order in every worker."""
    return {"PYTHONHASHSEED": given if (given := os.environ.get("PYTHONHASHSEED", "")).isdecimal() else "0"}


@contextlib.contextmanager
def connected(workers: Workers) -> Iterator[None]:
    """Ray reads some of its environment on import, so it must not have been imported before this."""
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # or a thread's call after the end would start a cluster
    os.environ.setdefault("RAY_IGNORE_UNHANDLED_ERRORS", "1")  # of calls to actors that have just been killed
    with contextlib.ExitStack() as stack:
        started = stack.enter_context(_private(math.ceil(workers.cpus * workers.count.max))) if is_private() else None
        import ray

        from shardpoint_orchestrator.runtime.cluster import ray_private

        ray_private.silence_worker_deaths()
        address = next(started) if started else os.environ["RAY_ADDRESS"]
        try:
            with warnings.catch_warnings(action="ignore"):
                ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
        except Exception as error:
            raise ShardpointError(f"cannot join the Ray cluster at {address}: {error}") from error
        stack.callback(ray.shutdown)
        yield


@contextlib.contextmanager
def _private(cpus: int) -> Iterator[Iterator[str]]:
    """Gives an iterator whose first item is the address, so that the caller can import Ray meanwhile."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # listen on loopback alone
    if os.environ.get("RAY_AUTH_MODE", "token") == "token":
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    command = [sys.executable, "-P", "-m", "shardpoint_orchestrator.runtime.cluster.private_cluster", str(cpus)]
    environment = {name: value for name, value in os.environ.items() if not is_terraforms(name)} | hashing()
    pipe = subprocess.PIPE
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=errors, text=True, start_new_session=True, env=environment
        ) as process,
    ):

        def address() -> Iterator[str]:
            assert process.stdout is not None
            line = process.stdout.readline().strip()
            if not line:
                errors.seek(0)
                raise ShardpointError(f"Ray did not start:\n{errors.read()[-2000:]}")
            yield line

        yield address()
