"""Several calls of run.fit in turn: what is kept of those that have ended, and how a resume finds the right one.

A checkpoint holds the model and the callbacks of the call that was under way, under the names that a lone call has. The
run's own state holds, for each earlier call, its callbacks as they ended, and its model's weights as they are now.
"""

import logging
import weakref
from collections.abc import Callable
from typing import NamedTuple

import keras
import tensorflow as tf

from shardpoint.adapters import keras_preprocessing, private
from shardpoint.adapters.keras_objects import Holder
from shardpoint.errors import MismatchError, UsageError
from shardpoint.fit.epochs import Fit
from shardpoint.fit.inputs import Arguments
from shardpoint.fit.outside import OUTSIDE, held_outside
from shardpoint.format.graph import OWN_STATE
from shardpoint.format.manifest import FitProgress, Progress
from shardpoint.loop.boundary import Loop, Stage
from shardpoint.loop.custom import ONE_LOOP
from shardpoint.loop.position import Position
from shardpoint.loop.restoring import Restored
from shardpoint.loop.seeds import GlobalStreams
from shardpoint.loop.tracking import Tracker
from shardpoint.objects.walk import walk
from shardpoint.restoring.own_values import put_back, stored_places

logger = logging.getLogger("shardpoint")


class _Ended(NamedTuple):
    model: keras.Model
    at: FitProgress
    weights: Holder
    optimizers: Holder
    holder: Holder


class FitCalls:
    def __init__(
        self,
        new_fit: Callable[[keras.Model, Arguments, int], Fit],
        tracker: Tracker,
        position: Position,
        restored: Restored,
        loop: Loop,
        streams: GlobalStreams,
    ) -> None:
        self._new_fit, self._tracker, self._position = new_fit, tracker, position
        self._restored, self._loop, self._streams = restored, loop, streams
        self._count = 0
        self._ended: list[_Ended] = []
        self._dropped: weakref.WeakSet[keras.Optimizer] = (
            weakref.WeakSet()
        )  # optimizers that a later `compile` replaced

    def call(self, model: keras.Model, given: Arguments) -> keras.callbacks.History:
        if not self._loop.stage.may_begin_loop:
            raise UsageError("a run has one loop at a time. run.fit may only follow another that has returned")
        number, self._count = len(self._ended), self._count + 1
        self._streams.install()
        fit = self._new_fit(model, given, number)
        with self._streams.lent(number, fit.sees_whole_batch):
            if self._loop.stage.has_begun and not self._position.steps_left:
                logger.warning(
                    "call %d of run.fit trains nothing, as the run's steps are done or it was stopped", self._count
                )
                fit.train_nothing()
                return fit.callbacks.history
            at = self._train_or_recall(fit, number)
        fit.callbacks.state.freeze()
        self._ended.append(self._keep(fit, at))
        return fit.callbacks.history

    def _train_or_recall(self, fit: Fit, number: int) -> FitProgress:
        tracker, position, restored, is_new = self._tracker, self._position, self._restored, self._loop.stage.has_begun
        if is_new and fit.is_done(Progress(step=0, fit=fit.start(Progress(step=0)))):
            return fit.train_nothing()
        if is_new:
            restored.start_over()
            position.leave_fits([ended.at for ended in self._ended])
        self._drop_replaced_optimizers(fit.model)
        holders = {str(n): ended.holder for n, ended in enumerate(self._ended)}
        tracker.track_fit(fit.model, fit.callbacks.state, fit.source.state, holders)
        live = walk(tracker.root)
        with tracker.taking_in(live):
            given = tracker.given_rates(live, is_first_call=not number)
            if is_first := self._loop.stage is Stage.NEW:
                self._loop.resume(live)
            stored = position.progress.ended_fits
            if number < len(stored):
                self._recall(fit, number, stored[number])
                return stored[number]
            if stored and not is_new:
                restored.restore_all()
            elif not is_first:
                restored.take_in()
            self._restore_outside(fit)
            tracker.note_rates({path: rate for path, rate in given.items() if not path.startswith(OWN_STATE)}, live)
        if restored.progress is None:  # a warm start takes none of this
            fit.callbacks.state.discard()
            if fit.source.state:
                fit.source.state.mark = None
        position.adopt(fit.source, fit.start(position.progress))
        at = fit.train(is_resumed=restored.progress is not None)
        if fit.given.epochs is not None and not fit.is_done(position.progress) and position.step >= position.last_step:
            text = "the config's steps end the run in epoch %d of %d. Raise them, or leave them out"
            logger.warning(text, at.epoch + 1, at.epochs)
        return at

    def _restore_outside(self, fit: Fit) -> None:
        restore, saved = self._restored.restore if self._restored.progress else None, fit.outside.saved
        if restore and (stored := {place for place in stored_places(restore, ()) if place[0] == OUTSIDE}):
            put_back(restore, (), held_outside(fit.find_outside()), OUTSIDE, {})
            saved.children |= {name: fit.outside.used[name] for _, name in sorted(stored)}
        self._tracker.keep_own(OUTSIDE, saved)

    def _keep(self, fit: Fit, at: FitProgress) -> _Ended:
        """Keeps the weights by the paths that they have now, since the program may go on to change the model."""
        live = walk({"model": fit.model})
        metrics = (n for n, thing in enumerate(live.objects) if isinstance(thing, keras.metrics.Metric))
        optimizers = {n for n, thing in enumerate(live.objects) if isinstance(thing, keras.optimizers.Optimizer)}
        others = live.graph.below([*metrics, *optimizers])
        stateful = (keras.Variable, tf.Variable, keras.random.SeedGenerator, tf.random.Generator)
        weights = [n for n, thing in enumerate(live.objects) if n not in others and isinstance(thing, stateful)]
        held = [Holder({live.paths[n]: live.objects[n] for n in sorted(nodes)}) for nodes in (weights, optimizers)]
        holder = Holder({"weights": held[0], "optimizers": held[1], "callbacks": fit.callbacks.state})
        return _Ended(fit.model, at, held[0], held[1], holder)

    def _drop_replaced_optimizers(self, model: keras.Model) -> None:
        if not self._ended:
            return
        models = {id(one): one for one in (model, *(ended.model for ended in self._ended))}
        live = walk({"models": list(models.values()), "tracked": dict(self._tracker.tracked)})
        for optimizer in (optimizer for optimizer in self._dropped if id(optimizer) in live.numbers):
            raise UsageError(
                f"the optimizer {optimizer.name} was replaced by a compile, and has not been saved since. To use it "
                "again, pass it to run.track before the first run.fit"
            )
        for children in (ended.optimizers.children for ended in self._ended):
            for path in [path for path, optimizer in children.items() if id(optimizer) not in live.numbers]:
                self._dropped.add(children.pop(path))

    def _recall(self, fit: Fit, number: int, at: FitProgress) -> None:
        """A call that had ended trains no more."""
        fit.introduce()
        state, step = fit.callbacks.state, self._position.step
        ended = self._keep(fit, at)
        restore = self._restored.restore_part({OWN_STATE: Holder({"ended": Holder({str(number): ended.holder})})})
        variables = {path: one for path, one in ended.weights.children.items() if isinstance(one, private.Trackable)}
        for path in (path for path, one in variables.items() if private.restored_at(one) != restore.uid):
            raise MismatchError(f"call {number + 1} of run.fit had ended, and its {path} has no stored value")
        for layer in walk({"model": fit.model}).objects:
            if keras_preprocessing.derives_constants(type(layer)):
                keras_preprocessing.derive_constants(layer)
        state.apply(has_ended=True)
        fit.skip_data(at)
        edited = f" It keeps the {at.epochs} epochs that it was given then." * (at.epochs != fit.given.epochs)
        logger.warning(
            "call %d of run.fit had ended, and returns its stored History.%s Its model has the weights of step %d, and "
            "not those that it ended on", number + 1, edited, step,
        )  # fmt: skip

    def require_no_calls(self) -> None:
        """Raises unless a custom loop may begin."""
        if self._count:
            raise UsageError(ONE_LOOP)
        self.require_all_calls()

    def require_all_calls(self) -> None:
        """Raises if the program has not got to the call that the run had reached."""
        stored = len(self._position.progress.ended_fits)
        if stored and not self._loop.stage.has_begun:
            raise MismatchError(
                f"the run had reached call {stored + 1} of run.fit, and the program makes {self._count}. For another "
                "program, give checkpoint.url a new place"
            )
