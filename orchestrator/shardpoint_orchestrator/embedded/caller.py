"""`shardpoint.launch`.

The coordinator gets a process of its own. It takes over signals, sets environment variables and joins Ray as a driver,
and a notebook or a Ray task must be able to go on afterwards as it was.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any, Literal

from shardpoint.errors import ShardpointError, UsageError
from shardpoint.runs.reading import CheckpointInfo
from shardpoint_orchestrator.config.file import ConfigFile, SentFunction
from shardpoint_orchestrator.config.values import item_of
from shardpoint_orchestrator.embedded.functions import sent
from shardpoint_orchestrator.runtime.display import OnLog

# Ray kills the children of an actor that ends, as that of a stopped Tune trial does. A grandchild has time to save.
_GO_BETWEEN = "import subprocess, sys; sys.exit(subprocess.call(sys.argv[1:], close_fds=False))"


@dataclass(frozen=True)
class LaunchResult:
    state: Literal["finished", "stopped"]
    step: int
    metrics: dict[str, float]  # the last value of each that was logged
    checkpoint: CheckpointInfo | None  # the newest, which is of `step`


def launch(
    config: str | os.PathLike[str] | Mapping[str, object],
    overrides: Mapping[str, object] | None = None,
    on_log: Callable[[int, dict[str, float]], object] | None = None,
) -> LaunchResult:
    """Trains or resumes as `shardpoint run` does, and raises a ShardpointError if the run fails.

    It joins the cluster in RAY_ADDRESS, or the one that this script has joined with `ray.init`. Otherwise it starts a
    private one. So does a call from a Ray task or a Tune trial, on that trial's node: give the trial the resources that
    its workers need, or set RAY_ADDRESS in job.env_vars.

    Args:
        config: The path of a YAML file, or a dict. For a dict, the current folder stands for the config's, and `train`
            may be the function itself. One from a notebook or a script is sent with the values that it refers to.
        overrides: Values by dotted key, such as "params.rate".
        on_log: Called on this thread with the step and its metrics, for each step that logs, and again for a step that
            is done again. The run does not wait for it. If it raises, or after Ctrl-C, the run saves and stops first.

    Returns:
        A result with `state` ("finished", or "stopped" after `shardpoint stop`), `step`, the last value of each of the
        `metrics`, and the newest `checkpoint`.
    """
    return run_file(_read(config, overrides or {}), on_log, (sys.stdout, sys.stderr))


def run_file(file: ConfigFile, on_log: OnLog | None, streams: tuple[IO[str], IO[str]]) -> LaunchResult:
    """The streams get what the command prints."""
    metrics: dict[str, float] = {}
    with _coordinator(file, streams) as receive:
        while not isinstance(news := receive(), LaunchResult | ShardpointError):
            metrics.update(news[1])
            if on_log:
                on_log(*news)
    if isinstance(news, ShardpointError):
        raise news
    return replace(news, metrics={**news.metrics, **metrics})


def _read(config: str | os.PathLike[str] | Mapping[str, object], overrides: Mapping[str, object]) -> ConfigFile:
    function = SentFunction()

    def with_name(values: Mapping[str, object]) -> Mapping[str, object]:
        nonlocal function
        if not callable(train := values.get("train")):
            return values
        name, function = sent(train)
        return {**values, "train": name}

    if isinstance(config, Mapping):
        file = ConfigFile(Path.cwd() / "config", item_of(with_name(config), "the config"))
    elif isinstance(config, str | os.PathLike):
        file = ConfigFile.read(Path(config).expanduser())
    else:
        raise UsageError(f"the config is a path or a dict, and not a {type(config).__name__}")
    if not isinstance(overrides, Mapping) or not all(isinstance(k, str) and all(k.split(".")) for k in overrides):
        raise UsageError('overrides map dotted keys to values, such as {"workers.count": 3}')
    function = SentFunction() if "train" in overrides else function
    for dotted, value in with_name(overrides).items():
        file.put(dotted, item_of(value, "the overrides", dotted))
    return replace(file, function=function)


def _environment() -> dict[str, str]:
    """A driver's cluster is joined. A task's is not, since tasks that wait for more resources can block each other."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    environment["PYTHONIOENCODING"] = "utf-8"
    ray = sys.modules.get("ray")
    if ray and ray.is_initialized():
        from shardpoint_orchestrator.runtime.cluster import ray_private  # which imports Ray

        if ray_private.is_driver():
            environment.setdefault("RAY_ADDRESS", ray.get_runtime_context().gcs_address)
        else:
            environment["RAY_ADDRESS"] = "local"
    return environment


@contextlib.contextmanager
def _coordinator(file: ConfigFile, targets: tuple[IO[str], IO[str]]) -> Iterator[Callable[[], Any]]:
    """Closing the line asks it to save and leave, so it also does that if this process is killed."""
    ours, theirs = socket.socketpair()
    command = [sys.executable, "-P", "-m", "shardpoint_orchestrator.embedded.coordinator", str(theirs.fileno())]
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-I", "-c", _GO_BETWEEN, *command],
            env=_environment(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    streams = zip((process.stdout, process.stderr), targets, strict=True)
    relays = [threading.Thread(target=_relay, args=pair, daemon=True) for pair in streams]
    for relay in relays:
        relay.start()
    line = Connection(ours.detach())

    def receive() -> Any:
        try:
            return line.recv()
        except (EOFError, OSError):
            raise ShardpointError(f"the coordinator has died, with exit code {process.wait()}") from None

    try:
        line.send(file)
        yield receive
        process.wait()
    finally:
        line.close()
        try:
            process.wait()
        except KeyboardInterrupt:  # a second one
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            raise
        for relay in relays:
            relay.join(5)


def _relay(source: IO[str], target: IO[str]) -> None:
    """A notebook shows what is written to sys.stdout, and not what a child writes to its own."""
    with source:
        for text in source:
            with contextlib.suppress(OSError, ValueError):
                print(text, end="", file=target, flush=True)
