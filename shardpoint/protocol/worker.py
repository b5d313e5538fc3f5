"""What a worker's loop needs of the process that it runs in."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol

from shardpoint.format.dtypes import Array
from shardpoint.protocol.config import Config
from shardpoint.protocol.messages import PartWanted, Request, WriteFiles
from shardpoint.runs.reader import Files

ENDLESS = 10**15  # stands for `steps` where the config has none
PartAnswer = Array | str | None  # the values, or the reason why there never will be any, or None for now


def is_in_job_copy(path: str) -> bool:
    """Tells whether a path lies in the temporary copy of a Ray job's working directory."""
    return "/runtime_resources/working_dir_files/" in path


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

    @property
    def steps(self) -> int:
        return self.config.steps or ENDLESS


@dataclass(frozen=True)
class Ticket:
    """Receives the coordinator's answers to one Offer."""

    files: Future[WriteFiles | None] = field(default_factory=Future)  # None if the save is skipped
    ended: threading.Event = field(default_factory=threading.Event)


class Peers(Protocol):
    """Connects a worker to the coordinator and to the other workers."""

    rank: int
    asked: int  # the calls of `ask` so far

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
