"""The actor that runs the training function. Until it is given an assignment it is a standby."""

import gc
import importlib
import os
import sys
import threading
import time
from pathlib import Path

import ray
from ray.actor import ActorHandle

from shardpoint.protocol.messages import PartWanted
from shardpoint.protocol.worker import PartAnswer, is_in_job_copy
from shardpoint_workers import frames, sites
from shardpoint_workers.capture import Output, capture_output
from shardpoint_workers.environment import Forwarded
from shardpoint_workers.host import Host
from shardpoint_workers.job_files import JobFiles
from shardpoint_workers.messages import Assignment, Introduction, Keepers, Program, Readiness, Role
from shardpoint_workers.output import forward_output
from shardpoint_workers.snapshots import limits
from shardpoint_workers.sources import Sources

TRAINING = "shardpoint_workers.training"  # it imports TensorFlow, which the coordinator must not
_OVERTAKING_SECONDS = 60.0  # by which one call may come before another that was sent earlier
_PREPARING_SECONDS = 600.0  # after which a run that could grow stops waiting for a standby to get ready


class Worker:
    def __init__(self, environment: Forwarded, preload: list[str]) -> None:
        self._born_at = time.monotonic()
        environment.adopt()
        # Or XLA would compile a part of a step only for shapes that it has seen twice, and so not on all workers.
        os.environ["TF_XLA_FLAGS"] = f"--tf_xla_enable_lazy_compilation=false {os.environ.get('TF_XLA_FLAGS', '')}"
        self._host = host = Host()
        gc.disable()  # importing makes no garbage, and collecting is a fifth of its time
        with host.imports.timed():
            for module in preload:
                importlib.import_module(module)
        gc.freeze()
        gc.set_threshold(50_000)  # tracing a step makes millions of objects that live on
        gc.enable()
        self._lines, self._lock = host.lines, threading.Lock()
        self._sources = Sources(lambda message: host.lines.current.send(message))
        self._has_thread = False
        self._output: Output | None = None

    def prepare(
        self, program: Program, environment: sites.Environment, role: Role | None, keeper: ActorHandle
    ) -> Readiness:
        """Imports the training module, and with a role runs its function. It returns when that has come to a stop."""
        host = self._host
        obstacle = _obstacle(role, keeper) if role else None
        if TRAINING in sys.modules and self._begin(program, environment, True, None if obstacle else role):
            host.is_idle.wait(_PREPARING_SECONDS)
        has_failed = host.has_failed_ahead and host.role is not None
        return Readiness(obstacle or host.where, time.monotonic() - self._born_at, limits.resident(), has_failed)

    def introduce(self, program: Program, role: Role) -> Introduction:
        """It raises if a new process would do better."""
        with self._lock:
            expected, self._program = self._host.role, program
            if self._host.has_failed_ahead or not self._sources.take(program.code):
                raise ImportError("this standby has imported other code than the workers before it, or that failed")
            if expected and not (role.settings.resumes and role.seat == expected.seat and self._host.fits(role)):
                raise ValueError("this standby has begun the function for another place")
            self._host.is_taken, self._output = True, self._output or capture_output()
        return Introduction(self._host.address, os.getpid(), expected is not None, self._output)

    def start(self, assignment: Assignment) -> None:
        self._host.assign(assignment)
        self._begin(self._program, assignment.accelerators, False, None)

    def _begin(self, program: Program, environment: sites.Environment, is_ahead: bool, role: Role | None) -> bool:
        """One thread imports the module and runs the function, since Keras keeps its settings by thread."""
        with self._lock:
            if is_first := not (self._has_thread or (is_ahead and self._host.is_taken)):
                self._has_thread, self._host.role, self._output = True, role, self._output or capture_output()
                if os.path.isdir(program.directory):  # or relative paths would lead to wherever Ray was started
                    os.chdir(program.directory)
                self._host.files = JobFiles(Path.cwd()) if is_in_job_copy(os.getcwd()) else None
                self._sources.take(program.code)
                self._sources.install()
                sites.adopt(environment)
                threading.Thread(
                    target=self._train, args=(program, is_ahead), name="shardpoint-train", daemon=True
                ).start()
            return is_first

    def collect(self, attempt: int) -> tuple[int, tuple[object, ...]]:
        return self._lines.of(attempt).collect()

    def deliver(self, attempt: int, sequence: int, message: object) -> None:
        self._lines.of(attempt).deliver(sequence, message)

    def part(self, wanted: PartWanted) -> PartAnswer:
        """It never waits, or the other workers could take up all of this actor's threads."""
        return answer(wanted) if (answer := self._lines.current.answer) else None

    def stacks(self) -> list[frames.Stack]:
        return frames.of_threads(self._program.function)

    def rows(self, line: object, rank: int, is_closing: bool) -> list[object]:
        return self._lines.current.feed.answer(line, rank, is_closing)

    def change_keepers(self, attempt: int, keepers: Keepers) -> None:
        line = self._lines.of(attempt)
        if line.has_opened.wait(_OVERTAKING_SECONDS) and (memory := line.memory):
            memory.change_keepers(keepers)

    def _train(self, program: Program, is_ahead: bool) -> None:
        host = self._host
        forward_output(lambda: host.lines.current)
        if not is_ahead:
            host.line("")  # the TPU library takes its chips when it is loaded
        with host.imports.timed():
            entry = importlib.import_module(TRAINING).Entry(program, host)
        entry.run(is_ahead)


def _obstacle(role: Role, keeper: ActorHandle) -> str | None:
    """Says why a standby must not begin the function. `keeper` is None if no worker runs in its reservation."""
    workers = role.settings.config.workers
    if keeper is None:
        return None
    if workers.gpus or workers.tpus:
        return "the function begins, as it would take memory on the worker's accelerators"
    try:
        limits.require_room(ray.get(keeper.peak_of_workers.remote()))
    except (OSError, ray.exceptions.RayError):
        return "the function begins, as the node has no room for a second copy of what its workers hold"
    return None
