"""What workers and their coordinator say to each other. It is plain data, so the coordinator's machine can import it.

A worker that sends a request waits for the reply, and has one request open at most. All workers make the same request
and get the same reply. Every other message needs no reply.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, dataclass_transform

from shardpoint.errors import ShardpointError
from shardpoint.format.manifest import Catalog, Mode, Progress
from shardpoint.format.slices import Slice
from shardpoint.plan.logs import Sums
from shardpoint.plan.reports import Sent
from shardpoint.plan.rules import Rules
from shardpoint.plan.writes import Target

NO_ANSWER = "no answer"  # why a route is cut, where nothing has refused it

Handle = Any  # something large, such as an index, that the machine passes on and never looks into


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Data:
    """Every subclass is a frozen dataclass."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True)(cls)


class Moment(NamedTuple):
    """Says where in a run some state is from. A `break` may leave the step as it was, and other values."""

    step: int
    stopped_before: int = 0  # the `steps` that a `break` or run.stop() cut short
    is_ending: bool = False  # as in Progress

    @classmethod
    def of(cls, progress: Progress) -> "Moment":
        return cls(progress.step, progress.stopped_before or 0, progress.is_ending)


# Requests, each with its replies.


class Ready(Data):
    """The worker waits for the next order of a restore: Check, Load or Proceed."""

    failure: ShardpointError | None = None  # of the order before


class InStore(NamedTuple):
    url: str
    storage_options: dict[str, Any]
    prefix: str


class Check(Data):
    catalog: Catalog
    source: Any = field(repr=False)  # InStore, or what Peers.open_snapshot takes
    rules: Rules | None = None  # of a warm start


class Load(Data):
    """Restores what was last checked."""


class Proceed(Data):
    restored: bool  # from what was last loaded
    progress: Progress | None  # where that is this run's own state, and no warm start
    claim: int | None  # a record of the log that the worker must be able to see
    skips: tuple[int, ...] = ()  # as in Progress
    suspects: range = range(0)  # the steps after each of which all weights are checked


class SyncRequest(Data):
    """The worker is at a sync point: a step boundary at which all workers wait for one Decision."""

    step: int
    save: bool = False
    stop: bool = False
    score: Sums = field(default_factory=dict)
    best_mode: Mode | None = None  # as in Progress


class Decision(Data):
    save: bool = False
    stop: bool = False
    leave: bool = False
    snapshot_every: int | None = None


class Average(Data):
    sums: Sums


class Means(Data):
    values: dict[str, float]


class Barrier(Data):
    """A newcomer has called run.barrier before its loop, where the survivors have long been. They get no reply."""


class Passed(Data):
    """Every newcomer has come to the Barrier."""


class Parked(Data):
    """The worker trains no further, and waits until its state is safe. The reply is SaveNow or GoOn."""

    moment: Moment
    can_save: bool  # false where the state is still the restored one, whose objects may not all exist yet
    is_leaving: bool = False  # by a Decision, and not at the loop's end
    has_returned: bool = False  # the function has, after a `break`


class SaveNow(Data):
    """The worker makes an Offer, and parks again once that save has ended."""


class GoOn(Data):
    leave: bool
    staying: frozenset[int] = frozenset()  # These ranks do not leave. They stay parked until a Halt


class Returned(Data):
    """The function has ended. There is no reply, and the coordinator ends the process."""


class NotFinite(Data):
    """A weight has turned NaN or infinite. One worker alone may find that, and there is no reply."""

    name: str
    step: int
    finite_step: int  # the last after which all weights are known to have been finite
    has_batches: bool  # that could be skipped
    snapshot: Moment | None = None  # the last that this worker took


Request = Ready | SyncRequest | Average | Barrier | Parked | Returned | NotFinite


# Going on in another attempt.


class Standing(Data):
    """Says where a worker could go on in place. It sends one after its first step, and when it leaves its loop."""

    obstacle: str = ""  # why no worker of this program can
    rank: int | None = None  # if it can have no other
    workers: int | None = None  # the same
    starts_together: bool = False  # the program needs all workers before its loop, so no standby may run ahead

    def fits(self, rank: int, workers: int) -> bool:
        return self.rank in (None, rank) and self.workers in (None, workers)


class Halt(Data):
    """The attempt is over. These workers abort their collectives and drop what they have asked. The rest are killed."""

    ranks: frozenset[int]


class Halted(Data):
    """The worker trains no more and writes no snapshot, until it is given another attempt."""

    standing: Standing | None = None  # None if it has not stirred since its last Halted


# Agreeing on a sync point.


class SyncWanted(Data):
    """The worker would like to save, to stop or to log a score."""


class LeaveWanted(Data):
    """The worker would like the run to save and leave at its next sync point."""


class Hold(Data):
    """The worker names its NextBoundary, and does not pass it before SyncAt."""


class NextBoundary(Data):
    step: int


class SyncAt(Data):
    step: int


# A save. Each Offer gets one SaveEnded, and a worker makes no other Offer before that.


class Offer(Data):
    moment: Moment
    report: Handle | None  # None from a worker that is still writing an earlier save


class WriteFiles(Data):
    targets: dict[int, Target]  # by the worker's number for the file
    claim: int  # a record of the log that the worker must be able to see


class Uploaded(Data):
    moment: Moment
    sent: Sent = field(default_factory=Sent)
    error: ShardpointError | None = None


class UploadStalled(Data):
    """The store does not answer even a small request of this worker's."""

    moment: Moment


class SaveEnded(Data):
    """The save was committed, has failed, was skipped or is overdue. Training need not wait for it."""


# News.


class StepDone(Data):
    step: int
    logs: Sums
    seconds: float  # of the step itself
    snapshot_seconds: float  # that the snapshot before it cost, in the foreground and the background
    waited: float  # for that snapshot or save, before the step could begin
    own_seconds: float = 0.0  # of the step, in which the worker cannot have been waiting for the others
    input_seconds: float = 0.0  # of the step, in which it waited for its batch


class LoggedAfterLoop(Data):
    step: int
    logs: Sums


class Skipped(Data):
    step: int
    batch: str  # which, in words


class LoopExited(Data):
    """The program has left its loop by a `break` or an exception."""


class Evaluating(Data):
    """One more batch of a validation has begun."""


class Working(Data):
    """The process has lately computed or printed."""


class Printed(Data):
    text: str
    to_stderr: bool


class Logged(Data):
    level: int
    text: str


class Imported(Data):
    """The worker has imported files of the program's own that the coordinator had not read."""

    sources: dict[str, bytes]  # by path


class Entered(Data):
    """The worker is about to call the training function."""

    imports: tuple[tuple[float, float], ...]  # how many seconds ago each spell of importing began and ended


class NoRoom(Data):
    reason: str


class Failed(Data):
    error: ShardpointError
    may_be_a_peer: bool = False  # it came from an op, and so perhaps from a collective whose other end is gone
    is_passing: bool = False  # it is of a kind that new workers may not meet, even if none has died
    snapshot: Moment | None = None  # the last that this worker took
    retry: str | None = None  # the exception in a line, where recovery.retry_on lists its kind
    is_waiting: bool = False  # the function has not ended, and can go on after a Halt
    is_joining: bool = False  # it came before the first step of workers that did not start together


class PartWanted(Data):
    """One worker asks another for a piece of a sharded variable, as it is where the asker's program stands."""

    name: str
    piece: Slice
    meetings: int  # the collectives and the requests to the coordinator that the asker has made
    writes: int  # its direct writes to the variable since the last of those
