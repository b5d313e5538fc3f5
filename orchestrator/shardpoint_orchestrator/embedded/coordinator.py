"""The process that `shardpoint.launch` starts. It sends each step's metrics, and then a result or an error."""

import contextlib
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Literal

from shardpoint.errors import ShardpointError, plain
from shardpoint.format.records import as_numbers
from shardpoint.runs.reading import checkpoints
from shardpoint.stores.threads import in_background
from shardpoint_orchestrator import output
from shardpoint_orchestrator.config.file import ConfigFile
from shardpoint_orchestrator.config.secrets import redactor, secrets_in
from shardpoint_orchestrator.embedded.caller import LaunchResult
from shardpoint_orchestrator.runtime.display import OnLog
from shardpoint_orchestrator.runtime.launch import launch
from shardpoint_orchestrator.runtime.signals import InterruptedRunError


def _run(file: ConfigFile, on_log: OnLog) -> LaunchResult:
    """The head is read here, where `job.env_vars` may have given the store's keys."""
    config = file.resolve()
    store = config.checkpoint
    state: Literal["finished", "stopped"] = "finished"
    try:
        launch(file, config, on_log)
    except InterruptedRunError:
        state = "stopped"
    head = next(reversed(checkpoints(store.url, storage_options=store.storage_options)), None)
    metrics = as_numbers(head.metrics) if head else {}
    return LaunchResult(state, head.step if head else 0, metrics, head)


def main() -> None:
    line = Connection(int(sys.argv[1]))
    os.set_inheritable(line.fileno(), False)
    file = line.recv()
    output.print_log()
    redactor.learn(secrets_in(dict(os.environ)))
    sender = ThreadPoolExecutor(1)  # so that a slow caller does not hold up the run

    def stop_with_the_caller() -> None:
        with contextlib.suppress(EOFError, OSError):
            line.recv()
        os.kill(os.getpid(), signal.SIGTERM)

    in_background(stop_with_the_caller)
    end: LaunchResult | ShardpointError
    try:
        end = _run(file, lambda step, metrics: sender.submit(line.send, (step, metrics)))
    except ShardpointError as error:
        end = plain(error).reworded(redactor.text(str(error)))
    sender.submit(line.send, end).exception()
    output.end(0)


if __name__ == "__main__":
    main()
