"""One group of workers, from its start to its end: the coordinator's loop over what they say."""

import enum
import logging
import time
from collections import defaultdict
from datetime import timedelta
from typing import Any

from shardpoint.errors import StorageError, UsageError
from shardpoint.training.protocol import Busy, Decision, StepDone, SyncRequest, Topic, means
from shardpoint_orchestrator.machine.pace import Pace
from shardpoint_orchestrator.runtime import ray_private
from shardpoint_orchestrator.runtime.context import Context
from shardpoint_orchestrator.runtime.group import Gathered, Group, WorkerLostError
from shardpoint_orchestrator.runtime.reservations import is_ready
from shardpoint_orchestrator.runtime.snapshots import Snapshots
from shardpoint_orchestrator.runtime.starting import Start
from shardpoint_workers.messages import Failed, Logged, NoRoom, Printed, SnapshotTaken, SyncWanted

logger = logging.getLogger("shardpoint")

_SILENCE_SECONDS = 3.0  # after which a worker counts as frozen, once its peers have failed
_BLAME_SECONDS = 1.5  # for the true cause to show, after a worker has reported a failed collective
_CLUSTER_SECONDS = 1.0  # between looks at the cluster


class Ending(enum.Enum):
    FINISHED = "finished"
    SIGNAL = "interrupted"
    GROW = "more workers are available"
    DRAIN = "a node is draining"


class Attempt:
    def __init__(self, context: Context, group: Group) -> None:
        self._context, self._group, self._config = context, group, context.config
        self.snapshots = Snapshots(len(group))
        self.step: int | None = None  # the last that every worker has finished; None before the loop
        self.has_stepped = False
        self._pace = Pace()
        self._reports: dict[tuple[int, bool], list[StepDone]] = defaultdict(list)
        self._logs: dict[int, dict[str, float]] = {}  # of the last steps that a save may still be of
        self._said: set[str] = set()
        self._is_meeting = True  # the workers meet at the start of their loop without being asked
        self._period: int | None = None
        self._leaving: Ending | None = None
        self._ending: Ending | None = None
        self._answers: list[Any] | None = None
        self._progress_at: list[float | None] = [None] * len(group)  # None while no step is expected
        self._steps_of = [0] * len(group)
        self._suspicion: tuple[float, int, Failed] | None = None
        self._looked_at = 0.0
        self._has_released = False

    def ask(self, order: Any) -> list[Any]:
        """Gives the workers an order while they restore, or with None waits for them to be ready for the first."""
        if order is not None:
            self._group.answer(Topic.RESTORE, order)
        self._answers = None
        while self._answers is None:
            self.turn()
        return self._answers

    def run(self, start: Start) -> Ending:
        self._steps_of = [start.progress.step if start.progress else 0] * len(self._group)
        while self._ending is None:
            self.turn()
        return self._ending

    def turn(self) -> None:
        for rank, message in self._group.receive():
            self._handle(rank, message)
        self._context.committer.check()
        self._context.leave_if_nothing_is_unsaved(in_loop=self.step is not None)
        self._look_for_failure()
        if time.monotonic() - self._looked_at > _CLUSTER_SECONDS:
            self._looked_at = time.monotonic()
            self._look_at_cluster()
        if self._context.signals.received:
            self._leaving = Ending.SIGNAL
        if self._leaving or self._is_save_due() or self._snapshot_period() != self._period:
            self._call_meeting()

    def _handle(self, rank: int, message: Any) -> None:
        match message:
            case StepDone():
                self._step_done(rank, message)
            case SnapshotTaken():
                self.snapshots.add(rank, message)
                if not self._has_released and self.snapshots.has_whole_one():
                    self._has_released = True
                    self._context.adopt_snapshots(self.snapshots)
            case Gathered(topic, payloads):
                self._gathered(topic, payloads)
            case Busy(in_loop):
                self._progress_at[rank] = time.monotonic() if in_loop and self._progress_at[rank] else None
            case SyncWanted():
                self._call_meeting()
            case Printed(text, to_stderr):
                self._context.display.relay(f"[worker {rank}] {text}" if rank else text, to_stderr)
            case Logged(level, text) if text not in self._said:
                self._said.add(text)
                logger.log(level, "%s", text)
            case NoRoom(reason) if self._context.takes_snapshots:
                self._context.takes_snapshots = False
                logger.warning("no snapshots in memory (%s). A failure will go back to the last checkpoint", reason)
            case Failed(error, may_be_a_peer):
                if may_be_a_peer:
                    if self._suspicion is None or (self._suspicion[2].is_passing and not message.is_passing):
                        self._suspicion = time.monotonic(), rank, message
                elif isinstance(error, StorageError) and self._context.has_trained:
                    raise WorkerLostError(f"worker {rank}: {error}")
                else:
                    raise self._context.blame(rank, error)

    def _gathered(self, topic: Topic, payloads: list[Any]) -> None:
        match topic:
            case Topic.RESTORE:
                self._answers = payloads
            case Topic.HOLD:
                self._group.answer(topic, max(payloads))
            case Topic.MEET:
                self._group.answer(topic, self._decide(payloads))
            case Topic.MEAN:
                self._group.answer(topic, means(payloads))
            case Topic.SHARES:
                step = payloads[0].progress.step
                metrics = {**self._context.scores.get(step, {}), **self._logs.get(step, {})}
                self._context.committer.begin(self._group, payloads, metrics)
            case Topic.UPLOADED:
                self._context.committer.finish(self._group, payloads)
            case Topic.RETURNED:
                self._ending = Ending.FINISHED
            case Topic.LEFT:
                self._ending = self._leaving

    def _step_done(self, rank: int, report: StepDone) -> None:
        if report.seconds:
            self._progress_at[rank], self._steps_of[rank] = time.monotonic(), report.step
        key = report.step, bool(report.seconds)
        self._reports[key].append(report)
        if len(self._reports[key]) < len(self._group):
            return
        reports = self._reports.pop(key)
        logs = means([report.logs for report in reports])
        self._logs.setdefault(report.step, {}).update(logs)
        self._logs.pop(report.step - 10_000, None)
        if not report.seconds:  # logged after the loop
            self._context.observer.logged(report.step, logs)
            return
        self._pace.observe(reports)
        self._context.step_done(report, logs)
        if not self.has_stepped and self._config.recovery.standby:
            self._context.pool.warm_up(self._group.seats)
        self.step, self.has_stepped = report.step, True

    def _call_meeting(self) -> None:
        if not self._is_meeting:
            self._is_meeting = True
            self._group.hold()

    def _is_save_due(self) -> bool:
        every, committer = self._config.checkpoint.every, self._context.committer
        if committer.is_saving or not self.has_stepped:
            return False
        elapsed = timedelta(seconds=time.monotonic() - committer.began_at)
        return committer.owes_a_retry or (isinstance(every, timedelta) and elapsed >= every)

    def _snapshot_period(self) -> int | None:
        every = self._config.recovery.snapshot_every
        return None if not self._context.takes_snapshots else every if isinstance(every, int) else self._pace.period

    def _decide(self, wishes: list[SyncRequest]) -> Decision:
        step, score = wishes[0].step, means([wish.score for wish in wishes])
        self._is_meeting, self._period = False, self._snapshot_period()
        context, save = self._context, self._is_save_due() or any(wish.save for wish in wishes)
        if self.step is None:
            self.step, save = step, save or context.owes_a_save(step)
            context.scores = {at: known for at, known in context.scores.items() if at == step}
        if score and context.is_among_the_best(score):
            context.scores[step], save = score, True
        if save:
            context.asked = step
            context.committer.expect()
        if self._context.signals.received:
            self._leaving = Ending.SIGNAL
        return Decision(save, any(wish.stop for wish in wishes), self._leaving is not None, self._period)

    def _look_for_failure(self) -> None:
        now, limit = time.monotonic(), self._config.recovery.hang_timeout
        if (asking := self._group.waiting_in(Topic.MEAN)) and (ended := self._group.waiting_in(Topic.RETURNED)):
            raise UsageError(
                f"worker {min(asking)} called run.evaluate or run.export, and worker {min(ended)} returned without "
                "it. Every worker must call them"
            )
        silent, seconds = self._group.silence()
        if seconds > limit.total_seconds() or (self._suspicion and seconds > _SILENCE_SECONDS):
            raise WorkerLostError(f"worker {silent} has not answered for {seconds:.0f} s")
        if self._suspicion and now - self._suspicion[0] > _BLAME_SECONDS and seconds < _BLAME_SECONDS:
            _, rank, failed = self._suspicion
            if not failed.is_passing:
                raise self._context.blame(rank, failed.error)
            raise WorkerLostError(f"worker {rank} lost touch with the others, as {failed.error}")
        waiting = [at for at in self._progress_at if at is not None]
        if self._context.committer.is_saving or not (waiting and self.has_stepped):
            self._progress_at = [at and now for at in self._progress_at]
        elif now - max(waiting) > limit.total_seconds():
            behind = [str(rank) for rank, step in enumerate(self._steps_of) if step == min(self._steps_of)]
            raise WorkerLostError(
                f"step {min(self._steps_of) + 1} has taken longer than recovery.hang_timeout ({limit}) on "
                f"worker {', '.join(behind[:8])}"
            )

    def _look_at_cluster(self) -> None:
        pool = self._context.pool
        for seat in pool.refresh():
            self._group.introduce_keeper(seat)
            if self.has_stepped and self._config.recovery.standby:
                pool.warm_up([seat])
        self._context.observer.tick()
        if self._leaving or not self.has_stepped:
            return
        draining = ray_private.draining_nodes()
        if draining.intersection(self._group.nodes):
            self._leaving = Ending.DRAIN
        elif len(seats := [s for s in pool.ready() if s.place and s.place.node not in draining]) > len(self._group):
            pool.warm_up(seats)  # and train on until all have imported TensorFlow
            if all(is_ready(seat.introduction) for seat in seats):
                self._leaving = Ending.GROW
