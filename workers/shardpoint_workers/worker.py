"""The actor that runs the training function. Until it is given an assignment it is a warm standby."""

import contextlib
import gc
import importlib
import os
import random
import socket
import threading
from typing import Any

import ray

from shardpoint.runs.reader import Files
from shardpoint.training.protocol import Topic
from shardpoint_workers.mailbox import Mailbox
from shardpoint_workers.memory import SharedMemory, SnapshotFiles
from shardpoint_workers.messages import Assignment, InMemory
from shardpoint_workers.output import forward_output

# Above Ray's ports and below those that the kernel hands out, so that none is taken before TensorFlow binds it.
_PORTS = range(20_000, 32_000)


class _Peers(Mailbox):
    rank = 0
    memory: SharedMemory | None = None

    def buffers(self) -> list[Any]:
        return self.memory.buffers if self.memory else []

    def open_snapshot(self, source: InMemory) -> Files:
        return SnapshotFiles(source)


class Worker:
    def __init__(self, environment: dict[str, str], preload: list[str]) -> None:
        os.environ.update(environment)
        gc.disable()  # importing makes no garbage, and collecting is a fifth of its time
        self._training = importlib.import_module(
            "shardpoint_workers.training"
        )  # by name: the coordinator imports this module
        for module in preload:
            importlib.import_module(module)
        gc.freeze()
        gc.set_threshold(50_000)  # tracing a step makes millions of objects that live on
        gc.enable()
        self._peers = _Peers()

    def introduce(self) -> tuple[str, int]:
        """An address for TensorFlow's server, and this process's id."""
        while True:
            with contextlib.suppress(OSError), socket.socket() as probe:
                probe.bind(("", port := random.SystemRandom().choice(_PORTS)))
                host = ray.util.get_node_ip_address()
                return f"[{host}]:{port}" if ":" in host else f"{host}:{port}", os.getpid()

    def start(self, assignment: Assignment) -> None:
        self._peers.rank = assignment.rank
        self._peers.memory = SharedMemory(assignment, self._peers) if assignment.settings.snapshots else None
        threading.Thread(target=self._train, args=(assignment,), name="shardpoint-train", daemon=True).start()

    def collect(self) -> list[Any]:
        return self._peers.collect()

    def answer(self, topic: Topic, value: Any) -> None:
        self._peers.answer(topic, value)

    def hold(self) -> None:
        self._peers.hold()

    def change_keeper(self, keeper: Any) -> None:
        if self._peers.memory:
            self._peers.memory.change_keeper(keeper)

    def _train(self, assignment: Assignment) -> None:
        forward_output(self._peers)
        self._peers.send(self._training.train(assignment, self._peers))
