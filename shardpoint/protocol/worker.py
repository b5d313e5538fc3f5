"""What a Run needs of the process that it is in. No TensorFlow, so that the coordinator can import it."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from shardpoint.format.manifest import Layout
from shardpoint.protocol.messages import PartWanted, Request, WriteFiles
from shardpoint.runs.reader import Files

ENDLESS = 10**15  # stands for `steps` where the config has none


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
    run_id: str = ""
    folder: str = ""  # of the config, as a worker sees it
    resumes: bool = False
    seed: int = 0
    params: dict[str, Any] = field(default_factory=dict)  # as they may be stored
    save_every: int | None = None  # steps; a timer is the coordinator's
    snapshots: bool = False
    best_metric: str | None = None
    compare_replicas: bool = True
    on_nan: Literal["stop", "rollback", "continue"] = "stop"
    afresh: tuple[str, ...] = ()
    covers: tuple[int | None, ...] = ()  # by rank
    grows_to: int | None = None  # the most workers, in a run that may be resized


@dataclass(frozen=True)
class Ticket:
    """The coordinator's answers to one Offer."""

    files: Future[WriteFiles | None] = field(default_factory=Future)  # None if the save is skipped
    ended: threading.Event = field(default_factory=threading.Event)


class Peers(Protocol):
    rank: int
    asked: int  # the calls of `ask` so far

    def ask(self, request: Request) -> Any:
        """Waits until every worker has made the request, and gives the coordinator's reply."""

    def send(self, message: Any) -> None: ...

    def tell(self, message: Callable[[], Any]) -> None:
        """For routine news. The message is made when it is sent, off the training thread."""

    def must_sync(self, step: int, wanted: bool) -> bool:
        """Called at every step boundary. It costs no round trip unless someone wants a sync point."""

    def new_ticket(self) -> Ticket:
        """For the Offer that follows."""

    def buffers(self) -> list[Any]:
        """For snapshots; none where they are off."""

    def open_snapshot(self, source: Any) -> Files: ...

    def fetch(self, rank: int, wanted: PartWanted) -> Any:
        """Gives another worker's answer, or None if it has none yet."""

    def answer_with(self, answer: Callable[[PartWanted], Any]) -> None:
        """Says how this worker answers the others' `fetch`."""
