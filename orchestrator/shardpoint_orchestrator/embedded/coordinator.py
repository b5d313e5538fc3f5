"""The process that `shardpoint.launch` starts. It sends each step's metrics, and then a state or an error."""

import contextlib
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

from shardpoint.errors import ShardpointError, plain
from shardpoint_orchestrator import output
from shardpoint_orchestrator.config.secrets import redactor, secrets_in
from shardpoint_orchestrator.runtime.lanes import in_background
from shardpoint_orchestrator.runtime.launch import launch
from shardpoint_orchestrator.runtime.signals import InterruptedRunError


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
    end: Any = "finished"
    try:
        launch(file, lambda step, metrics: sender.submit(line.send, (step, metrics)))
    except InterruptedRunError:
        end = "stopped"
    except ShardpointError as error:
        end = type(plain(error))(redactor.text(str(error)))
    sender.submit(line.send, end).exception()
    output.end(0)


if __name__ == "__main__":
    main()
