"""What the coordinator gives its actors, beyond the library's own messages."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ray import ObjectRef
from ray.actor import ActorHandle

from shardpoint.plan.reports import ChangedRows, Digest
from shardpoint.plan.writes import Target, WriteItem
from shardpoint.protocol.worker import Settings
from shardpoint_workers.capture import Output
from shardpoint_workers.sites import Environment
from shardpoint_workers.sources import Code


class Program(NamedTuple):
    function: str
    folder: str
    seed: int
    code: Code  # which grows, as workers import more
    directory: str = ""  # the command's working directory, unless it is a job's
    pickled: bytes = b""  # the function itself, where it cannot be imported


class Keepers(NamedTuple):
    own: ActorHandle
    covering: ActorHandle = None  # on another node: the keeper of the worker that covers this one


class Role(NamedTuple):
    """Holds all that a process needs to begin the function. A standby is given the one that it is likely to get."""

    seat: int
    rank: int
    threads: int | None  # of each op
    settings: Settings
    is_private: bool  # whether the cluster is the command's own, on one machine


class Introduction(NamedTuple):
    address: str  # of TensorFlow's server
    pid: int
    is_ahead: bool  # whether it has begun the function already
    output: Output


class Readiness(NamedTuple):
    """Says how far a standby has come."""

    where: str  # completes "It waits where"
    seconds: float
    memory: int  # resident bytes
    has_failed: bool = False  # ahead of time, where a worker may not


@dataclass(frozen=True)
class Assignment:
    attempt: int
    role: Role
    addresses: dict[int, str]  # by seat, in the order of the ranks
    accelerators: Environment
    neighbours: int  # workers on this node, itself included
    keepers: Keepers
    workers: ObjectRef = None  # a reference to the list of all workers' actors, which few programs need

    @property
    def rank(self) -> int:
        return self.role.rank


class Place(NamedTuple):
    steady: str  # the SHA-256 of a steady file, or empty text for the buffer
    offset: int


class MemoryFile(NamedTuple):
    keeper: ActorHandle
    node: str
    buffer: str
    place: Place
    path: str  # of that memory, on its node
    size: int


class InMemory(NamedTuple):
    step: int
    files: list[MemoryFile]
    last_file: bytes


class FileToUpload(NamedTuple):
    buffer: str
    place: Place
    size: int
    target: Target
    weights: list[WriteItem]
    checks: list[tuple[int, int, int]]  # the offset, size and checksum of each slice of a variable
    digest: Digest | None = None
    changed: Sequence[tuple[ChangedRows, int]] = ()  # to write into it, each with where its file begins in the buffer
