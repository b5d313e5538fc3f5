"""The actor that runs the training function. Until it is given an assignment it is a warm standby."""

import contextlib
import dataclasses
import gc
import importlib
import os
import threading
import time
from typing import Any

import ray

from shardpoint.runs.reader import Files
from shardpoint.training.messages import NotFinite, Ready, Request
from shardpoint_workers import accelerators
from shardpoint_workers.environment import Forwarded
from shardpoint_workers.mailbox import Mailbox
from shardpoint_workers.memory import SharedMemory, SnapshotFiles
from shardpoint_workers.messages import Assignment, InMemory, Keepers
from shardpoint_workers.output import forward_output
from shardpoint_workers.ports import ReservedPort
from shardpoint_workers.sources import Sources

TRAINING = "shardpoint_workers.training"  # it imports TensorFlow, which the coordinator must not


class _Peers(Mailbox):
    rank = 0
    memory: SharedMemory | None = None
    sources: Sources

    def ask(self, request: Request) -> Any:
        if isinstance(request, Ready):  # the function may have imported more on its way here
            self.send(self.sources.newly_imported())
        if isinstance(request, NotFinite) and self.memory:
            request = dataclasses.replace(request, snapshot=self.memory.newest)
        return super().ask(request)

    def buffers(self) -> list[Any]:
        return self.memory.buffers if self.memory else []

    def open_snapshot(self, source: InMemory) -> Files:
        return SnapshotFiles(source)


class Worker:
    def __init__(self, environment: Forwarded, preload: list[str]) -> None:
        environment.adopt()
        gc.disable()  # importing makes no garbage, and collecting is a fifth of its time
        for module in preload:
            importlib.import_module(module)
        gc.freeze()
        gc.set_threshold(50_000)  # tracing a step makes millions of objects that live on
        gc.enable()
        self._peers, self._port = _Peers(), ReservedPort()
        self._started = threading.Event()

    def introduce(self) -> tuple[str, int]:
        """An address for TensorFlow's server, and this process's id."""
        host = ray.util.get_node_ip_address()
        return f"[{host}]:{self._port.number}" if ":" in host else f"{host}:{self._port.number}", os.getpid()

    def start(self, assignment: Assignment) -> None:
        self._peers.rank = assignment.rank
        self._peers.sources = Sources(assignment.function, assignment.settings.folder)
        self._peers.memory = SharedMemory(assignment, self._peers) if assignment.settings.snapshots else None
        self._port.admit_server()
        self._started.set()
        threading.Thread(target=self._train, args=(assignment,), name="shardpoint-train", daemon=True).start()

    def collect(self) -> tuple[int, tuple[Any, ...]]:
        return self._peers.collect()

    def deliver(self, sequence: int, message: Any) -> None:
        self._peers.deliver(sequence, message)

    def change_keepers(self, keepers: Keepers) -> None:
        self._started.wait()
        if self._peers.memory:
            self._peers.memory.change_keepers(keepers)

    def _train(self, assignment: Assignment) -> None:
        forward_output(self._peers)
        accelerators.adopt(assignment.accelerators)
        if assignment.devices.gpus or assignment.devices.tpus:
            _outlast_earlier_workers(assignment)
        training = importlib.import_module(TRAINING)
        failed, memory = training.train(assignment, self._peers, self._peers.sources), self._peers.memory
        self._peers.send(dataclasses.replace(failed, snapshot=memory.newest if memory else None))


def _outlast_earlier_workers(assignment: Assignment) -> None:
    """The coordinator's deadline for a start bounds this wait."""
    with contextlib.suppress(ray.exceptions.RayError):  # a keeper that has died took its workers' ids along
        while not ray.get(assignment.keepers.own.have_exited.remote(assignment.attempt - 1)):
            time.sleep(0.05)
