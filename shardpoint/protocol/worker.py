"""What a worker's loop needs of the process that it runs in."""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, Protocol

from shardpoint.format.dtypes import Array
from shardpoint.protocol.config import Config
from shardpoint.protocol.messages import PartWanted, Request, Standing, WriteFiles
from shardpoint.runs.reader import Files

ENDLESS = 10**15  # stands for `steps` where the config has none
PartAnswer = Array | str | None  # the values, or the reason why there never will be any, or None for now


def is_in_job_copy(path: str) -> bool:
    """Tells whether a path lies in the temporary copy of a Ray job's working directory."""
    return "/runtime_resources/working_dir_files/" in path


class Trial(NamedTuple):
    """Marks a temporary run of `run --debug` or `drill`. Its exports and Keras's files must not replace real ones."""

    kill_after: int | None = None  # the step after which all workers of the first attempt die
    leave_after: int | None = None  # the step after which the run saves and leaves


@dataclass(frozen=True)
class Settings:
    """The coordinator gives these to all workers of one attempt."""

    config: Config = field(repr=False)
    workers: int = 1
    run_id: str = ""
    folder: str = ""  # of the config, as a worker sees it
    resumes: bool = False
    param_digests: dict[str, str] = field(default_factory=dict)
    covers: tuple[int | None, ...] = ()  # by rank
    finished_at: int | None = None  # the step, if the run had finished when the command began
    survivors: frozenset[int] = frozenset()  # the ranks of the workers that have stayed from the attempt before
    is_together: bool = True  # whether all workers begin the function now, so that they can meet anywhere in it
    trial: Trial | None = None

    @property
    def steps(self) -> int:
        return self.config.steps or ENDLESS


class HaltedError(BaseException):
    """Interrupts a worker whose attempt is over. A program's `except Exception` must not catch it."""


@dataclass(frozen=True)
class Ticket:
    """Receives the coordinator's answers to one Offer."""

    files: Future[WriteFiles | None] = field(default_factory=Future)  # None if the save is skipped
    ended: threading.Event = field(default_factory=threading.Event)


class DataPlan(NamedTuple):
    """Holds what the plan of a ray.data.Dataset shows."""

    inputs: list[str]  # something for each of its files that changes when the file does
    calls_python: bool
    unordered: str | None  # an operation that leaves its rows in no fixed order
    sorted_by: Sequence[str] = ()  # columns, which look the same in whatever order rows with equal keys come


class Feed(Protocol):
    """Executes Ray Data on worker 0, and carries pieces from there. A line is the pieces of one reading, in order."""

    def plan_of(self, dataset: object) -> DataPlan: ...

    def blocks(self, dataset: object, passes: int) -> Iterator[Any]:
        """Gives the Arrow tables of the pass that follows so many."""

    def joined(self, blocks: list[Any]) -> Any:
        """Blocks may differ in their types, as when one has images of a single size."""

    def new_name(self) -> int:
        """Gives a number from which a source names its lines. Every worker must ask in the same order."""

    def hand_out(self, line: object, rank: int, piece: object) -> None:
        """It waits while that worker is several pieces behind."""

    def received(self, line: object, rank: int) -> Iterator[Any]: ...


class Peers(Protocol):
    """Connects a worker to the coordinator and to the other workers, for one attempt.

    Once that is over, the calls that wait raise HaltedError.
    """

    rank: int
    settings: Settings
    is_halted: bool
    asked: int  # the calls of `ask` so far

    @property
    def feed(self) -> Feed: ...

    def ask(self, request: Request) -> Any:
        """Waits until every worker has made the request, and gives the coordinator's reply."""

    def send(self, message: object) -> None: ...

    def tell(self, message: Callable[[], object]) -> None:
        """Sends routine news. The message is made when it is sent, off the training thread."""

    def must_sync(self, step: int, wanted: bool) -> bool:
        """Tells whether a step boundary is a sync point. That costs no round trip unless someone wants one."""

    def new_ticket(self) -> Ticket:
        """Gives the ticket of the Offer that follows."""

    def buffers(self) -> Sequence[Any]:
        """Gives the shared memory for snapshots, or nothing where they are off."""

    def keep_files(self, is_last: bool = False) -> None:
        """Makes the files that the program has written safe, where they would be lost with a job's folder."""

    def open_snapshot(self, source: Any) -> Files: ...

    def fetch(self, rank: int, wanted: PartWanted) -> PartAnswer: ...

    def answer_with(self, answer: Callable[[PartWanted], PartAnswer]) -> None:
        """Says how this worker answers the others' `fetch`."""


class Process(Protocol):
    """Is the process that a worker runs in. It may begin as a standby, and may serve one attempt after another."""

    expected: tuple[int, Settings]  # the rank and the settings with which it begins the function

    @property
    def is_standby(self) -> bool: ...

    def peers(self, where: str) -> Peers:
        """Waits until it has an attempt. `where` tells people why a standby goes no further."""

    def connect(self) -> Hashable:
        """Joins the attempt's group of collectives. Traces that were made for another result are of no use."""

    def suspect_peer(self, error: BaseException) -> bool:
        """Tells whether an error may come from the loss of a peer. If so, it is reported and a Halt may follow."""

    def wait_for_halt(self) -> None: ...

    def leave(self, standing: Standing) -> None:
        """Ends its part in an attempt that was halted."""

    def give_up(self, reason: str) -> NoReturn:
        """Has the coordinator restart all workers."""
