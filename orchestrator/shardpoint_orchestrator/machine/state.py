"""All that the coordinator knows. It is frozen data, and every phase and save state has a deadline."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from shardpoint.errors import ShardpointError
from shardpoint.plan.snapshots import Held, Whole
from shardpoint.protocol.messages import Failed, Handle, Moment, Offer, Request, Uploaded
from shardpoint.runs.retention import Retention
from shardpoint_orchestrator.machine.commands import Place, ReleaseSnapshots, Source, StoreRequest
from shardpoint_orchestrator.machine.events import Head, Opened, Reservation, ReservationsChanged
from shardpoint_orchestrator.machine.rules.pace import Pace


class Inheritance(NamedTuple):
    """What a coordinator that has died left in memory, when this command began."""

    heirs: tuple[Reservation, ...]  # the machine asks them for snapshots as it asks keepers
    attempt: int  # its last. This command's are numbered on from there
    floor: Moment  # an older snapshot is no better than the head


@dataclass(frozen=True)
class Policy:
    """What the config says. Times are in seconds."""

    least: int  # workers
    most: int
    save_steps: int | None
    save_seconds: float | None
    snapshot_every: int | Literal["auto", "never"]
    standby: bool
    max_restarts: int
    start_timeout: float
    return_timeout: float
    hang_timeout: float
    outage_timeout: float
    retention: Retention
    peer_timeout: float = 10.0
    rolls_back: bool = False  # from NaN
    has_checkpoints: bool = False  # when the command began
    inheritance: Inheritance | None = None
    warm_start: tuple[Handle, str] | None = None  # the order for the workers, and the location

    @property
    def start_limit(self) -> float:
        """For all that workers do apart from ordinary steps, since loading and tracing can take far longer."""
        return max(self.hang_timeout, self.start_timeout)

    @property
    def store_patience(self) -> float:
        """For a call to the store, before it is overdue and an outage begins."""
        return min(max(self.outage_timeout, 5.0), 30.0)


# The phases.


@dataclass(frozen=True)
class Placing:
    """No workers run. It waits for enough reservations, for the choice of a snapshot, and for a back-off."""

    deadline: float
    began: float
    not_before: float
    warn_at: float  # of too few workers


@dataclass(frozen=True)
class Starting:
    """Until every worker's function has called run.track."""

    deadline: float


@dataclass(frozen=True)
class Restoring:
    deadline: float
    began: float
    source: Source
    orders: tuple[Handle, ...] = ()  # still to be given, for a snapshot or a warm start
    has_asked_store: bool = False
    has_loaded: bool = False  # whether the workers were told to load a checkpoint


@dataclass(frozen=True)
class FirstStep:
    deadline: float
    is_in_loop: bool = False


@dataclass(frozen=True)
class Training:
    deadline: float


@dataclass(frozen=True)
class AfterLoop:
    deadline: float


@dataclass(frozen=True)
class Stopping:
    """It ends the workers, has the keepers save what is unsaved, and records a finish."""

    deadline: float
    outcome: Literal["finished", "interrupted", "failed"]
    error: ShardpointError | None = None
    awaited: Moment | None = None  # a snapshot that one worker has taken, and the others may be about to


@dataclass(frozen=True)
class Ended:
    deadline: float


Phase = Placing | Starting | Restoring | FirstStep | Training | AfterLoop | Stopping | Ended


# The save states.


@dataclass(frozen=True)
class Idle:
    deadline: float  # from which the next save may begin


class Save(NamedTuple):
    number: int
    moment: Moment
    began: float
    attempt: int | None  # whose workers upload it
    snapshot: Whole | None  # or whose keepers do
    is_overdue: bool = False


@dataclass(frozen=True)
class Asked:
    """The store has been asked for a folder."""

    deadline: float
    save: Save


@dataclass(frozen=True)
class Uploading:
    deadline: float
    save: Save
    handle: Handle
    missing: frozenset[int]  # ranks, or keepers
    outcomes: tuple[Uploaded, ...] = ()


@dataclass(frozen=True)
class Committing:
    deadline: float
    save: Save


@dataclass(frozen=True)
class Outage:
    """A save has failed. Others are skipped until a probe of the store succeeds."""

    deadline: float  # of the next probe


SaveState = Idle | Asked | Uploading | Committing | Outage


class Call(NamedTuple):
    """The request that the store has yet to answer."""

    request: StoreRequest
    attempt: int
    deadline: float
    is_overdue: bool = False


class Trouble(NamedTuple):
    """No save has worked since one failed or was overdue."""

    since: float
    cause: str


class Listing(NamedTuple):
    """The keepers have been asked what they hold."""

    number: int
    began: float
    missing: frozenset[int]
    holdings: tuple[Held, ...] = ()
    opening: tuple[Whole, ...] = ()  # the chosen ones, once all have answered
    opened: tuple["Kept", ...] = ()


def moment_of(snapshot: Whole) -> Moment:
    return Moment(snapshot.id.step, snapshot.id.stopped_before)


class Kept(NamedTuple):
    """A snapshot of an earlier attempt that is still needed."""

    snapshot: Whole
    opened: Opened
    can_upload: bool = True

    @property
    def moment(self) -> Moment:
        return moment_of(self.snapshot)


class Suspicion(NamedTuple):
    """A worker's op has failed, perhaps because another worker has."""

    since: float
    rank: int
    failed: Failed


class Group(NamedTuple):
    """The workers of one attempt. Each tuple is by rank."""

    attempt: int
    reservations: tuple[Reservation, ...]
    takes_snapshots: bool
    heard: tuple[float, ...]
    sequences: tuple[int, ...]  # of the last batch from each
    requests: tuple[Request | None, ...]
    boundaries: tuple[int | None, ...]
    offers: tuple[Offer | None, ...]
    steps: tuple[int, ...]
    sent: int = 0
    is_syncing: bool = True  # workers sync at the start of their loop without being asked
    offers_due: float | None = None
    period: int | None = None  # of snapshots, as the workers were told
    pace: Pace = Pace()
    snapshot_seconds: float = 0.0  # the most that a worker has reported since the last step of all
    exited: frozenset[int] = frozenset()  # from their loops
    leaving: str | None = None  # why they are to regroup
    has_left: bool = False  # they are unwinding their functions
    is_halted: bool = False  # they were told to stop at a step, as one has failed
    suspicion: Suspicion | None = None
    whole: Moment | None = None  # their newest whole snapshot, when the keepers were last asked
    listed_at: float = -1.0  # when that was
    parked_at: float = 0.0
    is_checking_routes: bool = False
    routes_checked_at: float = -math.inf  # when the last check began
    cut_since: float | None = None  # when the first of the checks in a row that found a route cut began


class Wait(NamedTuple):
    """For how long the run has been where it is."""

    what: object = None  # anything that changes when the run gets on
    since: float = 0.0
    said_at: float = 0.0


class State(NamedTuple):
    policy: Policy
    phase: Phase
    save: SaveState
    wall: float  # the runtime's clock at the last event
    now: float = 0.0  # the machine's own, which leaves out the time for which the coordinator was paused
    counter: int = 0  # numbers the listings and the saves
    is_interrupted: bool = False

    cluster: ReservationsChanged = ReservationsChanged()
    heirs: tuple[Reservation, ...] = ()  # those of the inheritance that are still of use
    has_inherited: bool = False  # the claim has shown that their snapshots descend from the head
    draining: frozenset[str] = frozenset()
    strikes: tuple[tuple[str, float], ...] = ()  # the node and time of recent failures
    avoided: tuple[tuple[str, float], ...] = ()  # nodes, and until when
    placed: Place = Place()

    takeover: Literal["no", "asked", "done", "saved"] = "no"  # saved: the run now has a checkpoint
    wait: Wait = Wait()
    attempts: int = 0
    hosts: tuple[str, ...] = ()  # of the last attempt, by rank
    group: Group | None = None
    restarts: int = 0  # in a row, with no progress
    trained: int = 0  # the last attempt that completed its restore
    last: int = 0  # the step that was finished, or restored, most recently
    furthest: int = -1
    sources: tuple[tuple[str, int], ...] = ()  # of the program, as last imported

    is_spoilt: bool = False  # the last workers ended with weights that were not finite
    skips: tuple[int, ...] = ()  # a step for each batch that is left out before it
    suspects: range = range(0)  # the steps after each of which the workers check all weights
    is_searching: bool = False  # for the one among them that spoils the weights

    listing: Listing | None = None
    has_chosen: bool = True  # `kept` is up to date, as it must be before workers start
    kept: tuple[Kept, ...] = ()  # oldest first. An attempt starts from the last
    unusable: tuple[Whole, ...] = ()
    why_older: str = ""  # than the last step, the chosen state may be
    copied: frozenset[Held] = frozenset()
    released: ReleaseSnapshots = ReleaseSnapshots(0, frozenset())

    head: Head = Head()
    call: Call | None = None
    in_doubt: Moment | None = None  # of a commit whose result is not known
    trouble: Trouble | None = None
    owed: Moment | None = None  # a checkpoint of this moment or a later one is wanted
    asked: tuple[tuple[str, int], ...] = ()  # requests to save, each with the step that was done when it came
    saved_at: float = 0.0  # when the last save was begun
    scores: tuple[tuple[int, dict[str, float]], ...] = ()  # by step: the best values, not yet in a checkpoint

    @property
    def holders(self) -> tuple[Reservation, ...]:
        """All that may have snapshots."""
        return (*self.cluster.ready, *self.heirs)

    def holds(self, moment: Moment) -> bool:
        """Whether the head is from this moment or a later one."""
        return self.head.moment is not None and self.head.moment >= moment

    def must_upload(self, kept: Kept) -> bool:
        """Whether a snapshot is owed as a checkpoint, or is of a best step, and is not saved yet."""
        is_owed = kept is self.kept[-1] and self.owed is not None and self.owed <= kept.moment
        return kept.can_upload and not self.holds(kept.moment) and (is_owed or kept.moment.step in dict(self.scores))


def initial(policy: Policy, now: float) -> State:
    state = State(policy, Placing(policy.start_timeout, 0.0, 0.0, 5.0), Idle(0.0), now)
    left = policy.inheritance
    return state._replace(heirs=left.heirs, attempts=left.attempt, has_chosen=False) if left else state
