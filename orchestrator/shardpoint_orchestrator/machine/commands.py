"""What the machine tells the runtime to do. No command blocks; a result comes back as an event."""

from dataclasses import dataclass
from typing import Any, Literal

from shardpoint.errors import ShardpointError
from shardpoint.format.manifest import Progress
from shardpoint.format.records import CheckpointEntry
from shardpoint.plan.logs import Sums
from shardpoint.plan.reports import Sent
from shardpoint.plan.snapshots import Held, SnapshotId, Whole
from shardpoint.protocol.messages import Entered, Handle, Moment, Printed, Skipped, StepDone
from shardpoint_orchestrator.machine.events import Reservation

Source = Literal["new", "warm start", "checkpoint", "snapshot"]
Outcome = Literal["finished", "interrupted", "failed"]
Setback = Literal["failure", "retry", "rollback", "search"]  # a search is the second pass of a rollback


@dataclass(frozen=True)
class Place:
    avoid: frozenset[str] = frozenset()  # nodes whose reservations need replacements elsewhere
    keep: frozenset[int] = frozenset()  # reservations that must not be given up
    warm: frozenset[int] = frozenset()  # reservations that need a standby


@dataclass(frozen=True)
class ReplaceKeeper:
    keeper: int


@dataclass(frozen=True)
class StartWorkers:
    attempt: int
    reservations: tuple[Reservation, ...]  # by rank
    resumes: bool


@dataclass(frozen=True)
class Send:
    """Goes to every worker of an attempt, which takes messages in the order of their sequence numbers."""

    attempt: int
    sequence: int
    message: Any


@dataclass(frozen=True)
class KillWorkers:
    attempt: int


@dataclass(frozen=True)
class CheckRoutes:
    """Has the host of each worker try to connect to the others. The answer comes within seconds."""

    attempt: int


@dataclass(frozen=True)
class TakeOver:
    """Asks the commands that were running this run when this one began to save and leave."""


@dataclass(frozen=True)
class ListSnapshots:
    """Each keeper answers once the workers up to attempt `ended` are dead, so that their snapshots cannot change."""

    number: int
    keepers: frozenset[int]
    ended: int


@dataclass(frozen=True)
class OpenSnapshot:
    """Reads the descriptions, assembles them, and checks that the replicas agree."""

    snapshot: Whole


@dataclass(frozen=True)
class CopySnapshot:
    held: Held
    to: int  # a keeper


@dataclass(frozen=True)
class ReleaseSnapshots:
    before_attempt: int
    except_for: frozenset[SnapshotId]


@dataclass(frozen=True)
class Upload:
    """Has the workers of an attempt, or else the keepers of the snapshot, write the files of a save."""

    number: int
    save: Handle
    moment: Moment
    attempt: int | None = None
    sequence: int = 0


@dataclass(frozen=True)
class Resume:
    is_first: bool
    failure: ShardpointError | None = None
    who: str = ""  # met the failure


@dataclass(frozen=True)
class Inherit:
    """Claims the run, to go on from a dead coordinator's snapshot."""


@dataclass(frozen=True)
class Begin:
    """Names the folder for the workers' reports, or for a snapshot that was opened."""

    moment: Moment
    reports: tuple[Handle, ...] = ()
    snapshot: Handle | None = None


@dataclass(frozen=True)
class Commit:
    save: Handle
    moment: Moment
    score: dict[str, float]
    sent: Sent


@dataclass(frozen=True)
class Probe:
    """Sees whether the store works again, and clears up after the save that failed."""


@dataclass(frozen=True)
class Finish:
    """Records that the run has finished."""


StoreRequest = Resume | Inherit | Begin | Commit | Probe | Finish


@dataclass(frozen=True)
class Store:
    """The machine has one of these open at most."""

    request: StoreRequest


@dataclass(frozen=True)
class Say:
    text: str
    is_warning: bool = False
    once: bool = False


@dataclass(frozen=True)
class Started:
    source: Source
    progress: Progress | None
    workers_before: int
    hosts: tuple[str, ...]  # by rank
    where: str
    claim: int
    seconds: float  # of the restore


@dataclass(frozen=True)
class WentBack:
    """Steps after `step` are lost. `last` is the last that the coordinator knows to have been done."""

    step: int
    last: int
    reason: str


@dataclass(frozen=True)
class Reported:
    """Holds one worker's part of a step, or of what was logged after the loop."""

    step: int
    logs: Sums
    done: StepDone | None


@dataclass(frozen=True)
class Saved:
    entry: CheckpointEntry
    seconds: float


@dataclass(frozen=True)
class Answered:
    """The checkpoint that a request to save was waiting for is committed."""

    name: str
    step: int


@dataclass(frozen=True)
class Recovering:
    cause: str
    step: int
    kind: Setback = "failure"
    details: str = ""  # follow the cause, and may have many lines


@dataclass(frozen=True)
class Regrouping:
    cause: str


Notice = Say | Started | WentBack | Reported | Saved | Answered | Recovering | Regrouping | Printed | Skipped | Entered


@dataclass(frozen=True)
class Emit:
    notice: Notice


@dataclass(frozen=True)
class Exit:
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
    | ListSnapshots
    | OpenSnapshot
    | CopySnapshot
    | ReleaseSnapshots
    | Upload
)
Command = ClusterCommand | Store | TakeOver | Emit | Exit
