"""The step boundary: where a worker reports, syncs with the others, saves, and leaves."""

import enum
import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterator

import keras

from shardpoint.data.source import Batch, Source
from shardpoint.errors import UsageError
from shardpoint.format.manifest import FitProgress, Progress
from shardpoint.group.ties import Ties
from shardpoint.loop.joining import Joining
from shardpoint.loop.logs import StepLogs
from shardpoint.loop.nan_check import NanCheck
from shardpoint.loop.position import Position
from shardpoint.loop.restoring import Restored
from shardpoint.loop.saving import Saving
from shardpoint.loop.seeds import GlobalStreams
from shardpoint.loop.timing import StepClock
from shardpoint.loop.writes import Adopt, Writes
from shardpoint.objects.directions import mode_of
from shardpoint.objects.pages import Trimmer
from shardpoint.objects.walk import ObjectGraph
from shardpoint.plan.logs import Sums
from shardpoint.protocol import messages as m
from shardpoint.protocol.config import Config
from shardpoint.protocol.worker import ENDLESS, Peers
from shardpoint.saving.copying import NotFiniteSnapshotError

logger = logging.getLogger("shardpoint")


class Stage(enum.Enum):
    """A worker's life goes through these in order. Only another call of run.fit leads back, to FIRST_STEP."""

    NEW = enum.auto()  # it has not asked the coordinator what to restore
    BEFORE_LOOP = enum.auto()
    FIRST_STEP = enum.auto()  # which may make variables that restored values wait for
    TRAINING = enum.auto()  # also after a `break`, until the function returns
    AFTER_FIT = enum.auto()
    AFTER_LOOP = enum.auto()  # of the program's own, which no other may follow
    LEFT = enum.auto()  # for a signal or a resize

    @property
    def has_begun(self) -> bool:
        return self not in (Stage.NEW, Stage.BEFORE_LOOP)

    @property
    def is_in_loop(self) -> bool:
        return self in (Stage.FIRST_STEP, Stage.TRAINING)

    @property
    def may_begin_loop(self) -> bool:
        return not self.has_begun or self is Stage.AFTER_FIT


class Leave(BaseException):
    """Ends the training function for a signal or a resize, or in a run that has finished. Its state is safe."""


class Loop:
    def __init__(
        self,
        config: Config,
        peers: Peers,
        position: Position,
        logs: StepLogs,
        restored: Restored,
        saving: Saving,
        nan_check: NanCheck,
        streams: GlobalStreams,
        writes: Writes,
        joining: Joining,
        ties: Ties,
        trimmer: Trimmer,
        clock: StepClock,
    ) -> None:
        self._config, self._peers, self._position, self._logs = config, peers, position, logs
        self._restored, self._saving, self._nan_check, self._streams = restored, saving, nan_check, streams
        self._writes, self._joining, self._ties, self._stage = writes, joining, ties, Stage.NEW
        self._trimmer, self.clock, self._wants_save, self._wants_stop = trimmer, clock, False, False
        self._score: Sums = {}  # the metric of `keep.best`, until a sync point has told the coordinator
        self._snapshot_every: int | None = None
        self._is_done: Callable[[Progress], bool] = lambda _: False
        self._adopt: Adopt | None = None
        self._step_began: float | None = None  # while the program has a step
        self._broken_seconds: float | None = None  # of a step that a `break` left after its update
        self._failure: Exception | None = None

    @property
    def stage(self) -> Stage:
        return self._stage

    def resume(self, live: ObjectGraph) -> None:
        """Restores the first tracked objects, if the run has something to resume."""
        self._stage = Stage.BEFORE_LOOP
        order = self._restored.follow_orders(live, self._peers)
        if order.progress and self._restored.restore:
            self._saving.start_from(self._restored.restore.reader.catalog)
        self._position.resume(order)
        self._nan_check.suspect(order.suspects)

    def adopt(self, source: Source, fit: FitProgress | None = None) -> None:
        """Carries the position over to a source. A run that has done its `steps` was only started to look at that."""
        self._position.adopt(source, fit)
        if self._position.had_finished and self._config.steps and not self._position.steps_left:
            self._position.require_trained_on_changes()
            self._stage = Stage.LEFT
            raise self._leave()

    def find_best_mode(self, model: keras.Model | None) -> None:
        """Settles the direction of `keep.best` before the first loop, or raises."""
        best = self._config.checkpoint.keep.best
        if best and not (best.mode or self._position.progress.best_mode):
            self._position.direct(mode_of(best.metric, model, "checkpoint.keep.best.mode"))

    def ask_to_save(self) -> None:
        self._wants_save = True

    def ask_to_stop(self) -> None:
        self._wants_stop = True

    def average(self, totals: Sums) -> dict[str, float]:
        if self._stage is Stage.LEFT:
            raise Leave
        self._ties.meet()
        means: m.Means = self._peers.ask(m.Average(totals))
        return means.values

    def meet(self) -> None:
        """Waits for all workers through the coordinator, which names one that stays away. A collective would hang."""
        self.average({})

    def barrier(self) -> None:
        """The survivors passed a barrier before the loop long ago, so there the newcomers wait only for each other."""
        if self._joining.has_survivors and not self._ties.has_looped:
            self._peers.ask(m.Barrier())
            return
        with self._ties.running(is_ours=True):
            self.meet()

    def evaluating(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Tells the coordinator of each batch, so that a long validation does not count as a hang."""
        with self._writes.evaluating():
            for batch in batches:
                self._peers.tell(m.Evaluating)
                yield batch

    def steps(
        self, then: Stage, is_done: Callable[[Progress], bool] = lambda _: False, adopt: Adopt | None = None
    ) -> Iterator[int]:
        """Begins a loop. `is_done` ends this loop and not the run, and must give the same on all workers."""
        self._stage, self._is_done, self._adopt = Stage.FIRST_STEP, is_done, adopt
        self._joining.begin_loop(self._position.step, self._is_over())
        self._streams.begin(self._position.step)
        return self._guarded_steps(then)

    def _guarded_steps(self, then: Stage) -> Iterator[int]:
        try:
            yield from self._steps()
            self._stage = then
        except GeneratorExit:  # a `break`, or an exception in the loop's body
            self._note_exit()
            self._peers.tell(m.LoopExited)
            raise
        except NotFiniteSnapshotError as error:
            self._halt(self._nan_check.check_all(self._position.step) or error.key, error.step)
        except Exception as error:
            self._failure = error  # the program may swallow it, and must not then pass for finished
            raise
        finally:
            self._writes.end()

    def _note_exit(self) -> None:
        """A step that a `break` has left counts if it has made its update. Otherwise a resume would make that again."""
        if self._step_began is not None and self._writes.has_updated():
            self._broken_seconds = time.perf_counter() - self._step_began
        self._step_began = None

    def _is_over(self) -> bool:
        return not self._position.steps_left or self._is_done(self._position.progress)

    def _steps(self) -> Iterator[int]:
        position, first = self._position, self._position.step
        waited = snapshot_seconds = 0.0
        self._joining.require_as_restored()
        self._joining.before_first_step()
        if not self._is_over():
            self._begin()
        elif position.progress.stopped_before == position.last_step == ENDLESS and not self._peers.rank:
            logger.info("The function ended its loop at step %d. To train on, give the config steps", first)
        while not self._is_over():
            self._writes.begin_step()
            self.clock.begin_step()
            self._step_began = began = time.perf_counter()
            yield position.step
            self._step_began, parts = None, self.clock.end_step()
            self._trimmer.after_step()
            seconds, step = time.perf_counter() - began, position.finish_step()
            if step <= first + 2:  # The first may have made a variable. Each snapshot and save looks again.
                self._writes.check()
                self._writes.watches_totals = False
            if live := self._settle(has_stepped=True):
                self._nan_check.follow(live, step)
            if step == first + 1:
                self._joining.after_first_step(live, self._restored)
            if name := self._nan_check.check(step, seconds):  # before the report, which would count as progress
                self._halt(name, step)
            checked, self._score = time.perf_counter(), self._logs.end_step()
            self._report(step, seconds, snapshot_seconds, waited, *parts)
            took_snapshot = self._at_boundary(step, is_first=step == first + 1)
            waited = time.perf_counter() - checked
            snapshot_seconds = waited + self._saving.snapshot_seconds if took_snapshot else 0.0
        if position.step == first:
            self._joining.after_first_step(None, self._restored)
        self._park()

    def _begin(self) -> None:
        """A save that is asked for before the loop waits for the first step if that is to make restored variables."""
        self._position.go_on()
        self._nan_check.begin(self._position.step)
        self._writes.begin(self._adopt)
        must_wait = self._restored.begin_loop() and self._wants_save
        self._wants_save &= not must_wait
        self._act(self._sync(), saves=False)
        self._wants_save = must_wait

    def _settle(self, has_stepped: bool) -> ObjectGraph | None:
        """Ends the restore before a loop's first snapshot or save. Only that call gives the objects."""
        if self._stage is not Stage.FIRST_STEP:
            return None
        live = self._restored.settle(has_stepped)
        self._stage = Stage.TRAINING
        return live

    def _report(self, step: int, *times: float) -> None:
        logs = self._logs.of_last_step
        self._peers.tell(lambda: m.StepDone(step, logs(), *times))

    def _at_boundary(self, step: int, is_first: bool) -> bool:
        """Tells whether it took a snapshot and no more."""
        self._saving.check()
        is_scored = self._logs.is_scored(self._score)
        must_sync = self._peers.must_sync(step, self._wants_save or self._wants_stop or is_scored)
        if is_scored and not must_sync:
            raise UsageError(
                f"only some workers logged {min(self._score, default='the best metric')} at step {step}, and the "
                "others have trained on, so that step cannot be kept. Log it on all workers each time, or never on all"
            )
        decision = self._sync() if must_sync else m.Decision(snapshot_every=self._snapshot_every)
        every = self._config.checkpoint.every
        if self._act(decision, saves=isinstance(every, int) and step % every == 0) or self._is_over():
            return False
        if self._snapshot_every and (is_first or step % self._snapshot_every == 0):
            self._saving.snapshot()
            return True
        return False

    def _sync(self) -> m.Decision:
        now = self._position.progress
        request = m.SyncRequest(now.step, self._wants_save, self._wants_stop, self._score, now.best_mode)
        self._wants_save, self._wants_stop, self._score = False, False, {}
        decision: m.Decision = self._peers.ask(request)
        return decision

    def _act(self, decision: m.Decision, saves: bool) -> bool:
        self._snapshot_every = decision.snapshot_every
        if decision.stop:
            self._position.stop()
        if self._is_over():
            return False
        if decision.leave:
            self._joining.tell_standing()  # so that a worker which cannot stay is asked to leave, and is not killed
            self._park(is_leaving=True)
        if saves or decision.save:
            self._settle(has_stepped=False)
            if not self._saving.checkpoint() and self._snapshot_every:
                self._saving.snapshot()  # as the other workers have just done
        return saves or decision.save

    def _park(self, is_leaving: bool = False, has_returned: bool = False) -> None:
        """Waits until the state is safe. If the store stays away, the coordinator ends the run."""
        now = m.Moment.of(self._position.progress)
        restored, has_snapshot = self._restored.unchanged_moment(now), False
        if restored is None:
            self._settle(has_stepped=False)
            if has_snapshot := bool(self._snapshot_every):
                self._saving.snapshot(afresh=True)
        parked = m.Parked(restored or now, restored is None, is_leaving, has_returned)
        self._saving.wait()
        while not isinstance(reply := self._peers.ask(parked), m.GoOn):
            has_snapshot |= self._saving.checkpoint(from_snapshot=has_snapshot)
            self._saving.wait()
        if reply.leave:
            self._stage = Stage.LEFT
            raise self._leave()

    def save_ending(self) -> None:
        """Saves the step again, as the end of a call of run.fit has changed the model."""
        if not self._position.progress.is_ending:
            self._restored.settle_if_waiting()
            self._position.mark_ending()
            self._logs.forget_score()
            self._park_after_loop(self._position.step)

    def _park_after_loop(self, step: int, has_returned: bool = False) -> None:
        try:
            self._park(has_returned=has_returned)
        except NotFiniteSnapshotError as error:
            self._halt(self._nan_check.check_all(step) or error.key, step)

    def _leave(self) -> Leave:
        """If a bare `except:` swallows it, the thread stops as that block ends, before the code after the loop."""
        leave, thread = Leave(), threading.get_ident()

        def stop_here() -> None:
            if threading.get_ident() == thread:
                self._peers.ask(m.Returned())

        weakref.finalize(leave, stop_here).atexit = False
        return leave

    def _halt(self, name: str, step: int) -> None:
        """Halts for good, so that none of the program goes on with such weights. The coordinator ends the process."""
        finite_step = min(self._nan_check.finite_step(), step - 1)
        try:
            self._saving.finish_snapshot()  # it may be the last finite one
        except NotFiniteSnapshotError as error:
            step, finite_step = error.step, min(finite_step, error.step - 1)
        self._peers.ask(m.NotFinite(name, step, finite_step, self._position.has_batches))

    def require_finite(self) -> None:
        """Checks all weights within a step or after a `break`. Those of a loop that has ended were checked then."""
        step = self._position.step + 1
        if self._stage.is_in_loop and (name := self._nan_check.check_all(step)):
            self._halt(name, step)

    def close(self) -> None:
        """Saves what a `break` has left unsaved, once the function has returned."""
        if self._stage is Stage.LEFT:
            return
        if self._failure:
            raise self._failure
        self._position.require_trained_on_changes()
        self._note_exit()  # the program may still hold the loop's iterator
        self._writes.end()
        if self._broken_seconds is not None:
            step = self._position.finish_step()
            self._logs.end_step()
            self._report(step, self._broken_seconds, 0.0, 0.0)
        self._peers.send(m.LoggedAfterLoop(self._position.step, self._logs.end_function()))
        if self._stage.is_in_loop:
            self._position.stop()
            self._park_after_loop(self._position.step + (self._broken_seconds is None), has_returned=True)
