"""What passes between the coordinator and its actors, beyond the library's own protocol."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardpoint.errors import ShardpointError
from shardpoint.training.protocol import Settings, Topic

GENERATIONS = 3  # of snapshots: one being written, one being uploaded or behind a slower worker, and one whole


@dataclass(frozen=True)
class Devices:
    cpu_devices: int = 1
    gpus: int = 0
    tpus: int = 0
    threads: int | None = None


@dataclass(frozen=True)
class Assignment:
    attempt: int
    rank: int
    addresses: list[str]
    devices: Devices
    accelerators: dict[str, list[str]]  # the ids that Ray gave this worker's keeper
    neighbours: int  # workers on this node, itself included
    keeper: Any
    function: str
    params: dict[str, Any] = field(repr=False)
    settings: Settings = field(repr=False)


class Gather(NamedTuple):
    topic: Topic
    payload: Any


class SyncWanted(NamedTuple):
    """By a worker that would save, stop or log a score."""


class Printed(NamedTuple):
    text: str
    to_stderr: bool


class Logged(NamedTuple):
    level: int
    text: str


class SnapshotTaken(NamedTuple):
    step: int
    buffer: str
    stamp: int
    offsets: dict[tuple[int, int], int]
    share: bytes  # pickled, since few are ever looked at
    lasting: bytes | None  # its outline and pieces, pickled, and only when they have changed
    is_stopped: bool = False


class NoRoom(NamedTuple):
    """For snapshots."""

    reason: str


class Failed(NamedTuple):
    error: ShardpointError
    may_be_a_peer: bool = False  # it came from an op, and so perhaps from a collective whose other end is gone
    is_passing: bool = False  # it is of a kind that new workers may not meet, even if none has died


class ConfigKeyError(ShardpointError):
    """The training function and the config do not fit. The text begins with the key and a colon."""


class MemoryFile(NamedTuple):
    """One data file of a snapshot."""

    keeper: Any
    node: str
    buffer: str
    path: str  # on its node
    offset: int
    size: int


class InMemory(NamedTuple):
    step: int
    files: list[MemoryFile]
    last_file: bytes
