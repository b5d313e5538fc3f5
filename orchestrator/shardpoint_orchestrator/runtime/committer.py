"""The coordinator's half of each save, off its main thread; and what it does while the store is away."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol

from shardpoint.errors import DivergedError, StorageError
from shardpoint.format.records import CheckpointEntry, storable
from shardpoint.plan.reports import Assembly, WorkerReport, assemble, disagreement
from shardpoint.runs.commit import commit, destinations
from shardpoint.runs.writer import Writer
from shardpoint.training.protocol import Topic
from shardpoint_orchestrator.config.keys import Config

logger = logging.getLogger("shardpoint")

_RETRY_SECONDS = 0.5
_RESAVE_SECONDS = 10.0


class Workers(Protocol):
    def answer(self, topic: Topic, value: Any) -> None: ...

    def answer_each(self, topic: Topic, values: list[Any]) -> None: ...


@dataclass(frozen=True)
class _Save:
    folder: str
    assembly: Assembly
    metrics: dict[str, float]
    began: float


class Committer:
    """Only its one thread uses the writer while workers train, so that what it does happens in order."""

    def __init__(self, writer: Writer, config: Config, committed: Callable[[CheckpointEntry, float], None]) -> None:
        self._writer, self._config, self._committed = writer, config, committed
        self._thread = ThreadPoolExecutor(1, "shardpoint-commit")
        self._tasks: list[Future[None]] = []
        self._save: _Save | None = None
        self._outage: tuple[float, StorageError] | None = None
        self._probe: Future[None] | None = None
        self._closed = threading.Event()
        self._has_warned_of_replicas = False
        self.is_saving = False
        self.began_at = time.monotonic()  # of the last save, however it went

    def expect(self) -> None:
        """The workers have begun a save, or been told to."""
        self.is_saving, self.began_at = True, time.monotonic()

    @property
    def owes_a_retry(self) -> bool:
        """A save failed, the store answers again, and the next regular one may be hours away."""
        return self._outage is not None and not self.is_away and time.monotonic() - self.began_at > _RESAVE_SECONDS

    def begin(self, workers: Workers, shares: list[WorkerReport], metrics: dict[str, float]) -> None:
        if self.is_away:  # training must not wait for the store
            workers.answer(Topic.SHARES, None)
            self._end()
        else:
            self.expect()
            self._tasks.append(self._thread.submit(self._begin, workers, shares, metrics))

    def finish(self, workers: Workers, outcomes: list[list[str] | StorageError]) -> None:
        self._tasks.append(self._thread.submit(self._finish, workers, outcomes))

    def check(self) -> None:
        """Raises what has failed for good."""
        for task in [task for task in self._tasks if task.done()]:
            self._tasks.remove(task)
            task.result()
        limit = self._config.recovery.outage_timeout
        if (outage := self._outage) and time.monotonic() - outage[0] > limit.total_seconds():
            raise StorageError(f"saves have failed for longer than recovery.outage_timeout ({limit}): {outage[1]}")

    def drain(self) -> None:
        """Lets a commit that is under way end, and forgets a save whose workers are gone."""
        while any(task is not self._probe for task in self._tasks):
            self.check()
            time.sleep(0.005)
        self._end()

    @property
    def is_away(self) -> bool:
        return self._probe is not None and not self._probe.done()

    def close(self) -> None:
        self._closed.set()
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _end(self) -> None:
        self._save, self.is_saving = None, False

    def _begin(self, workers: Workers, shares: list[WorkerReport], metrics: dict[str, float]) -> None:
        began, assembly = time.monotonic(), assemble(shares)
        if problem := disagreement(shares):
            if self._config.checkpoint.replica_check == "error":
                raise DivergedError(f"step {shares[0].progress.step} was not saved: {problem}")
            if not self._has_warned_of_replicas:
                logger.warning("%s. Each worker's share is saved from its own copy", problem.partition(". Every")[0])
                self._has_warned_of_replicas = True
        try:
            self._save = _Save(self._writer.begin(shares[0].progress.step), assembly, metrics, began)
        except StorageError as error:
            self._failed(error)
            workers.answer(Topic.SHARES, None)
            return
        workers.answer_each(Topic.SHARES, destinations(assembly, self._save.folder, len(shares)))

    def _finish(self, workers: Workers, outcomes: list[list[str] | StorageError]) -> None:
        save, non_finite = self._save, []
        assert save is not None
        try:
            for outcome in outcomes:
                if isinstance(outcome, StorageError):
                    raise outcome
                non_finite += outcome
            kept = commit(self._writer, save.folder, save.assembly, storable(save.metrics), non_finite)
        except StorageError as error:
            self._failed(error)
            workers.answer(Topic.UPLOADED, False)
            return
        if self._outage:
            logger.info("Saves work again")
        self._outage = None
        self._end()
        workers.answer(Topic.UPLOADED, True)
        self._committed(kept, time.monotonic() - save.began)
        self._writer.tidy()

    def _failed(self, error: StorageError) -> None:
        if self._outage is None:
            logger.warning(
                "a save failed: %s. Training goes on for up to %s while it is tried again",
                error,
                self._config.recovery.outage_timeout,
            )
        self._outage = self._outage[0] if self._outage else time.monotonic(), error
        self._end()
        self._probe = self._thread.submit(self._renew)
        self._tasks.append(self._probe)

    def _renew(self) -> None:
        """Saves are skipped for as long as this tries."""
        while not self._closed.wait(_RETRY_SECONDS):
            with contextlib.suppress(StorageError):
                self._writer.renew()
                self._writer.tidy()  # a full disk needs the failed save's files gone
                return
