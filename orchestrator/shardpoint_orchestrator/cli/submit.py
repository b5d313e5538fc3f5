"""`shardpoint submit`: a config and its folder as a Ray job."""

import asyncio
import contextlib
import json
import logging
import os
import re
import shlex
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from shardpoint.errors import ShardpointError, UsageError
from shardpoint.stores.urls import local_path
from shardpoint_orchestrator import output
from shardpoint_orchestrator.cli.upload import stage
from shardpoint_orchestrator.config.file import ConfigFile
from shardpoint_orchestrator.config.secrets import redactor
from shardpoint_orchestrator.runtime import preflight

logger = logging.getLogger("shardpoint")

_OVERRIDES = "shardpoint-overrides.json"
_STOP_SECONDS = 600  # between `ray job stop` and its kill; Ray's own 3 s would cut a save short
_UNREACHABLE_SECONDS = 600


def submit_job(path: Path, overrides: list[str], address: str, wait: bool) -> int:
    file = ConfigFile.read(path, overrides)
    values = file.check_unexpanded()
    preflight.refuse_shadowing(file.folder)
    url = values["checkpoint"]["url"]
    if (
        not re.match(r"(\w+://)?\$\{", url)
        and local_path(url)
        and not url.removeprefix("file://").startswith(("/", "~"))
    ):
        raise UsageError(f"{file.origin(('checkpoint', 'url'))}: {preflight.RELATIVE_IN_JOB}")
    if not address.startswith(("http://", "https://")):
        raise UsageError("--address is the URL of Ray's dashboard, such as http://head:8265")
    job = {key: [value] if isinstance(value, str) else value for key, value in values.get("job", {}).items()}
    with tempfile.TemporaryDirectory(prefix="shardpoint-job-") as staged:
        module = file.folder / f"{values['train'].partition(':')[0].replace('.', '/')}.py"
        needed = [file.path.absolute(), *([module] if module.is_file() else [])]
        stage(file.folder, needed, job.get("excludes", []), job.get("includes", []), Path(staged))
        # The job record shows the command and the runtime environment to anyone, so the rest travels in files.
        Path(staged, _OVERRIDES).write_text(json.dumps(overrides))
        command = shlex.join(["shardpoint", "run", f"./{path.name}", "--set-from", _OVERRIDES])
        environment = {"working_dir": staged, "env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(_STOP_SECONDS)}}
        client, job_id = _send(address, command, {**environment, **({"pip": job["pip"]} if job.get("pip") else {})})
    logger.info(
        "Submitted job %s. To stop it with its state saved: ray job stop --address %s %s", job_id, address, job_id
    )
    return _follow(client, job_id) if wait else 0


def _send(address: str, command: str, environment: dict[str, Any]) -> tuple[Any, str]:
    from ray.job_submission import JobSubmissionClient

    for name in ("ray", "ray.dashboard.modules.dashboard_sdk", "ray.dashboard.modules.job.sdk"):
        logging.getLogger(name).setLevel(logging.ERROR)
    for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):  # Ray would let these win over --address
        os.environ.pop(name, None)
    try:
        client = JobSubmissionClient(address)
        return client, client.submit_job(entrypoint=command, runtime_env=environment)
    except Exception as error:
        is_auth = "auth" in f"{type(error)} {error}".lower()
        hint = " Give the cluster's token in RAY_AUTH_TOKEN or ~/.ray/auth_token" if is_auth else ""
        raise ShardpointError(f"cannot submit to {address}: {error}{hint}") from error


class _Log:
    """Each connection starts from the beginning, and only what is new is shown."""

    def __init__(self) -> None:
        self._shown = 0

    def show(self, text: str, position: int) -> int:
        sys.stdout.write(redactor.text(text[max(self._shown - position, 0) :]))
        sys.stdout.flush()
        self._shown = max(self._shown, position + len(text))
        return position + len(text)

    async def tail(self, client: Any, job_id: str) -> None:
        position = 0
        async for text in client.tail_job_logs(job_id):
            position = self.show(text, position)


def _follow(client: Any, job_id: str) -> int:
    log, heard = _Log(), time.monotonic()
    while True:
        with contextlib.suppress(Exception):  # the job's status, not the stream, says whether it has ended
            asyncio.run(log.tail(client, job_id))
        try:
            info = client.get_job_info(job_id)
            if info.status.is_terminal():
                log.show(client.get_job_logs(job_id), 0)
                return _exit_code(info)
            heard = time.monotonic()
        except Exception as error:
            if time.monotonic() - heard > _UNREACHABLE_SECONDS:
                raise ShardpointError(f"lost touch with job {job_id}, which may still be running: {error}") from error
        time.sleep(1)


def _exit_code(info: Any) -> int:
    if info.status == "SUCCEEDED":
        return 0
    if info.status == "STOPPED":
        return 75
    if not info.driver_exit_code:
        output.complain(f"error: the job failed: {info.message}")
    return info.driver_exit_code if 0 < (info.driver_exit_code or 0) < 256 else 1
