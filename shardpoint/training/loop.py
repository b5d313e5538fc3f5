"""The step boundary: where a worker reports, meets the others, saves, and leaves."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from shardpoint.format.manifest import Progress
from shardpoint.training.protocol import Busy, Decision, Peers, Settings, StepDone, Sums, SyncRequest, Topic
from shardpoint.training.saving import Saving


class Leave(BaseException):
    """Ends the training function for a signal or a resize. Its state is saved."""


def sums(logged: dict[str, list[Any]]) -> Sums:
    """Fetching the values waits for the device."""
    arrays = {name: [np.asarray(value, np.float64) for value in values] for name, values in logged.items()}
    return {name: (sum(float(a.sum()) for a in parts), sum(a.size for a in parts)) for name, parts in arrays.items()}


class Loop:
    def __init__(
        self, progress: Progress, peers: Peers, settings: Settings, saving: Saving, settle: Callable[[bool], None]
    ) -> None:
        self.progress = progress
        self.logged: dict[str, list[Any]] = {}
        self.wants_save = self.wants_stop = False
        self.has_begun = self.has_ended = False
        self._peers, self._settings, self._saving, self._settle = peers, settings, saving, settle
        self._score: Sums = {}
        self._snapshot_every: int | None = None
        self._is_settled = False

    def _is_over(self) -> bool:
        stopped_before = self.progress.stopped_before
        return self.progress.step >= self._settings.steps or (stopped_before or 0) >= self._settings.steps

    def steps(self, batch_size: int) -> Iterator[int]:
        first = self.progress.step
        waited = snapshot_seconds = 0.0
        if not self._is_over():
            self.progress = self.progress.model_copy(update={"stopped_before": None})
            self._act(self._meet(), saves=False)
        while not self._is_over():
            began = time.perf_counter()
            try:
                yield self.progress.step
            except GeneratorExit:  # a `break`, after which no step is to be waited for
                self._peers.tell(functools.partial(Busy, in_loop=False))
                raise
            ended = time.perf_counter()
            step = self.progress.step + 1
            self.progress = self.progress.model_copy(
                update={"step": step, "position": self.progress.position + batch_size}
            )
            self._report(ended - began, snapshot_seconds, waited)
            self.settle(complete=True)
            snapshot = self._at_boundary(step, is_first=step == first + 1)
            waited = time.perf_counter() - ended
            snapshot_seconds = waited + self._saving.snapshot_seconds if snapshot else 0.0
        self.commit()
        self.has_ended = True

    def _report(self, seconds: float, snapshot_seconds: float, waited: float) -> None:
        logged, self.logged, step = self.logged, {}, self.progress.step
        if self._settings.best_metric in logged:
            self._score = sums({self._settings.best_metric: logged[self._settings.best_metric]})
        self._peers.tell(lambda: StepDone(step, sums(logged), seconds, snapshot_seconds, waited))

    def _at_boundary(self, step: int, is_first: bool) -> bool:
        """Gives whether it took a snapshot and no more."""
        self._saving.check()
        wanted = self.wants_save or self.wants_stop or bool(self._score)
        decision = (
            self._meet() if self._peers.must_sync(step, wanted) else Decision(snapshot_every=self._snapshot_every)
        )
        every = self._settings.save_every
        if self._act(decision, saves=bool(every and step % every == 0)) or self._is_over():
            return False
        if self._snapshot_every and (is_first or step % self._snapshot_every == 0):
            self._saving.snapshot(self.progress)
            return True
        return False

    def _meet(self) -> Decision:
        wishes = SyncRequest(self.progress.step, self.wants_save, self.wants_stop, self._score)
        self.wants_save, self.wants_stop, self._score = False, False, {}
        decision: Decision = self._peers.gather(Topic.MEET, wishes)
        return decision

    def _act(self, decision: Decision, saves: bool) -> bool:
        self._snapshot_every = decision.snapshot_every
        if decision.stop:
            self.progress = self.progress.model_copy(update={"stopped_before": self._settings.steps})
        if self._is_over():
            return False
        if decision.leave:
            self.commit()
            raise Leave
        if saves or decision.save:
            self.settle(complete=False)
            self._saving.checkpoint(self.progress)
        return saves or decision.save

    def settle(self, complete: bool) -> None:
        if not self._is_settled:
            self._settle(complete)
            self._is_settled = True

    def commit(self) -> None:
        self._peers.tell(functools.partial(Busy, in_loop=False))
        self._saving.wait()
        if self._saving.committed != self.progress:
            self.settle(complete=False)
            self._saving.commit(self.progress)

    def close(self) -> None:
        """After the function has returned. A `break` may have left the state further on than the last save."""
        self._report(0.0, 0.0, 0.0)
        if not self.has_ended:
            self.progress = self.progress.model_copy(update={"stopped_before": self._settings.steps})
            self.commit()
