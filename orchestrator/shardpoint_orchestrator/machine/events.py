"""What the runtime tells the machine."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from shardpoint.errors import ShardpointError
from shardpoint.format.manifest import Metrics, Progress
from shardpoint.format.records import CheckpointEntry
from shardpoint.plan.snapshots import Part, Whole
from shardpoint.protocol.messages import Handle, Moment, Uploaded


class Reservation(NamedTuple):
    number: int
    keeper: int  # a keeper that replaces another has a new number
    node: str
    host: str  # the node, as people know it
    is_warm: bool  # it has a standby that has imported TensorFlow and the training module


@dataclass(frozen=True)
class Tick:
    """Comes at least every second that the coordinator runs."""


@dataclass(frozen=True)
class Request:
    """Asks the run to stop: a signal, `shardpoint stop`, a newer command, or an error of the runtime's own."""

    error: ShardpointError | None = None
    reason: str | None = None  # of one that is no signal


@dataclass(frozen=True)
class TookOver:
    """The earlier commands of this run have ended, or are silent."""

    has_checkpoints: bool


@dataclass(frozen=True)
class RoutesChecked:
    attempt: int
    faults: tuple[dict[int, str] | None, ...]  # by rank: whom its host cannot reach, and why. None if it did not say
    addresses: tuple[str, ...]  # of TensorFlow's servers, by rank


@dataclass(frozen=True)
class SaveWanted:
    """Someone has run `shardpoint save`."""

    name: str


@dataclass(frozen=True)
class ReservationsChanged:
    ready: tuple[Reservation, ...] = ()
    are_coming: bool = True  # others will be ready in seconds
    shortage: str = ""  # what the run needs and what the cluster has
    hopeless_after: float | None = None  # seconds, on a cluster that is too small and cannot grow


@dataclass(frozen=True)
class Draining:
    nodes: frozenset[str]


@dataclass(frozen=True)
class HeadSilent:
    """Comes again and again while the head of the Ray cluster does not answer."""


@dataclass(frozen=True)
class HeirLost:
    keeper: int


@dataclass(frozen=True)
class WorkerLost:
    attempt: int
    rank: int
    cause: str


@dataclass(frozen=True)
class FromWorker:
    """Comes about once a second even with no messages, as a sign of life."""

    attempt: int
    rank: int
    sequence: int
    messages: tuple[Any, ...]


@dataclass(frozen=True)
class SnapshotsFound:
    number: int
    keeper: int
    parts: tuple[Part, ...]


class Restorable(NamedTuple):
    progress: Progress
    workers: int
    where: str


@dataclass(frozen=True)
class Opened:
    state: Restorable
    order: Handle  # for the workers
    assembled: Handle  # for a save


@dataclass(frozen=True)
class SnapshotOpened:
    snapshot: Whole
    result: Opened | ShardpointError


@dataclass(frozen=True)
class KeeperUploaded:
    number: int
    keeper: int
    outcome: Uploaded


@dataclass(frozen=True)
class Head:
    moment: Moment | None = None  # of the checkpoint that a resume would take
    metrics: tuple[Metrics, ...] = ()  # of that and its ancestors
    claim: int = 0  # the record with which this command claimed the run, or 0


@dataclass(frozen=True)
class Order:
    """The resume has an order for the workers."""

    order: Handle


@dataclass(frozen=True)
class Resumed:
    state: Restorable | None  # None in a run that has no checkpoint


@dataclass(frozen=True)
class Inherited:
    is_next: bool  # no other writer has come between the dead coordinator and this claim


@dataclass(frozen=True)
class Begun:
    save: Handle
    size: int  # the most bytes that one worker or keeper must write


@dataclass(frozen=True)
class StoreReplied:
    result: Order | Resumed | Inherited | Begun | CheckpointEntry | ShardpointError | None
    head: Head


Event = (
    Tick
    | Request
    | SaveWanted
    | TookOver
    | RoutesChecked
    | ReservationsChanged
    | Draining
    | HeadSilent
    | HeirLost
    | WorkerLost
    | FromWorker
    | SnapshotsFound
    | SnapshotOpened
    | KeeperUploaded
    | StoreReplied
)
