"""The actor that runs the training function. Until it is given an assignment it is a warm standby."""

import contextlib
import dataclasses
import functools
import gc
import importlib
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, cast

import ray
from ray import ObjectRef
from ray.actor import ActorHandle

from shardpoint.protocol.messages import NotFinite, PartWanted, Request
from shardpoint.protocol.worker import PartAnswer, is_in_job_copy
from shardpoint.runs.reader import Files
from shardpoint.stores.store import open_store
from shardpoint_workers import sites
from shardpoint_workers.environment import Forwarded
from shardpoint_workers.imports import Imports
from shardpoint_workers.job_files import JobFiles
from shardpoint_workers.mailbox import Mailbox
from shardpoint_workers.messages import Assignment, InMemory, Keepers, Program
from shardpoint_workers.network.ports import ReservedPort
from shardpoint_workers.output import flush_output, forward_output
from shardpoint_workers.ray_data.feed import Feed
from shardpoint_workers.snapshots.memory import SharedMemory, SnapshotFiles
from shardpoint_workers.sources import Sources

TRAINING = "shardpoint_workers.training"  # it imports TensorFlow, which the coordinator must not
_PREPARING_SECONDS = 120.0  # after which a run that could grow stops waiting for a standby's import


class _Peers(Mailbox):
    rank = 0
    memory: SharedMemory | None = None
    files: JobFiles | None = None
    workers: ObjectRef = None
    answer: Callable[[PartWanted], PartAnswer] | None = None

    def __init__(self) -> None:
        super().__init__()
        self.feed = Feed(lambda: self._actors)

    @functools.cached_property
    def _actors(self) -> list[ActorHandle]:
        return list(ray.get(self.workers))

    def fetch(self, rank: int, wanted: PartWanted) -> PartAnswer:
        with contextlib.suppress(ray.exceptions.RayActorError):  # the coordinator then ends this worker too
            return cast(PartAnswer, ray.get(self._actors[rank].part.remote(wanted)))
        return None

    def answer_with(self, answer: Callable[[PartWanted], PartAnswer]) -> None:
        self.answer = answer

    def ask(self, request: Request) -> Any:
        flush_output()
        if isinstance(request, NotFinite) and self.memory:
            request = dataclasses.replace(request, snapshot=self.memory.newest)
        return super().ask(request)

    def keep_files(self, is_last: bool = False) -> None:
        if self.files:
            self.files.keep(is_last)

    def buffers(self) -> list[Any]:
        return self.memory.buffers if self.memory else []

    def open_snapshot(self, source: InMemory) -> Files:
        return SnapshotFiles(source)


class Worker:
    def __init__(self, environment: Forwarded, preload: list[str]) -> None:
        environment.adopt()
        # Or XLA would compile a part of a step only for shapes that it has seen twice, and so not on all workers.
        os.environ["TF_XLA_FLAGS"] = f"--tf_xla_enable_lazy_compilation=false {os.environ.get('TF_XLA_FLAGS', '')}"
        self._peers, self._imports = _Peers(), Imports()
        gc.disable()  # importing makes no garbage, and collecting is a fifth of its time
        with self._imports.timed():
            for module in preload:
                importlib.import_module(module)
        gc.freeze()
        gc.set_threshold(50_000)  # tracing a step makes millions of objects that live on
        gc.enable()
        self._sources = Sources(self._peers.send)
        self._port, self._lock = ReservedPort(), threading.Lock()
        self._assignment = Future[Assignment]()
        self._started, self._is_idle = threading.Event(), threading.Event()
        self._has_thread = self._has_failed_ahead = False

    def prepare(self, program: Program, environment: sites.Environment) -> None:
        """Imports the training module. It returns when that has ended or paused, or has taken very long."""
        if TRAINING in sys.modules and self._begin(program, environment, is_ahead=True):
            self._is_idle.wait(_PREPARING_SECONDS)

    def introduce(self, program: Program) -> tuple[str, int]:
        """Gives an address for TensorFlow's server, and the process id. It raises if a new process would do better."""
        if self._has_failed_ahead or not self._sources.take(program.code):
            raise ImportError("this standby has imported other code than the workers before it, or that failed")
        self._program = program
        host = ray.util.get_node_ip_address()
        return f"[{host}]:{self._port.number}" if ":" in host else f"{host}:{self._port.number}", os.getpid()

    def start(self, assignment: Assignment) -> None:
        self._peers.rank, self._peers.workers = assignment.rank, assignment.workers
        config = assignment.settings.config
        self._peers.memory = SharedMemory(assignment, self._peers) if config.recovery.takes_snapshots else None
        self._port.admit_server()
        self._started.set()
        self._assignment.set_result(assignment)
        self._begin(self._program, assignment.accelerators, is_ahead=False)

    def _begin(self, program: Program, environment: sites.Environment, is_ahead: bool) -> bool:
        """One thread imports the module and runs the function, since Keras keeps its settings by thread."""
        with self._lock:
            if is_first := not self._has_thread:
                self._has_thread = True
                if os.path.isdir(program.directory):  # or relative paths would lead to wherever Ray was started
                    os.chdir(program.directory)
                self._peers.files = JobFiles(Path.cwd()) if is_in_job_copy(os.getcwd()) else None
                self._sources.take(program.code)
                self._sources.install()
                sites.adopt(environment)
                threading.Thread(
                    target=self._train, args=(program, is_ahead), name="shardpoint-train", daemon=True
                ).start()
            return is_first

    def collect(self) -> tuple[int, tuple[object, ...]]:
        return self._peers.collect()

    def deliver(self, sequence: int, message: object) -> None:
        self._peers.deliver(sequence, message)

    def part(self, wanted: PartWanted) -> PartAnswer:
        """It never waits, or the other workers could take up all of this actor's threads."""
        return self._peers.answer(wanted) if self._peers.answer else None

    def rows(self, line: object, rank: int, is_closing: bool) -> list[object]:
        return self._peers.feed.answer(line, rank, is_closing)

    def change_keepers(self, keepers: Keepers) -> None:
        self._started.wait()
        if self._peers.memory:
            self._peers.memory.change_keepers(keepers)

    def _wait_for_assignment(self) -> Assignment:
        if not self._assignment.done():
            self._is_idle.set()
        assignment = self._assignment.result()
        if assignment.settings.config.workers.gpus or assignment.settings.config.workers.tpus:
            _outlast_earlier_workers(assignment)
        if self._peers.files:
            checkpoint = assignment.settings.config.checkpoint
            self._peers.files.fetch(open_store(checkpoint.url, checkpoint.storage_options))
        return assignment

    def _train(self, program: Program, is_ahead: bool) -> None:
        forward_output(self._peers)
        if not is_ahead:
            self._wait_for_assignment()  # the TPU library takes its chips when it is loaded
        with self._imports.timed():
            entry = importlib.import_module(TRAINING).Entry(program, self._wait_for_assignment, self._imports)
        self._has_failed_ahead = is_ahead and not entry.import_ahead()
        failed, memory = entry.train(self._peers), self._peers.memory
        flush_output()
        self._peers.send(dataclasses.replace(failed, snapshot=memory.newest if memory else None))


def _outlast_earlier_workers(assignment: Assignment) -> None:
    """The coordinator's deadline for a start bounds this wait."""
    with contextlib.suppress(ray.exceptions.RayError):  # a keeper that has died took its workers' ids along
        while not ray.get(assignment.keepers.own.have_exited.remote()):
            time.sleep(0.05)
