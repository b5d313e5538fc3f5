"""What workers and their coordinator say to each other. It is plain data, so the coordinator's machine can import it.

A worker that sends a request waits for the reply, and has one request open at most. All workers make the same request
and get the same reply. Every other message needs no reply.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardpoint.errors import ShardpointError
from shardpoint.format.manifest import Catalog, Progress
from shardpoint.format.slices import Slice
from shardpoint.plan.logs import Sums
from shardpoint.plan.reports import Sent
from shardpoint.plan.rules import Rules
from shardpoint.plan.writes import Target

Handle = Any  # something large, such as an index, that the machine passes on and never looks into


class Moment(NamedTuple):
    """Says where in a run some state is from. After a `break`, it has the step before, and other values."""

    step: int
    stopped_before: int = 0  # the `steps` that a `break` or run.stop() cut short

    @classmethod
    def of(cls, progress: Progress) -> "Moment":
        return cls(progress.step, progress.stopped_before or 0)


# Requests, each with its replies.


@dataclass(frozen=True)
class Ready:
    """The worker waits for the next order of a restore: Check, Load or Proceed."""

    failure: ShardpointError | None = None  # of the order before


class InStore(NamedTuple):
    url: str
    storage_options: dict[str, Any]
    prefix: str


@dataclass(frozen=True)
class Check:
    catalog: Catalog
    source: Any = field(repr=False)  # InStore, or what Peers.open_snapshot takes
    rules: Rules | None = None  # of a warm start


@dataclass(frozen=True)
class Load:
    """Restores what was last checked."""


@dataclass(frozen=True)
class Proceed:
    restored: bool  # from what was last loaded
    progress: Progress | None  # where that is this run's own state, and no warm start
    claim: int | None  # a record of the log that the worker must be able to see
    skips: tuple[int, ...] = ()  # as in Progress
    suspects: range = range(0)  # the steps after each of which all weights are checked


@dataclass(frozen=True)
class SyncRequest:
    """The worker is at a sync point: a step boundary at which all workers wait for one Decision."""

    step: int
    save: bool = False
    stop: bool = False
    score: Sums = field(default_factory=dict)


@dataclass(frozen=True)
class Decision:
    save: bool = False
    stop: bool = False
    leave: bool = False
    snapshot_every: int | None = None


@dataclass(frozen=True)
class Average:
    sums: Sums


@dataclass(frozen=True)
class Means:
    values: dict[str, float]


@dataclass(frozen=True)
class Parked:
    """The worker trains no further, and waits until its state is safe. The reply is SaveNow or GoOn."""

    moment: Moment
    can_save: bool  # false where the state is still the restored one, whose objects may not all exist yet
    is_leaving: bool = False  # by a Decision, and not at the loop's end
    has_returned: bool = False  # the function has, after a `break`


@dataclass(frozen=True)
class SaveNow:
    """The worker makes an Offer, and parks again once that save has ended."""


@dataclass(frozen=True)
class GoOn:
    leave: bool


@dataclass(frozen=True)
class Returned:
    """The function has ended. There is no reply: the coordinator ends the process."""


@dataclass(frozen=True)
class NotFinite:
    """A weight has turned NaN or infinite. One worker alone may find that, and there is no reply."""

    name: str
    step: int
    finite_step: int  # the last after which all weights are known to have been finite
    has_batches: bool  # that could be skipped
    snapshot: Moment | None = None  # the last that this worker took


Request = Ready | SyncRequest | Average | Parked | Returned | NotFinite


# Agreeing on a sync point.


@dataclass(frozen=True)
class SyncWanted:
    """The worker would like to save, to stop or to log a score."""


@dataclass(frozen=True)
class Hold:
    """The worker names its NextBoundary, and does not pass it before SyncAt."""


@dataclass(frozen=True)
class NextBoundary:
    step: int


@dataclass(frozen=True)
class SyncAt:
    step: int


# A save. Each Offer gets one SaveEnded, and a worker makes no other Offer before that.


@dataclass(frozen=True)
class Offer:
    moment: Moment
    report: Handle | None  # None from a worker that is still writing an earlier save


@dataclass(frozen=True)
class WriteFiles:
    targets: dict[int, Target]  # by the worker's number for the file
    claim: int  # a record of the log that the worker must be able to see


@dataclass(frozen=True)
class Uploaded:
    moment: Moment
    sent: Sent = field(default_factory=Sent)
    error: ShardpointError | None = None


@dataclass(frozen=True)
class UploadStalled:
    """The store does not answer even a small request of this worker's."""

    moment: Moment


@dataclass(frozen=True)
class SaveEnded:
    """The save was committed, has failed, was skipped or is overdue. Training need not wait for it."""


# News.


@dataclass(frozen=True)
class StepDone:
    step: int
    logs: Sums
    seconds: float  # of the step itself
    snapshot_seconds: float  # that the snapshot before it cost, in the foreground and the background
    waited: float  # for that snapshot or save, before the step could begin


@dataclass(frozen=True)
class LoggedAfterLoop:
    step: int
    logs: Sums


@dataclass(frozen=True)
class Skipped:
    step: int
    batch: str  # which, in words


@dataclass(frozen=True)
class LoopExited:
    """The program has left its loop by a `break` or an exception."""


@dataclass(frozen=True)
class Evaluating:
    """One more batch of a validation has begun."""


@dataclass(frozen=True)
class Working:
    """The process has lately computed or printed."""


@dataclass(frozen=True)
class Printed:
    text: str
    to_stderr: bool


@dataclass(frozen=True)
class Logged:
    level: int
    text: str


@dataclass(frozen=True)
class Imported:
    sources: dict[str, int]  # the checksum of each of the program's own files that the worker runs


@dataclass(frozen=True)
class Entered:
    """The worker is about to call the training function."""

    imports: tuple[tuple[float, float], ...]  # how many seconds ago each spell of importing began and ended


@dataclass(frozen=True)
class NoRoom:
    reason: str


@dataclass(frozen=True)
class Failed:
    error: ShardpointError
    may_be_a_peer: bool = False  # it came from an op, and so perhaps from a collective whose other end is gone
    is_passing: bool = False  # it is of a kind that new workers may not meet, even if none has died
    snapshot: Moment | None = None  # the last that this worker took
    retry: str | None = None  # the exception in a line, where recovery.retry_on lists its kind


@dataclass(frozen=True)
class PartWanted:
    """One worker asks another for a piece of a sharded variable, as it is where the asker's program stands."""

    name: str
    piece: Slice
    meetings: int  # the collectives and the requests to the coordinator that the asker has made
    writes: int  # its direct writes to the variable since the last of those
