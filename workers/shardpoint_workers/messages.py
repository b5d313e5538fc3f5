"""What the coordinator gives its actors, beyond the library's own messages."""

from dataclasses import dataclass
from typing import NamedTuple

from ray import ObjectRef
from ray.actor import ActorHandle

from shardpoint.plan.reports import Digest
from shardpoint.plan.writes import Target, WriteItem
from shardpoint.protocol.worker import Settings
from shardpoint_workers.sites import Environment
from shardpoint_workers.sources import Code


class Program(NamedTuple):
    function: str
    folder: str
    seed: int
    code: Code  # which grows, as workers import more
    directory: str = ""  # the command's working directory, unless it is a job's


class Keepers(NamedTuple):
    own: ActorHandle
    covering: ActorHandle = None  # on another node: the keeper of the worker that covers this one


@dataclass(frozen=True)
class Assignment:
    attempt: int
    rank: int
    addresses: list[str]
    threads: int | None  # of each op
    accelerators: Environment
    neighbours: int  # workers on this node, itself included
    keepers: Keepers
    settings: Settings
    is_private: bool = False  # whether the cluster is the command's own, on one machine
    workers: ObjectRef = None  # a reference to the list of all workers' actors, which few programs need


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
