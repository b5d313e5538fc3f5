"""What the runtime tells the machine."""

from typing import Any, NamedTuple

from shardpoint.errors import ShardpointError
from shardpoint.format.manifest import Metrics, Progress
from shardpoint.format.records import CheckpointEntry
from shardpoint.plan.snapshots import Part, Whole
from shardpoint.protocol.messages import Data, Handle, Moment, Uploaded


class Reservation(NamedTuple):
    number: int
    keeper: int  # a keeper that replaces another has a new number
    node: str
    host: str  # the node, as people know it
    is_warm: bool  # it has a standby that has come as far as it can


class Tick(Data):
    """Comes at least every second that the coordinator runs."""


class Request(Data):
    """Asks the run to stop: a signal, `shardpoint stop`, a newer command, or an error of the runtime's own."""

    error: ShardpointError | None = None
    reason: str | None = None  # of one that is no signal


class TookOver(Data):
    """The earlier commands of this run have ended, or are silent."""

    has_checkpoints: bool


class RoutesChecked(Data):
    attempt: int
    faults: tuple[dict[int, str] | None, ...]  # by rank: whom its host cannot reach, and why. None if it did not say
    addresses: tuple[str, ...]  # of TensorFlow's servers, by rank


class Located(Data):
    number: int
    verdict: str  # who is waited for and where it is, in sentences


class IntervalChosen(Data):
    """Gives the time between two saves, for `checkpoint.every: auto`."""

    seconds: float


class SaveWanted(Data):
    """Someone has run `shardpoint save`."""

    name: str


class ReservationsChanged(Data):
    ready: tuple[Reservation, ...] = ()
    are_coming: bool = True  # others will be ready in seconds
    shortage: str = ""  # what the run needs and what the cluster has
    hopeless_after: float | None = None  # seconds, on a cluster that is too small and cannot grow


class StandbyReady(Data):
    where: str  # it waits
    seconds: float
    memory: int


class Draining(Data):
    nodes: frozenset[str]


class HeadSilent(Data):
    """Comes again and again while the head of the Ray cluster does not answer."""


class OrphanLost(Data):
    keeper: int


class WorkerLost(Data):
    attempt: int
    rank: int
    cause: str


class FromWorker(Data):
    """Comes about once a second even with no messages, as a sign of life."""

    attempt: int
    rank: int
    sequence: int
    messages: tuple[Any, ...]


class SnapshotsFound(Data):
    number: int
    keeper: int
    parts: tuple[Part, ...]


class Restorable(NamedTuple):
    progress: Progress
    workers: int
    where: str


class Opened(Data):
    state: Restorable
    order: Handle  # for the workers
    assembled: Handle  # for a save


class SnapshotOpened(Data):
    snapshot: Whole
    result: Opened | ShardpointError


class KeeperUploaded(Data):
    number: int
    keeper: int
    outcome: Uploaded


class Head(Data):
    moment: Moment | None = None  # of the checkpoint that a resume would take
    metrics: tuple[Metrics, ...] = ()  # of that and its ancestors
    claim: int = 0  # the record with which this command claimed the run, or 0


class Order(Data):
    """The resume has an order for the workers."""

    order: Handle


class Resumed(Data):
    state: Restorable | None  # None in a run that has no checkpoint


class Inherited(Data):
    is_next: bool  # no other writer has come between the dead coordinator and this claim


class Begun(Data):
    save: Handle
    size: int  # the most bytes that one worker or keeper must write


class StoreReplied(Data):
    result: Order | Resumed | Inherited | Begun | CheckpointEntry | ShardpointError | None
    head: Head


Event = (
    Tick
    | Request
    | SaveWanted
    | TookOver
    | RoutesChecked
    | Located
    | IntervalChosen
    | ReservationsChanged
    | StandbyReady
    | Draining
    | HeadSilent
    | OrphanLost
    | WorkerLost
    | FromWorker
    | SnapshotsFound
    | SnapshotOpened
    | KeeperUploaded
    | StoreReplied
)
