"""What workers and their coordinator say to each other. No TensorFlow, so that both can import it."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from shardpoint.format.manifest import Catalog, Layout, Progress
from shardpoint.plan.rules import Rules
from shardpoint.runs.reader import Files

Sums = dict[str, tuple[float, int]]  # by name: the sum of some elements, and how many they are


def added(reports: list[Sums]) -> Sums:
    totals: Sums = {}
    for name, (total, count) in (item for report in reports for item in report.items()):
        before = totals.get(name, (0.0, 0))
        totals[name] = before[0] + total, before[1] + count
    return totals


def means(reports: list[Sums]) -> dict[str, float]:
    return {name: total / count for name, (total, count) in added(reports).items() if count}


def is_in_job_copy(path: str) -> bool:
    """Whether a path lies in the temporary copy of a Ray job's working directory."""
    return "/runtime_resources/working_dir_files/" in path


@dataclass(frozen=True)
class Settings:
    """Of one attempt: one group of workers, from its start to its end."""

    layout: Layout
    url: str
    storage_options: dict[str, Any] = field(repr=False)
    steps: int
    folder: str = ""  # of the config, as a worker sees it
    resumes: bool = False
    seed: int = 0
    params: dict[str, Any] = field(default_factory=dict)  # as they may be stored
    save_every: int | None = None  # steps; a timer is the coordinator's
    snapshots: bool = False
    best_metric: str | None = None
    compare_replicas: bool = True
    afresh: tuple[str, ...] = ()
    covers: tuple[int | None, ...] = ()  # by rank


class Topic(enum.Enum):
    """Every worker sends one payload, and waits for its answer."""

    RESTORE = enum.auto()  # None, or what the last order failed with -> Check, LOAD or Proceed
    HOLD = enum.auto()  # the next step boundary -> the boundary at which to meet
    MEET = enum.auto()  # Wishes -> Decision
    MEAN = enum.auto()  # Sums -> their means
    SHARES = enum.auto()  # Share -> the path of each file, or None to skip this save
    UPLOADED = enum.auto()  # the keys that are not finite, or a StorageError -> whether it is committed
    RETURNED = enum.auto()  # None, and no answer
    LEFT = enum.auto()  # None, and no answer


class InStore(NamedTuple):
    url: str
    storage_options: dict[str, Any]
    prefix: str


@dataclass(frozen=True)
class Check:
    catalog: Catalog
    source: Any = field(repr=False)  # Stored, or what Peers.open_snapshot takes
    rules: Rules | None = None  # of a warm start


LOAD = "load"


@dataclass(frozen=True)
class Proceed:
    restored: bool  # from what was last loaded
    progress: Progress | None  # where that is this run's own state, and no warm start
    saved: bool  # and a committed checkpoint
    claim: str | None  # the path of a record that every worker must be able to see


@dataclass(frozen=True)
class SyncRequest:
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
class StepDone:
    step: int
    logs: Sums
    seconds: float  # of the step itself
    snapshot_seconds: float  # that the snapshot before it cost, in the foreground and the background
    waited: float  # for that snapshot or save, before the step could begin


@dataclass(frozen=True)
class Busy:
    """A sign of life from something that is no step."""

    in_loop: bool = True


class Peers(Protocol):
    rank: int

    def gather(self, topic: Topic, payload: Any) -> Any: ...

    def tell(self, message: Callable[[], StepDone | Busy]) -> None:
        """The message is made when it is sent, off the training thread."""

    def must_sync(self, step: int, wanted: bool) -> bool:
        """Called at every step boundary. It costs no round trip unless someone wants a meeting."""

    def buffers(self) -> list[Any]:
        """For snapshots; none where they are off."""

    def open_snapshot(self, source: Any) -> Files: ...
