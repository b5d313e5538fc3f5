"""Tells of each thing that happens in a run: on the screen, in RUN/events/, and in Ray's metrics."""

import logging
import time
from types import TracebackType
from typing import Self

from ray.util.metrics import Counter, Gauge

from shardpoint.errors import ReplacedError, StorageError
from shardpoint.format.records import CheckpointEntry, storable
from shardpoint.stores.store import Store
from shardpoint.training.protocol import StepDone
from shardpoint_orchestrator import output
from shardpoint_orchestrator.config.secrets import redactor
from shardpoint_orchestrator.report.journal import Journal
from shardpoint_orchestrator.runtime.display import Display
from shardpoint_orchestrator.runtime.signals import InterruptedRunError
from shardpoint_orchestrator.runtime.starting import Start

logger = logging.getLogger("shardpoint")

_GAUGES = {
    "step": "The last finished step",
    "workers": "Workers in the current attempt",
    "saved_step": "The step of the last checkpoint",
    "save_seconds": "From the last save's snapshot to its commit",
    "save_bytes": "The size of the last checkpoint",
    "restore_seconds": "What the last restore took",
    "recovery_seconds": "From the last failure to the next finished step",
}


def _workers(count: int) -> str:
    return f"{count} worker" + "s" * (count != 1)


class Observer:
    def __init__(self, store: Store, display: Display) -> None:
        self._display, self._journal = display, Journal(store)
        tags = {"run": redactor.text(store.url)}
        self._gauges = {
            name: Gauge(f"shardpoint_{name}", text, ("run",)).set_default_tags(tags) for name, text in _GAUGES.items()
        }
        self._failures = Counter("shardpoint_failures", "Failures recovered from", ("run",)).set_default_tags(tags)
        self._failed_at: float | None = None
        self._step = 0
        self._journal.add("start")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        outcome = "finished" if error is None else "interrupted" if isinstance(error, InterruptedRunError) else "failed"
        self._journal.add("end", outcome=outcome)
        if isinstance(error, ReplacedError):
            self._journal.claim = None
        self._journal.close(patience=1 if isinstance(error, StorageError | KeyboardInterrupt) else 30)

    def tick(self) -> None:
        self._gauges["step"].set(self._step)
        self._journal.tick()

    def restored(self, seconds: float) -> None:
        self._gauges["restore_seconds"].set(seconds)

    def started(self, start: Start, workers: int, claim: int) -> None:
        self._step = start.progress.step if start.progress else 0
        if start.manifest:
            change = f"{_workers(start.manifest.layout.workers)} to {workers}"
            logger.info("Resumed at step %d from %s, going from %s", self._step, start.where, change)
        else:
            logger.info("Starting a new run on %s%s", _workers(workers), f", from {start.where}" * bool(start.where))
        self._display.restart(self._step, saved=start.source == "checkpoint")
        self._gauges["workers"].set(workers)
        self._journal.claim = self._journal.claim or claim
        self._journal.add("attempt", step=self._step, workers=workers, source=start.source)

    def step_done(self, report: StepDone, logs: dict[str, float]) -> None:
        self._step = report.step
        if self._failed_at is not None:
            seconds, self._failed_at = time.monotonic() - self._failed_at, None
            self._gauges["recovery_seconds"].set(seconds)
            logger.info("Recovered in %.1f s", seconds)
        self._display.step(report.step, logs)
        times = {"seconds": round(report.seconds, 6), "waited": round(report.waited, 6)}
        self._journal.add("step", step=report.step, **times, logs=storable(logs))

    def logged(self, step: int, logs: dict[str, float]) -> None:
        if logs:
            logger.info("After step %d:  %s", step, "  ".join(f"{name} {value:.4f}" for name, value in logs.items()))
            self._journal.add("logs", step=step, logs=storable(logs))

    def committed(self, kept: CheckpointEntry, seconds: float) -> None:
        for name, value in (("saved_step", kept.step), ("save_seconds", seconds), ("save_bytes", kept.size)):
            self._gauges[name].set(value)
        metrics = {name: float("nan" if value is None else value) for name, value in kept.metrics.items()}
        self._display.checkpoint(kept.step, metrics, f"{output.size(kept.size)} in {seconds:.2f} s")
        self._journal.add("checkpoint", step=kept.step, seconds=round(seconds, 4), size=kept.size)
        self._journal.flush()  # so that a kill leaves no gap in the curves before the step that resumes

    def failed(self, cause: str, step: int) -> None:
        self._failed_at = self._failed_at or time.monotonic()
        self._failures.inc()
        logger.warning("%s. Recovering", cause.partition("\n")[0].removesuffix(", as the training function raised:"))
        self._journal.add("failure", step=max(step, 0), cause=redactor.text(cause)[:2000])

    def resizing(self, cause: str) -> None:
        logger.info("Regrouping: %s", cause)
        self._journal.add("resize", step=self._step, cause=cause)
