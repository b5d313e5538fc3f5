"""Tells of each thing that happens in a run: on the screen, in RUN/events/ and RUN/status/, and in Ray's metrics."""

import logging
import time
from collections import defaultdict
from typing import Any, assert_never

from ray.util.metrics import Counter, Gauge

from shardpoint.errors import ReplacedError
from shardpoint.format.manifest import Progress
from shardpoint.format.records import as_numbers, storable
from shardpoint.plan.logs import means
from shardpoint.protocol.config import Config
from shardpoint.protocol.messages import Entered, Printed, Skipped, StepDone
from shardpoint.stores.store import Store
from shardpoint_orchestrator import output
from shardpoint_orchestrator.config.secrets import redactor
from shardpoint_orchestrator.machine import commands as c
from shardpoint_orchestrator.machine.events import IntervalChosen
from shardpoint_orchestrator.report.account import slowness
from shardpoint_orchestrator.report.journal import Journal
from shardpoint_orchestrator.report.logbook import Logbook
from shardpoint_orchestrator.runtime.display import Display, OnLog
from shardpoint_orchestrator.runtime.heartbeat import Heartbeat
from shardpoint_orchestrator.runtime.interval import Interval
from shardpoint_orchestrator.runtime.stragglers import Stragglers
from shardpoint_orchestrator.runtime.threads import Post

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


class Observer:
    """Nothing here blocks but `close`."""

    def __init__(
        self,
        store: Store,
        display: Display,
        heartbeat: Heartbeat,
        logbook: Logbook,
        post: Post,
        on_log: OnLog,
        config: Config,
        params: dict[str, str],
        began: float,
    ) -> None:
        """`began` is the time at which the command did."""
        self._heartbeat, self.logbook, self._post, self._on_log = heartbeat, logbook, post, on_log
        self._interval = Interval() if config.checkpoint.every == "auto" else None
        self._stragglers, self._named, self._is_first = Stragglers(()), set[int](), True
        self._reviewed_at = 0.0
        self._display, self._journal, self._given = display, Journal(store), (config.seed, params)
        tags = {"run": redactor.text(store.url)}
        self._gauges = {
            name: Gauge(f"shardpoint_{name}", text, ("run",)).set_default_tags(tags) for name, text in _GAUGES.items()
        }
        self._failures = Counter("shardpoint_failures", "Failures recovered from", ("run",)).set_default_tags(tags)
        self._failed_at: float | None = None
        self._step = self._workers = 0
        self._reports: dict[tuple[int, bool], list[c.Reported]] = defaultdict(list)
        self._said: set[str] = set()
        self._entered: dict[str, Any] = {}
        self._journal.add("start", time=round(began, 4))

    def close(self, end: c.Exit) -> None:
        self._review()
        self._choose_interval()
        self._journal.add("end", outcome=end.outcome)
        if isinstance(end.error, ReplacedError):
            self._journal.claim = None
        self._journal.close(patience=1 if end.store_is_away else 30 if end.outcome == "finished" else 5)

    def tick(self) -> None:
        self._gauges["step"].set(self._step)
        self._journal.tick()
        if time.monotonic() - self._reviewed_at > 1:
            self._review()

    def tell(self, notice: c.Notice) -> None:
        match notice:
            case c.Say(text, is_warning, once):
                if text not in self._said:
                    logger.log(logging.WARNING if is_warning else logging.INFO, "%s", text)
                if once:
                    self._said.add(text)
            case Printed(text, to_stderr):
                self._display.relay(text, to_stderr)
            case Entered(imports):
                self._entered = {"entered": round(time.time(), 4), "imports": imports}  # of the last worker
            case c.Started():
                self._started(notice)
            case c.WentBack():
                self._went_back(notice)
            case c.Reported():
                self._reported(notice)
            case c.Saved():
                self._saved(notice)
            case c.Answered(name, step):
                self._heartbeat.answer(name, step)
            case c.Recovering(cause, step, kind, details):
                self._heartbeat.failed(cause + details)
                self._failed_at = self._failed_at or time.monotonic()
                self._failures.inc()
                logger.warning("%s. %s", cause, "Rolling back" if kind in ("rollback", "search") else "Recovering")
                self._journal.add(kind, step=step, cause=redactor.text(cause + details)[:2000])
            case Skipped(step, batch):
                logger.warning("skipping a batch before step %d, as it led to NaN or infinity: %s", step, batch)
                self._journal.add("skip", step=step, cause=f"skipped {batch}")
            case c.Regrouping(cause):
                logger.info("Regrouping: %s", cause)
                self._heartbeat.tell(state="recovering", hosts=[])
                self._journal.add("resize", step=self._step, cause=cause)
            case c.Restarting(reason):
                logger.info("Restarting all workers, as %s", reason)
                self._journal.add("restart", cause=redactor.text(reason)[:2000])
            case c.StoodBy(where, seconds, memory):
                self._journal.add("standby", where=redactor.text(where), seconds=round(seconds, 2), memory=memory)
            case _:
                assert_never(notice)

    def _started(self, start: c.Started) -> None:
        self._step, workers = start.progress.step if start.progress else 0, len(start.hosts)
        if start.progress:
            before = output.workers(start.workers_before)
            layout = f"on {before}" if workers == start.workers_before else f"going from {before} to {workers}"
            layout += f", of which {start.survivors} kept running" * bool(start.survivors)
            logger.info("Resumed at step %d from %s, %s", self._step, start.where, layout)
            if not self._workers:
                _name_changes(start.progress, *self._given)
        else:
            source = f", from {start.where}" * bool(start.where)
            logger.info("Starting a new run on %s%s", output.workers(workers), source)
        self._heartbeat.losses += self._failed_at is not None and start.source != "snapshot"
        self._workers, self._stragglers, self._is_first = workers, Stragglers(start.hosts), True
        self.logbook.has_claimed = True
        self._heartbeat.restart(self._step, list(start.hosts), start.claim)
        self._reports.clear()
        self._display.restart(self._step, saved=start.source == "checkpoint")
        self._gauges["workers"].set(workers)
        self._gauges["restore_seconds"].set(start.seconds)
        self._journal.claim = start.claim
        no_newcomer = {"entered": round(time.time() - start.seconds, 4), "imports": ()}
        times, self._entered = {**(self._entered or no_newcomer), "restoring": round(start.seconds, 4)}, {}
        self._journal.add(
            "attempt", step=self._step, workers=workers, source=start.source, survivors=start.survivors, **times
        )

    def _went_back(self, back: c.WentBack) -> None:
        """The failure has had its own warning."""
        if back.last > back.step:
            logger.info("The run is going back from step %d to step %d: %s", back.last, back.step, back.reason)
        else:
            logger.info("So any step after %d is done again: %s", back.step, back.reason)

    def _reported(self, report: c.Reported) -> None:
        key = report.step, report.done is None
        self._reports[key].append(report)
        if len(self._reports[key]) < self._workers:
            return
        reports = sorted(self._reports.pop(key), key=lambda one: one.rank)
        logs = means(one.logs for one in reports)
        if logs:
            self._on_log(report.step, logs)
        if report.done:
            self._step_done(report.done, [one.done for one in reports if one.done], logs)
        elif logs:
            figures = "  ".join(f"{name} {value:.4f}" for name, value in logs.items())
            logger.info("After step %d:  %s", report.step, figures)
            self._journal.add("logs", step=report.step, logs=storable(logs))

    def _step_done(self, done: StepDone, of_all: list[StepDone], logs: dict[str, float]) -> None:
        self._step = done.step
        if self._failed_at is not None:
            seconds, self._failed_at = time.monotonic() - self._failed_at, None
            self._gauges["recovery_seconds"].set(seconds)
            logger.info("Recovered in %.1f s", seconds)
        self._display.step(done.step, logs)
        self._heartbeat.stepped(done.step)
        times = {"seconds": round(done.seconds, 6), "waited": round(done.waited, 6)}
        times["input"] = round(max(one.input_seconds for one in of_all), 6)
        self._journal.add("step", step=done.step, **times, logs=storable(logs))
        if not self._is_first:  # which traces
            self._stragglers.add(of_all)
            if self._interval:
                self._interval.stepped(done.seconds + done.waited)
                self._choose_interval()
        self._is_first = False

    def _review(self) -> None:
        straggler, self._reviewed_at = self._stragglers.straggler(), time.monotonic()
        self._heartbeat.note(straggler=straggler, input_share=self._stragglers.input_share())
        if straggler and straggler.worker not in self._named:
            self._named.add(straggler.worker)
            logger.warning("%s", slowness(straggler.model_dump()))
            self._journal.add("straggler", step=self._step, **straggler.model_dump())

    def _choose_interval(self) -> None:
        choice = self._interval and self._interval.choose(self._heartbeat.trained_seconds, self._heartbeat.losses)
        if choice:
            self._post(IntervalChosen(choice.seconds))
            self._journal.add("interval", **choice._asdict())

    def _saved(self, saved: c.Saved) -> None:
        entry, seconds = saved.entry, saved.seconds
        if self._interval:
            self._interval.saved(seconds)
        for name, value in (("saved_step", entry.step), ("save_seconds", seconds), ("save_bytes", entry.size)):
            self._gauges[name].set(value)
        sent = f" ({output.size(entry.size - entry.reused)} of it new)" * bool(entry.reused)
        self._display.checkpoint(
            entry.step, as_numbers(entry.metrics), f"{output.size(entry.size)}{sent} in {seconds:.2f} s"
        )
        self._journal.add("checkpoint", step=entry.step, seconds=round(seconds, 4), size=entry.size)
        self._journal.flush()  # so that a kill leaves no gap in the curves before the step that resumes


def _name_changes(before: Progress, seed: int, params: dict[str, str]) -> None:
    if before.seed not in (None, seed):
        logger.info("The seed was %d and is now %d", before.seed, seed)
    for name in sorted({*before.param_digests, *params}) if before.seed is not None else ():
        if before.param_digests.get(name) != params.get(name):
            logger.info("params.%s has changed since the checkpoint, and the function gets the new value", name)
