"""The step boundary: where a worker reports, syncs with the others, saves, and leaves."""

import functools
import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from shardpoint.format.manifest import Progress
from shardpoint.loop.best_metric import BestMetric
from shardpoint.loop.nan_check import NanCheck
from shardpoint.loop.restoring import Restored
from shardpoint.loop.saving import Logs, Saving
from shardpoint.objects.pages import Trimmer
from shardpoint.plan.logs import Sums
from shardpoint.protocol.messages import (
    Decision,
    GoOn,
    LoggedAfterLoop,
    LoopExited,
    Moment,
    NotFinite,
    Parked,
    Returned,
    StepDone,
    SyncRequest,
)
from shardpoint.protocol.worker import ENDLESS, Peers, Settings
from shardpoint.saving.copying import NotFiniteSnapshotError

logger = logging.getLogger("shardpoint")


class Leave(BaseException):
    """Ends the training function for a signal or a resize. Its state is safe."""


def sums(logged: dict[str, list[Any]]) -> Sums:
    """Fetching the values waits for the device."""
    arrays = {name: [np.asarray(value, np.float64) for value in values] for name, values in logged.items()}
    return {name: (sum(float(a.sum()) for a in parts), sum(a.size for a in parts)) for name, parts in arrays.items()}


class Loop:
    def __init__(
        self,
        progress: Progress,
        peers: Peers,
        settings: Settings,
        saving: Saving,
        restored: Restored,
        nan_check: NanCheck,
    ) -> None:
        self.progress = progress
        self.logged: dict[str, list[Any]] = {}
        self.after: dict[str, Any] = {}  # the fields of `progress` that change when the step under way finishes
        self.wants_save = self.wants_stop = False
        self.has_begun = self.has_ended = self.has_left = self.has_batches = False
        self.trimmer: Trimmer | None = None
        self._nan_check = nan_check
        self.best_metric = BestMetric(None if peers.rank else settings.best_metric)
        self._peers, self._settings, self._saving, self._restored = peers, settings, saving, restored
        self._logs: Logs = dict  # of the last step
        self._score: Sums = {}
        self._snapshot_every: int | None = None
        self._is_done: Callable[[Progress], bool] = lambda _: False
        self._failure: Exception | None = None

    @property
    def steps_left(self) -> int:
        """None after a stop, until `steps` is raised. Where there was no `steps`, any number counts as raised."""
        steps, stopped_before = self._settings.steps, self.progress.stopped_before or 0
        is_stopped = stopped_before == steps or steps < stopped_before < ENDLESS
        return 0 if is_stopped else max(steps - self.progress.step, 0)

    def update(self, **fields: Any) -> None:
        self.progress = self.progress.model_copy(update=fields)

    def _is_over(self) -> bool:
        return not self.steps_left or self._is_done(self.progress)

    def steps(self, is_done: Callable[[Progress], bool] = lambda _: False) -> Iterator[int]:
        """`is_done` ends this loop and not the run, and must give the same on all workers."""
        self._is_done, self.has_begun, self.has_ended = is_done, True, False
        try:
            yield from self._steps()
        except GeneratorExit:  # a `break`, or an exception in the loop's body
            self._peers.tell(LoopExited)
            raise
        except NotFiniteSnapshotError as error:
            self._halt_at(error)
        except Exception as error:
            self._failure = error  # the program may swallow it, and must not then pass for finished
            raise

    def _steps(self) -> Iterator[int]:
        first = self.progress.step
        waited = snapshot_seconds = 0.0
        if not self._is_over():
            self.update(stopped_before=None)
            self._nan_check.begin(first)
            self._begin()
        elif self.progress.stopped_before == self._settings.steps == ENDLESS and not self._peers.rank:
            logger.info("The function ended its loop at step %d. To train on, give the config steps", first)
        while not self._is_over():
            began = time.perf_counter()
            yield self.progress.step
            if self.trimmer:
                self.trimmer.after_step()
            ended = time.perf_counter()
            step = self.progress.step + 1
            self.update(step=step, **self.after)
            if live := self._restored.settle(has_stepped=True):
                self._nan_check.follow(live, step)
            # This comes before the report, or the step would count as progress.
            if name := self._nan_check.check(step, ended - began):
                self._halt(name, step)
            looked = time.perf_counter()
            self._report(ended - began, snapshot_seconds, waited)
            snapshot = self._at_boundary(step, is_first=step == first + 1)
            waited = time.perf_counter() - looked
            snapshot_seconds = waited + self._saving.snapshot_seconds if snapshot else 0.0
        self._park()
        self.has_ended = True

    def _halt(self, name: str, step: int) -> None:
        """Never returns, so that none of the program goes on with such weights. The coordinator ends the process."""
        finite_step = min(self._nan_check.finite_step(), step - 1)
        try:
            self._saving.finish_snapshot()  # it may be the last finite one
        except NotFiniteSnapshotError as error:
            step, finite_step = error.step, min(finite_step, error.step - 1)
        self._peers.ask(NotFinite(name, step, finite_step, self.has_batches))

    def _halt_at(self, error: NotFiniteSnapshotError) -> None:
        self._halt(self._nan_check.check_all(self.progress.step) or error.key, error.step)

    def explain_failure(self) -> None:
        """An exception may follow from NaN, as that of TerminateOnNaN does. A rollback then cures both."""
        if self._settings.on_nan == "rollback":
            self.require_finite()

    def require_finite(self) -> None:
        """Within a step or after a `break`. The weights of a loop that has ended were checked when they were saved."""
        step = self.progress.step + 1
        if self.has_begun and not self.has_ended and (name := self._nan_check.check_all(step)):
            self._halt(name, step)

    def _begin(self) -> None:
        """A save that is asked for before the loop waits for the first step if that is to make restored variables."""
        is_too_early = self._restored.begin_loop()
        wants_save, self.wants_save = self.wants_save, self.wants_save and not is_too_early
        self._act(self._sync(), saves=False)
        self.wants_save = wants_save and is_too_early

    def _report(self, seconds: float, snapshot_seconds: float, waited: float) -> None:
        logged, self.logged, step = self.logged, {}, self.progress.step
        self.best_metric.see(logged)
        if self._settings.best_metric in logged:
            self._score = sums({self._settings.best_metric: logged[self._settings.best_metric]})
        self._logs = logs = functools.cache(lambda: sums(logged))
        self._peers.tell(lambda: StepDone(step, logs(), seconds, snapshot_seconds, waited))

    def _at_boundary(self, step: int, is_first: bool) -> bool:
        """Gives whether it took a snapshot and no more."""
        self._saving.check()
        wanted = self.wants_save or self.wants_stop or bool(self._score)
        decision = (
            self._sync() if self._peers.must_sync(step, wanted) else Decision(snapshot_every=self._snapshot_every)
        )
        every = self._settings.save_every
        if self._act(decision, saves=bool(every and step % every == 0)) or self._is_over():
            return False
        if self._snapshot_every and (is_first or step % self._snapshot_every == 0):
            self._saving.snapshot(self.progress, self._logs)
            return True
        return False

    def _sync(self) -> Decision:
        request = SyncRequest(self.progress.step, self.wants_save, self.wants_stop, self._score)
        self.wants_save, self.wants_stop, self._score = False, False, {}
        decision: Decision = self._peers.ask(request)
        return decision

    def _act(self, decision: Decision, saves: bool) -> bool:
        self._snapshot_every = decision.snapshot_every
        if decision.stop:
            self.update(stopped_before=self._settings.steps)
        if self._is_over():
            return False
        if decision.leave:
            self._park(is_leaving=True)
        if saves or decision.save:
            self._restored.settle(has_stepped=False)
            if not self._saving.checkpoint(self.progress, self._logs) and self._snapshot_every:
                self._saving.snapshot(self.progress, self._logs)  # as the other workers have just done
        return saves or decision.save

    def _park(self, is_leaving: bool = False, has_returned: bool = False) -> None:
        """Waits until the state is safe. If the store stays away, the coordinator ends the run."""
        restored = self._restored.unchanged_moment(Moment.of(self.progress))
        has_snapshot = False
        if restored is None:
            self._restored.settle(has_stepped=False)
            if self._snapshot_every:
                self._saving.snapshot(self.progress, self._logs, afresh=True)
                has_snapshot = True
        parked = Parked(restored or Moment.of(self.progress), restored is None, is_leaving, has_returned)
        self._saving.wait()
        while not isinstance(reply := self._peers.ask(parked), GoOn):
            has_snapshot |= self._saving.checkpoint(self.progress, self._logs, from_snapshot=has_snapshot)
            self._saving.wait()
        if reply.leave:
            self.has_left = True
            raise self._leave()

    def _leave(self) -> Leave:
        """If a bare `except:` swallows it, the thread stops as that block ends, before the code after the loop."""
        leave, thread = Leave(), threading.get_ident()

        def stop_here() -> None:
            if threading.get_ident() == thread:
                self._peers.ask(Returned())

        weakref.finalize(leave, stop_here).atexit = False
        return leave

    def close(self) -> None:
        """After the function has returned. A `break` may have left the state further on than the last save."""
        if self._failure:
            raise self._failure
        before, after = self._logs, sums(self.logged)
        self._logs = lambda: {**before(), **after}
        self._peers.send(LoggedAfterLoop(self.progress.step, after))
        if not self.has_ended:
            self.update(stopped_before=self._settings.steps)
            try:
                self._park(has_returned=True)
            except NotFiniteSnapshotError as error:
                self._halt(self._nan_check.check_all(error.step + 1) or error.key, error.step + 1)
