"""All that the coordinator knows. Each part is frozen data, and every phase and save state has a deadline."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from shardpoint.errors import ShardpointError
from shardpoint.plan.snapshots import Held, Whole
from shardpoint.protocol.messages import Data, Failed, Handle, Moment, Offer, Request, Standing, Uploaded
from shardpoint.runs.retention import Retention
from shardpoint_orchestrator.machine.commands import Outcome, Place, ReleaseSnapshots, Source, StoreRequest
from shardpoint_orchestrator.machine.events import Head, Opened, Reservation, ReservationsChanged
from shardpoint_orchestrator.machine.rules.pace import Pace


class Inheritance(NamedTuple):
    orphans: tuple[Reservation, ...]  # a dead coordinator's keepers, which the machine asks as it asks its own
    attempt: int  # its last. This command's are numbered on from there
    floor: Moment  # an older snapshot is no better than the head


class Policy(Data):
    """Holds what the config says. Times are in seconds."""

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
        """Bounds all that workers do apart from ordinary steps, since loading and tracing can take far longer."""
        return max(self.hang_timeout, self.start_timeout)

    @property
    def store_patience(self) -> float:
        """A call to the store that takes longer is overdue, and begins an outage."""
        return min(max(self.outage_timeout, 5.0), 30.0)


# The phases.


class Placing(Data):
    """No workers train. It waits for enough reservations, for the choice of a snapshot, and for a back-off."""

    deadline: float
    began: float
    not_before: float
    warn_at: float  # of too few workers


class Starting(Data):
    """The machine waits until every worker's function has called run.track."""

    deadline: float


class Restoring(Data):
    deadline: float
    began: float
    source: Source
    orders: tuple[Handle, ...] = ()  # still to be given, for a snapshot or a warm start
    has_asked_store: bool = False
    has_loaded: bool = False  # whether the workers were told to load a checkpoint


class FirstStep(Data):
    deadline: float
    is_in_loop: bool = False


class Training(Data):
    deadline: float


class AfterLoop(Data):
    deadline: float


class Stopping(Data):
    """It ends the workers, has the keepers save what is unsaved, and records a finish."""

    deadline: float
    outcome: Outcome
    error: ShardpointError | None = None
    awaited: Moment | None = None  # a snapshot that one worker has taken, and the others may be about to
    has_halted: bool = False  # the others were told not to train beyond it


class Ended(Data):
    deadline: float


Phase = Placing | Starting | Restoring | FirstStep | Training | AfterLoop | Stopping | Ended


# The save states.


class Idle(Data):
    deadline: float  # from which the next save may begin


class Save(NamedTuple):
    number: int
    moment: Moment
    began: float
    attempt: int | None  # whose workers upload it
    snapshot: Whole | None  # or whose keepers do
    is_overdue: bool = False


class Asked(Data):
    """The store has been asked for a folder."""

    deadline: float
    save: Save


class Uploading(Data):
    deadline: float
    save: Save
    handle: Handle
    missing: frozenset[int]  # ranks, or keepers
    outcomes: tuple[Uploaded, ...] = ()


class Committing(Data):
    deadline: float
    save: Save


class Outage(Data):
    """A save has failed. Others are skipped until a probe of the store succeeds."""

    deadline: float  # of the next probe


SaveState = Idle | Asked | Uploading | Committing | Outage


class Call(NamedTuple):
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
    return Moment(*snapshot.id[:3])


class Kept(NamedTuple):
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


class Wait(NamedTuple):
    """Says for how long the run has been where it is."""

    what: object = None  # anything that changes when the run gets on
    since: float = 0.0
    said_at: float = 0.0
    look: int = 0  # the number of the last look at the workers' stacks in that time
    verdict: str = ""  # of that look
    named: tuple[str, ...] = ()  # the last verdicts that a slow step was warned of with


class Cluster(NamedTuple):
    reservations: ReservationsChanged = ReservationsChanged()
    draining: frozenset[str] = frozenset()
    failures: tuple[tuple[str, float], ...] = ()  # the node and time of recent ones
    avoided: tuple[tuple[str, float], ...] = ()  # nodes, and until when
    placed: Place = Place()
    takeover: Literal["no", "asked", "done", "saved"] = "no"  # saved: the run now has a checkpoint
    attempts: int = 0
    hosts: tuple[str, ...] = ()  # of the last attempt, by rank
    seats: tuple[tuple[int, int], ...] = ()  # the same: each reservation's number, with its seat
    leaving: str | None = None  # why its workers are to regroup


class RunProgress(NamedTuple):
    restarts: int = 0  # in a row, with no progress
    trained: int = 0  # the last attempt that completed its restore
    last: int = 0  # the step that was finished, or restored, most recently
    furthest: int = -1
    is_mixed: bool = False  # whether that attempt had survivors
    has_drifted: bool = False  # whether survivors have ever come to differ from their newcomers
    start_seconds: float = 0.0  # the longest that new workers have taken to finish a step


class Wanted(NamedTuple):
    is_interrupted: bool = False
    owed: Moment | None = None  # a checkpoint of this moment or a later one is wanted
    asked: tuple[tuple[str, int], ...] = ()  # requests to save, each with the step that was done when it came
    scores: tuple[tuple[int, dict[str, float]], ...] = ()  # by step: the best values, not yet in a checkpoint


class StoreState(NamedTuple):
    head: Head = Head()
    call: Call | None = None


class Saves(NamedTuple):
    current: SaveState = Idle(0.0)
    began_at: float = 0.0  # when the last save did
    in_doubt: Moment | None = None  # of a commit whose result is not known
    trouble: Trouble | None = None
    interval: float | None = None  # where the runtime has chosen one


class Snapshots(NamedTuple):
    orphans: tuple[Reservation, ...] = ()  # those of the inheritance that are still of use
    has_inherited: bool = False  # the claim has shown that their snapshots descend from the head
    listing: Listing | None = None
    has_chosen: bool = True  # `kept` is up to date, as it must be before workers start
    kept: tuple[Kept, ...] = ()  # oldest first. An attempt starts from the last
    unusable: tuple[Whole, ...] = ()
    why_older: str = ""  # than the last step, the chosen state may be
    copied: frozenset[Held] = frozenset()
    released: ReleaseSnapshots = ReleaseSnapshots(0, frozenset())
    has_room: bool = True  # for the running workers' snapshots
    whole: Moment | None = None  # their newest whole one, when the keepers were last asked
    listed_at: float = -1.0  # when that was


class NanState(NamedTuple):
    has_ended_attempt: bool = False  # the last workers ended with weights that were not finite
    skips: tuple[int, ...] = ()  # a step for each batch that is left out before it
    suspects: range = range(0)  # the steps after each of which the workers check all weights
    is_searching: bool = False  # for the one among them that leads to NaN


class Group(NamedTuple):
    """Holds the workers of one attempt. Here and below, each tuple is by rank."""

    attempt: int
    reservations: tuple[Reservation, ...]
    heard: tuple[float, ...]
    sequences: tuple[int, ...]  # of the last batch from each
    requests: tuple[Request | None, ...]
    standings: tuple[Standing | None, ...]
    survivors: frozenset[int]  # ranks, until the first step has ended
    began: float
    asked_at: float = 0.0  # when the last of those came
    sent: int = 0


class Survivor(NamedTuple):
    rank: int  # that it had
    reservation: int
    standing: Standing
    has_halted: bool = False


class Survivors(NamedTuple):
    """Holds the workers that were spared when their attempt ended, until the next begins."""

    attempt: int = 0
    members: tuple[Survivor, ...] = ()
    deadline: float = 0.0  # for all to have halted

    @property
    def have_halted(self) -> bool:
        return all(one.has_halted for one in self.members)


class Loops(NamedTuple):
    boundaries: tuple[int | None, ...] = ()
    steps: tuple[int, ...] = ()
    is_syncing: bool = True  # workers sync at the start of their loop without being asked
    period: int | None = None  # of snapshots, as the workers were told
    pace: Pace = Pace()
    has_stepped: bool = False
    worked_at: float = 0.0  # when a worker last said that it was busy
    step_seconds: float = 0.0  # of the last that was reported
    snapshot_seconds: float = 0.0  # the most that a worker has reported since the last step of all
    exited: frozenset[int] = frozenset()  # from their loops
    has_left: bool = False  # they are unwinding their functions


class Offers(NamedTuple):
    made: tuple[Offer | None, ...] = ()
    due: float | None = None


class Routes(NamedTuple):
    is_checking: bool = False
    checked_at: float = -math.inf  # when the last check began
    cut_since: float | None = None  # when the first of the checks in a row that found a route cut began


@dataclass
class State:
    """Each part is replaced only by the module that its comment names."""

    policy: Policy
    wall: float  # the runtime's clock at the last event
    phase: Phase  # phases.py
    cluster: Cluster  # placing.py
    snapshots: Snapshots  # snapshots.py
    progress: RunProgress = RunProgress()  # progress.py
    wanted: Wanted = Wanted()  # requests.py
    store: StoreState = StoreState()  # store.py
    saves: Saves = Saves()  # saving.py
    nan: NanState = NanState()  # not_finite.py
    wait: Wait = Wait()  # waiting.py
    group: Group | None = None  # workers.py
    survivors: Survivors = Survivors()  # survivors.py
    # These are about the running attempt, and begin anew with each.
    loops: Loops = Loops()  # training.py
    offers: Offers = Offers()  # saving.py
    routes: Routes = Routes()  # routes.py
    suspicion: Suspicion | None = None  # failures.py
    now: float = 0.0  # the machine's own clock, which leaves out the time for which the coordinator was paused
    counter: int = 0  # numbers the listings, the saves and the looks

    @property
    def holders(self) -> tuple[Reservation, ...]:
        """Gives all that may have snapshots."""
        return (*self.cluster.reservations.ready, *self.snapshots.orphans)

    @property
    def is_regrouping(self) -> bool:
        """Tells whether survivors and newcomers have yet to finish their first step together."""
        return bool(self.group and self.group.survivors)

    @property
    def regroup_limit(self) -> float:
        """A regroup that takes much longer than a restart would is given up for one."""
        return min(2 * self.progress.start_seconds + 3 * self.policy.peer_timeout, self.policy.start_limit)

    @property
    def start_limit(self) -> float:
        return self.regroup_limit if self.is_regrouping else self.policy.start_limit

    @property
    def takes_snapshots(self) -> bool:
        return self.policy.snapshot_every != "never" and self.snapshots.has_room

    @property
    def is_failing(self) -> bool:
        return isinstance(self.phase, Stopping) and self.phase.error is not None

    @property
    def is_store_free(self) -> bool:
        return isinstance(self.saves.current, Idle) and self.store.call is None

    @property
    def can_begin_save(self) -> bool:
        return self.is_store_free and self.now >= self.saves.current.deadline

    @property
    def is_saving(self) -> bool:
        """Tells whether a save is in flight that there is no reason to doubt."""
        return isinstance(self.saves.current, Asked | Uploading | Committing) and not self.saves.current.save.is_overdue

    def holds(self, moment: Moment) -> bool:
        """Tells whether the head is from this moment or a later one."""
        return self.store.head.moment is not None and self.store.head.moment >= moment

    def must_upload(self, kept: Kept) -> bool:
        """Tells whether a snapshot is owed as a checkpoint, or is of a best step, and is not saved yet."""
        owed, is_best = self.wanted.owed, kept.moment.step in dict(self.wanted.scores)
        is_owed = kept is self.snapshots.kept[-1] and owed is not None and owed <= kept.moment
        return kept.can_upload and not self.holds(kept.moment) and (is_owed or is_best)


def initial(policy: Policy, now: float) -> State:
    phase, left = Placing(policy.start_timeout, 0.0, 0.0, 5.0), policy.inheritance
    if left is None:
        return State(policy, now, phase, Cluster(), Snapshots())
    return State(policy, now, phase, Cluster(attempts=left.attempt), Snapshots(left.orphans, has_chosen=False))
