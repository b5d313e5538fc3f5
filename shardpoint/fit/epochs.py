"""The epochs of one call of run.fit, in the order of events that model.fit has."""

import contextlib
import functools
import logging
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from shardpoint.adapters import keras_optimizers, keras_steps, tpu
from shardpoint.data.pydataset import LASTING_HOOKS
from shardpoint.data.source import Batch, Consumer, Epochs, Identity
from shardpoint.errors import UsageError
from shardpoint.fit.inputs import sources
from shardpoint.fit.kept import Copier, is_learned, state_of
from shardpoint.fit.prepared import Prepared
from shardpoint.fit.shapes import SavedShapes
from shardpoint.fit.steps import Logs
from shardpoint.fit.whole_step import WholeStep
from shardpoint.format.manifest import FitProgress, Progress
from shardpoint.loop import statistics
from shardpoint.loop.boundary import Loop, Stage
from shardpoint.loop.equal import EqualReplicas
from shardpoint.loop.joining import Joining
from shardpoint.loop.logs import StepLogs
from shardpoint.loop.position import Position
from shardpoint.loop.tracking import Tracker
from shardpoint.objects.copies import LAST_STEP, Copy, Held, Place, holder_of
from shardpoint.objects.randomness import python_held
from shardpoint.objects.walk import walk

logger = logging.getLogger("shardpoint")


class Fit:
    def __init__(
        self,
        consumer: Consumer,
        tracker: Tracker,
        position: Position,
        logs: StepLogs,
        loop: Loop,
        equal: EqualReplicas,
        copier: Copier,
        joining: Joining,
        prepared: Prepared,
    ) -> None:
        """Builds the model, and trains nothing."""
        model, given, self._joining = prepared.model, prepared.given, joining
        self.model, self.given, self._tracker, self._position, self._logs = model, given, tracker, position, logs
        self._loop, self._equal, self._group, self._afresh = loop, equal, (group := consumer.group), consumer.afresh
        self.callbacks, self._hooks, self._validation_hooks = (
            prepared.callbacks(),
            prepared.hooks,
            prepared.validation_hooks,
        )
        self.callbacks.state.is_stale = False  # or a survivor's own state would replace the restored one
        self.source, self._validation = sources(
            model, given, prepared.consumer(consumer, self.callbacks.has_epoch_hooks)
        )
        is_sharded = any(map(keras_optimizers.is_sharded, keras_optimizers.innermost(model.optimizer)))
        if is_sharded and self.callbacks.has(keras.callbacks.SwapEMAWeights):
            raise UsageError("SwapEMAWeights needs the whole averages, so it cannot go with run.shard_optimizer")
        if tpu.is_tpu(group.strategy) and model.run_eagerly:
            raise UsageError("a TPU runs only traced steps, so compile the model without run_eagerly")
        self.outside, self._copier = prepared.outside, copier
        self.outside.know(self.callbacks.state, self.source.variables())
        self._train, self._test = prepared.step("train_step", self.source), prepared.step("test_step", self._validation)
        self.sees_whole_batch = isinstance(self._train, WholeStep)
        prepared.build(self._train, self.source)
        self.shapes = SavedShapes(self._train.shapes, self._test.shapes)
        loop.find_best_mode(model)
        if self.model.steps_per_execution != 1:
            logger.warning("steps_per_execution is ignored: each step runs by itself, so that a save can follow any")

    def is_done(self, progress: Progress) -> bool:
        at, epochs = progress.fit, self.given.epochs
        return at is not None and (at.is_stopped or (epochs is not None and at.epoch >= epochs))

    def start(self, progress: Progress) -> FitProgress:
        """Gives where the call begins. A custom loop before it has left only a position among the examples."""
        at = progress.fit or FitProgress(epoch=int(self.given.initial_epoch))
        if progress.fit is None and progress.examples and progress.batch_size:
            epoch, within = divmod(progress.position, progress.examples)
            at = FitProgress(epoch=epoch, step=within // progress.batch_size)
        if at.is_stopped and (self.given.epochs or math.inf) > (at.epochs or 0):  # it was stopped on other data
            has_changed = not self._group.rank.number and self.source.identity().change_since(Identity.of(progress))
            at = at.model_copy(update={"is_stopped": not self.callbacks.on_any_worker(bool(has_changed))})
        return at.model_copy(update={"epochs": None if self.given.epochs is None else int(self.given.epochs)})

    def introduce(self) -> None:
        """Tells the callbacks of the model, and the model of its History."""
        given, steps = self.given, self.given.steps_per_epoch or self.source.steps
        self._epochs = given.epochs
        if given.epochs is None and steps:
            self._epochs = math.ceil(self._position.last_step / steps)
        self.model.stop_training, self.model.history = False, self.callbacks.history
        self.callbacks.begin("set_model", self.model)
        self.callbacks.begin("set_params", {"verbose": given.verbose, "epochs": self._epochs, "steps": steps})
        self.callbacks.state.is_stale = False

    def find_outside(self) -> dict[str, tf.Variable]:
        self._train.find_outside(self.source.first())
        return self.outside.used

    def state(self) -> dict[Place, Held]:
        return state_of(self.model, self._tracker.tracked, self._afresh)

    def release_replicas(self) -> None:
        """Lets a restore tell each replica's part of a total from the sum, whatever an earlier call has done."""
        self._equal.release()

    def skip(self, at: FitProgress) -> None:
        """Leaves the data and the replicas as the call would have, had it trained."""
        self._train.begin()
        self._skip_data(at)

    def _skip_data(self, at: FitProgress) -> None:
        """Makes a later call on the same data shuffle as it would have if this one had trained."""
        self.source.skip(at.passes)
        self._hooks.end(at.epoch - self.given.initial_epoch - 1)
        self._validation_hooks.end(at.validations - 1)
        if self._validation:
            self._validation.skip(at.validations)

    def train(self, is_resumed: bool) -> FitProgress:
        """Trains from the run's position to the end of the call."""
        position = self._position
        assert position.progress.fit is not None
        at: FitProgress = position.progress.fit
        self._train.begin()
        self._hooks.end(-1)
        trains = position.steps_left and not self.is_done(position.progress)
        self._begin(is_resumed, at if trains else None)
        if trains:
            (self._hooks.begin if at.step else self._hooks.end)(at.epoch - self.given.initial_epoch - (not at.step))
            read = self._loop.clock.reading(position.read(self.source, Epochs(at.step, self.given.steps_per_epoch)))
            if self.source.starts_anew and not self.given.steps_per_epoch:
                at = at.model_copy(update={"step": 0})
            if self._validation:
                self._validation.skip(at.validations)

        def after_hooks() -> Iterator[Batch]:
            while True:
                if at.step == 0:
                    self._begin_epoch(at.epoch)
                yield next(read)

        batches = after_hooks()
        for _ in self._loop.steps(Stage.AFTER_FIT, self.is_done, self.outside.adopt):
            for batch in position.skipped(batches):
                at = self._step(batch, at, trains=False)
                if self.is_done(Progress(step=0, fit=at)):
                    break
            else:
                batch = next(batches)
                at = self._step(batch, at)
            position.train_on(batch, at)
        self._joining.end_loop()
        last_step = self._copier.copies(self.state())
        with self._ending(at):
            self._save_ending(last_step)
        return at

    def train_nothing(self) -> FitProgress:
        """Runs the callbacks of a call that has no step to do, and saves nothing."""
        self._begin(is_resumed=False)
        with self._ending(at := FitProgress(epochs=self.given.epochs)):
            return at

    @contextlib.contextmanager
    def _ending(self, at: FitProgress) -> Iterator[None]:
        """Ends the call. The block sees the model as it ends, and the callbacks and statistics as they were before."""
        callbacks, optimizer = self.callbacks, self.model.optimizer
        self._skip_data(at)
        with callbacks.state.held():
            with statistics.averaged({"model": self.model}, self._group):
                if self.given.epochs != 0:
                    with self._group.strategy.scope():
                        keras_optimizers.finalize(optimizer, self.model)
                callbacks.call("on_train_end", callbacks.last_logs())
            callbacks.on_any_worker(False)  # so that the files that worker 0 writes are there when any worker goes on
            yield
        statistics.average({"model": self.model}, self._group)

    def _save_ending(self, last_step: dict[Place, Copy]) -> None:
        """The newest checkpoint must have the weights that the call returns with, and those to train on from."""
        now = {place: held for place, held in self.state().items() if place in last_step}
        differing = self._copier.differing([(last_step[place], held) for place, held in now.items()])
        changed = {place: last_step[place] for place, differs in zip(now, differing, strict=True) if differs}
        if any(is_learned(now[place]) for place in changed):
            self._tracker.keep_own(LAST_STEP, holder_of(changed))
            self._loop.save_ending()
            self._tracker.keep_own(LAST_STEP, None)

    def _begin(self, is_resumed: bool, at: FitProgress | None = None) -> None:
        """`at` is where training goes on."""
        curriculum, state = self.callbacks.curriculum, self.callbacks.state
        if self._joining.is_survivor:
            self._rewind_callbacks(at)
        self._begin_callbacks(is_resumed)
        repeat = None
        has_run_hooks = at and at.step and self.callbacks.has_epoch_hooks
        if at and has_run_hooks and self.callbacks.on_any_worker(self.source.runs_python or state.misses_objects()):
            repeat = functools.partial(self._repeat_epoch_begin, at)
        state.resume(self._tracker.take_edits(), repeat)
        self._joining.require(
            curriculum <= self.callbacks.curriculum, "what a callback did to the data cannot be undone"
        )
        self.callbacks.restore_curriculum()

    def _begin_callbacks(self, is_resumed: bool) -> None:
        """What on_train_begin does to variables, it did before they were saved."""
        live, state = walk(self._tracker.root), self.callbacks.state
        held = statistics.hold(live, list(live.variables())) if is_resumed else []
        with self._group.ties.running(is_ours=False):
            self.introduce()
            state.before_begin(live)
            self.callbacks.begin("on_train_begin", {})
        statistics.put_back(held)
        state.begin()

    def _rewind_callbacks(self, at: FitProgress | None) -> None:
        """A survivor's callbacks began long ago. They go back, which the hooks of a PyDataset cannot."""
        counts = (at.epoch - self.given.initial_epoch, at.validations) if at else ()
        for hooks, count in zip((self._hooks, self._validation_hooks), counts, strict=False):
            self._joining.require(not (hooks.has_ended(count) and hooks.do_anything), LASTING_HOOKS)
        self._joining.require(self.callbacks.rewind(), "what a callback has done cannot be undone")

    def _repeat_epoch_begin(self, at: FitProgress) -> None:
        """A callback may have made objects, or set Python values that the data reads, which nothing saves."""
        self.callbacks.restore_curriculum()
        with statistics.unchanged(walk(self._tracker.root)), python_held():
            self.callbacks.call("on_epoch_begin", at.epoch, {})

    def _begin_epoch(self, epoch: int) -> None:
        self._tracker.reset_metrics(self.model)
        self.callbacks.call("on_epoch_begin", epoch, {})
        self._equal.follow_first()
        self._hooks.begin(epoch - self.given.initial_epoch)

    def _step(self, batch: Batch, at: FitProgress, trains: bool = True) -> FitProgress:
        callbacks, limit = self.callbacks, self.given.steps_per_epoch
        if trains:
            self._train_on(batch, at.step)
        if at.step == 0:
            callbacks.state.refresh()
        stops = (callbacks.has_train_batch_hooks or at.step == 0) and callbacks.on_any_worker(self.model.stop_training)
        begun = batch.after.get("passes", 0) + (not batch.ends_pass)
        at = at.model_copy(update={"step": at.step + 1, "passes": begun})
        has_more_epochs = at.epoch + 1 < (self.given.epochs or 0)
        if batch.ends_pass and limit and (at.step < limit or (self.source.steps is None and has_more_epochs)):
            logger.warning(
                "the data ran out before steps_per_epoch times epochs, and starts again. An epoch may be short"
            )
        ends_epoch = bool(batch.ends_pass or (limit and at.step >= limit) or stops)
        self._logs.note_program(has_run=ends_epoch or at.step == 1 or callbacks.has_train_batch_hooks)
        if ends_epoch:
            at = self._end_epoch(at)
            stops = callbacks.on_any_worker(self.model.stop_training)
        return at.model_copy(update={"is_stopped": True}) if stops else at

    def _train_on(self, batch: Batch, number: int) -> None:
        callbacks = self.callbacks
        if callbacks.has_train_batch_hooks:
            callbacks.call("on_train_batch_begin", number, {})
        if (loss := self._train(batch)) is not None:
            self._logs.add(loss=loss)
        if callbacks.has_train_batch_hooks:
            callbacks.call("on_train_batch_end", number, self._train.logs())

    def _end_epoch(self, at: FitProgress) -> FitProgress:
        logs = self._train.logs(at_end=True)
        self._hooks.end(at.epoch - self.given.initial_epoch)
        validates = self._validation is not None and self.given.validates_after(at.epoch)
        with statistics.averaged({"model": self.model}, self._group):
            if validates:
                logs |= {f"val_{name}": value for name, value in self._validate(at.validations).items()}
            logs = keras_steps.plain_logs(logs)
            self.callbacks.call("on_epoch_end", at.epoch, logs)
        self.callbacks.state.refresh()  # so that what cannot be saved is refused long before a save
        numbers = {name: value for name, value in logs.items() if _is_number(value)}
        self._logs.add(**{"epoch_loss" if name == "loss" else name: value for name, value in numbers.items()})
        if validates or self._validation is None:
            self._logs.note_validation()
        if self.given.verbose and not self._group.rank.number:
            figures = "".join(f" - {name}: {np.mean(value):.4g}" for name, value in numbers.items())
            print(f"Epoch {at.epoch + 1}{f'/{self._epochs}' if self._epochs else ''}{figures}", flush=True)
        return at.model_copy(update={"epoch": at.epoch + 1, "step": 0, "validations": at.validations + validates})

    def _validate(self, count: int) -> Logs:
        assert self._validation is not None
        callbacks, self.model.stop_evaluating = self.callbacks, False
        callbacks.call("on_test_begin", {})
        self._test.begin()
        self._validation_hooks.begin(count)
        self._tracker.reset_metrics(self.model)
        for number, batch in enumerate(self._loop.evaluating(self._validation.one_pass(self.given.validation_steps))):
            if callbacks.has_test_batch_hooks:
                callbacks.call("on_test_batch_begin", number, {})
            self._test(batch)
            if callbacks.has_test_batch_hooks:
                callbacks.call("on_test_batch_end", number, self._test.logs())
                if callbacks.on_any_worker(self.model.stop_evaluating):
                    break
        self._validation_hooks.end(count)
        logs = self._test.logs(at_end=True)
        self._train.begin()
        callbacks.call("on_test_end", dict(logs))
        return logs


def _is_number(value: Any) -> bool:
    return (
        isinstance(value, int | float | np.number | np.ndarray | tf.Tensor) and np.asarray(value).dtype.kind in "biuf"
    )
