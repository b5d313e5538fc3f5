"""What the machine tells the runtime to do. No command blocks; a result comes back as an event."""

from typing import Any, Literal, NamedTuple

from shardpoint.errors import ShardpointError
from shardpoint.format.manifest import Progress
from shardpoint.format.records import CheckpointEntry
from shardpoint.plan.logs import Sums
from shardpoint.plan.reports import Sent
from shardpoint.plan.snapshots import Held, SnapshotId, Whole
from shardpoint.protocol.messages import Data, Entered, Handle, Moment, Printed, Skipped, StepDone
from shardpoint_orchestrator.machine.events import Reservation

Source = Literal["new", "warm start", "checkpoint", "snapshot"]
Outcome = Literal["finished", "interrupted", "failed"]
Setback = Literal["failure", "retry", "rollback", "search"]  # a search is the second pass of a rollback


class Seated(NamedTuple):
    """Gives a reservation its place in a group. Ranks follow the order of the seats, and a process keeps its seat."""

    reservation: int
    seat: int
    rank: int
    workers: int


class Place(Data):
    avoid: frozenset[str] = frozenset()  # nodes whose reservations need replacements elsewhere
    keep: frozenset[int] = frozenset()  # reservations that must not be given up
    warm: frozenset[int] = frozenset()  # reservations that need a standby
    ahead: frozenset[Seated] = frozenset()  # those whose standby may run the function, and for which place
    running: frozenset[int] = frozenset()  # those that have a worker


class ReplaceKeeper(Data):
    keeper: int


class StartWorkers(Data):
    attempt: int
    reservations: tuple[Reservation, ...]  # by rank
    resumes: bool
    seats: tuple[int, ...] = ()  # by rank
    survivors: frozenset[int] = frozenset()  # the ranks of the workers that were spared in the attempt before


class Send(Data):
    """Goes to every worker of an attempt, which takes messages in the order of their sequence numbers."""

    attempt: int
    sequence: int
    message: Any


class KillWorkers(Data):
    """It may come again for the same attempt, and then spares fewer."""

    attempt: int
    spared: frozenset[int] = frozenset()  # ranks


class CheckRoutes(Data):
    """Has the host of each worker try to connect to the others. The answer comes within seconds."""

    attempt: int


class Locate(Data):
    """Looks where the workers are. The answer comes within seconds."""

    number: int


class TakeOver(Data):
    """Asks the commands that were running this run when this one began to save and leave."""


class ListSnapshots(Data):
    """Each keeper answers once the workers up to attempt `ended` are dead or halted, and so write no snapshot."""

    number: int
    keepers: frozenset[int]
    ended: int


class OpenSnapshot(Data):
    """Reads the descriptions, assembles them, and checks that the replicas agree."""

    snapshot: Whole


class CopySnapshot(Data):
    held: Held
    to: int  # a keeper


class ReleaseSnapshots(Data):
    before_attempt: int
    except_for: frozenset[SnapshotId]


class Upload(Data):
    """Has the workers of an attempt, or else the keepers of the snapshot, write the files of a save."""

    number: int
    save: Handle
    moment: Moment
    attempt: int | None = None
    sequence: int = 0


class Resume(Data):
    is_first: bool
    failure: ShardpointError | None = None
    who: str = ""  # met the failure


class Inherit(Data):
    """Claims the run, to go on from a dead coordinator's snapshot."""


class Begin(Data):
    """Names the folder for the workers' reports, or for a snapshot that was opened."""

    moment: Moment
    reports: tuple[Handle, ...] = ()
    snapshot: Handle | None = None


class Commit(Data):
    save: Handle
    moment: Moment
    score: dict[str, float]
    sent: Sent


class Probe(Data):
    """Sees whether the store works again, and clears up after the save that failed."""


class Finish(Data):
    """Records that the run has finished."""


StoreRequest = Resume | Inherit | Begin | Commit | Probe | Finish


class Store(Data):
    """The machine has one of these open at most."""

    request: StoreRequest


class Say(Data):
    text: str
    is_warning: bool = False
    once: bool = False


class Started(Data):
    source: Source
    progress: Progress | None
    workers_before: int
    hosts: tuple[str, ...]  # by rank
    where: str
    claim: int
    seconds: float  # of the restore
    survivors: int = 0


class WentBack(Data):
    """Steps after `step` are lost. `last` is the last that the coordinator knows to have been done."""

    step: int
    last: int
    reason: str


class Reported(Data):
    """Holds one worker's part of a step, or of what was logged after the loop."""

    step: int
    logs: Sums
    done: StepDone | None
    rank: int


class Saved(Data):
    entry: CheckpointEntry
    seconds: float


class Answered(Data):
    """The checkpoint that a request to save was waiting for is committed."""

    name: str
    step: int


class Recovering(Data):
    cause: str
    step: int
    kind: Setback = "failure"
    details: str = ""  # follow the cause, and may have many lines


class Regrouping(Data):
    cause: str


class Restarting(Data):
    """No worker goes on in place."""

    reason: str


class StoodBy(Data):
    """A standby is ready."""

    where: str
    seconds: float
    memory: int


Notice = (
    Say
    | Started
    | WentBack
    | Reported
    | Saved
    | Answered
    | Recovering
    | Regrouping
    | Restarting
    | StoodBy
    | Printed
    | Skipped
    | Entered
)


class Emit(Data):
    notice: Notice


class Exit(Data):
    outcome: Outcome
    error: ShardpointError | None
    saved: int | None  # the step of the head, if this command has claimed the run
    store_is_away: bool


ClusterCommand = (
    Place
    | ReplaceKeeper
    | StartWorkers
    | Send
    | KillWorkers
    | CheckRoutes
    | Locate
    | ListSnapshots
    | OpenSnapshot
    | CopySnapshot
    | ReleaseSnapshots
    | Upload
)
Command = ClusterCommand | Store | TakeOver | Emit | Exit
