"""What the actor's threads and the training thread of a worker share: its role, its attempts and its waits."""

import contextlib
import threading
import time
from collections.abc import Callable

import ray

from shardpoint.protocol.config import Config
from shardpoint.stores.store import open_store
from shardpoint_workers.imports import Imports
from shardpoint_workers.job_files import JobFiles
from shardpoint_workers.lines import Line, Lines
from shardpoint_workers.messages import Assignment, Role
from shardpoint_workers.network.ports import ReservedPort
from shardpoint_workers.standby.priority import Priority


class Host:
    """Stands for the process.

    Attributes:
        role: The one for which it has begun the function as a standby.
        fits: Tells whether it could still take another role than that.
        where: Why it first had to wait for an attempt.
        is_idle: Set once it has come as far as a standby can.
        is_taken: Whether the coordinator has chosen it for an attempt.
    """

    def __init__(self) -> None:
        self.lines, self.imports, self.port, self.priority = Lines(), Imports(), ReservedPort(), Priority()
        node = ray.util.get_node_ip_address()
        self.address = f"[{node}]:{self.port.number}" if ":" in node else f"{node}:{self.port.number}"
        self.files: JobFiles | None = None
        self.role: Role | None = None
        self.fits: Callable[[Role], bool] = lambda role: True
        self.where, self.is_idle = "its import begins", threading.Event()
        self.is_taken = self.is_assigned = self.has_failed_ahead = False
        self._ready: Line | None = None
        self._lock = threading.Lock()

    def assign(self, assignment: Assignment) -> None:
        self.is_assigned = True
        self.priority.restore()
        self.lines.open(assignment)

    def line(self, where: str) -> Line:
        """Waits until it has an attempt. Any thread of the program may call it."""
        if not (self.is_assigned or self.is_idle.is_set()):
            self.where = where
            self.is_idle.set()
        line = self.lines.wait()
        with self._lock:
            if line is not self._ready:
                config = line.settings.config
                if config.workers.gpus or config.workers.tpus:
                    _outlast_earlier_workers(line.assignment)
                self.fetch_files(config)
                self._ready, line.files = line, self.files
        return line

    def fetch_files(self, config: Config) -> None:
        if self.files:
            self.files.fetch(open_store(config.checkpoint.url, config.checkpoint.storage_options))


def _outlast_earlier_workers(assignment: Assignment) -> None:
    """The coordinator's deadline for a start bounds this wait."""
    with contextlib.suppress(ray.exceptions.RayError):  # a keeper that has died took its workers' ids along
        while not ray.get(assignment.keepers.own.have_exited.remote()):
            time.sleep(0.05)
