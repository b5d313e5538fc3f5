"""Several calls of run.fit in turn: what is kept of those that have ended, and how a resume finds the right one.

A checkpoint holds the model and the callbacks of the call that was under way, under the names that a lone call has. The
run's own state holds, for each earlier call, its callbacks as they ended, and its model's weights as they are now.
"""

import logging
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from shardpoint.adapters import keras_preprocessing, private
from shardpoint.adapters.keras_objects import Holder
from shardpoint.callbacks.rates import learning_rates
from shardpoint.errors import MismatchError, UsageError
from shardpoint.fit.epochs import Fit
from shardpoint.fit.inputs import Arguments
from shardpoint.format.graph import OWN_STATE
from shardpoint.format.manifest import FitProgress, Progress
from shardpoint.loop.core import Core
from shardpoint.objects.walk import walk

logger = logging.getLogger("shardpoint")


class _Ended(NamedTuple):
    model: Any
    at: FitProgress
    weights: Holder
    optimizers: Holder
    holder: Holder


class FitCalls:
    def __init__(self, core: Core, log: Callable[..., None]) -> None:
        self.count = 0
        self._core, self._log = core, log
        self._ended: list[_Ended] = []
        self._dropped: weakref.WeakSet[Any] = weakref.WeakSet()  # optimizers that a later `compile` replaced

    def call(self, model: Any, given: Arguments) -> Any:
        core, number = self._core, len(self._ended)
        self.count += 1
        core.streams.install()
        fit = Fit(core, model, given, number, self._log)
        with core.streams.lent(number):
            if core.loop.has_begun and not core.loop.steps_left:
                logger.warning(
                    "call %d of run.fit trains nothing, as the run's steps are done or it was stopped", self.count
                )
                fit.train(loops=False)
                return fit.callbacks.history
            at = self._train_or_recall(fit, number)
        fit.callbacks.state.freeze()
        self._ended.append(self._keep(fit, at))
        return fit.callbacks.history

    def _train_or_recall(self, fit: Fit, number: int) -> FitProgress:
        core, loop, is_new = self._core, self._core.loop, self._core.loop.has_begun
        if is_new and fit.is_done(Progress(step=0, fit=fit.start(Progress(step=0)))):
            return fit.train(loops=False)
        if is_new:
            core.restored.start_over()
            kept = {name: getattr(loop.progress, name) for name in ("step", "seed", "params", "skips")}
            loop.progress = Progress(**kept, ended_fits=[ended.at for ended in self._ended])
        self._drop_replaced_optimizers(fit.model)
        self._put_in_root(fit)
        live = walk(core.root)
        with core.taking_in(live):
            given = learning_rates(live, restored_too=bool(number))
            is_first = core.ask_for_state(live)
            stored = loop.progress.ended_fits
            if number < len(stored):
                self._recall(fit, number, stored[number])
                return stored[number]
            if stored and not is_new:
                core.restored.restore_all()
            elif not is_first:
                core.restored.take_in()
            core.note_rates({path: rate for path, rate in given.items() if not path.startswith(OWN_STATE)}, live)
        if core.restored.progress is None:  # a warm start takes none of this
            fit.callbacks.state.discard()
            if fit.source.state:
                fit.source.state.mark = None
        loop.update(fit=fit.start(loop.progress))
        loop.progress = fit.source.adopt(loop.progress)
        at = fit.train(loops=True)
        if (
            fit.given.epochs is not None
            and not fit.is_done(loop.progress)
            and loop.progress.step >= core.settings.steps
        ):
            logger.warning(
                "the config's steps end the run in epoch %d of %d. Raise them, or leave them out",
                at.epoch + 1,
                at.epochs,
            )
        return at

    def _put_in_root(self, fit: Fit) -> None:
        core, model = self._core, fit.model
        core.root.clear()
        core.root.update(core.tracked)
        if not core.tracked or id(model) not in walk(core.tracked).numbers:
            core.root["fitted_model" if "model" in core.tracked else "model"] = model
        if "callbacks" in core.tracked:
            raise UsageError("run.fit tracks its callbacks under that name, so give run.track another")
        core.root["callbacks"] = fit.callbacks.state
        reached = walk(core.root).numbers
        metrics = {str(n): metric for n, metric in enumerate(model.metrics) if id(metric) not in reached}
        ended = {str(n): one.holder for n, one in enumerate(self._ended)}
        own = {"metrics": metrics, "ended": ended}
        core.keep_own({"input": fit.source.state, **{name: Holder(one) for name, one in own.items() if one}})

    def _keep(self, fit: Fit, at: FitProgress) -> _Ended:
        """By the paths that they have now, since the program may go on to change the model."""
        live = walk({"model": fit.model})
        metrics = (n for n, thing in enumerate(live.objects) if isinstance(thing, keras.metrics.Metric))
        optimizers = {n for n, thing in enumerate(live.objects) if isinstance(thing, keras.optimizers.Optimizer)}
        others = live.graph.below([*metrics, *optimizers])
        stateful = (keras.Variable, tf.Variable, keras.random.SeedGenerator, tf.random.Generator)
        weights = [n for n, thing in enumerate(live.objects) if n not in others and isinstance(thing, stateful)]
        held = [Holder({live.paths[n]: live.objects[n] for n in sorted(nodes)}) for nodes in (weights, optimizers)]
        holder = Holder({"weights": held[0], "optimizers": held[1], "callbacks": fit.callbacks.state})
        return _Ended(fit.model, at, held[0], held[1], holder)

    def _drop_replaced_optimizers(self, model: Any) -> None:
        if not self._ended:
            return
        models = {id(one): one for one in (model, *(ended.model for ended in self._ended))}
        live = walk({"models": list(models.values()), "tracked": dict(self._core.tracked)})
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
        state, step = fit.callbacks.state, self._core.loop.progress.step
        ended = self._keep(fit, at)
        restore = self._core.restored.restore_part({OWN_STATE: Holder({"ended": Holder({str(number): ended.holder})})})
        variables = {path: one for path, one in ended.weights.children.items() if isinstance(one, private.Trackable)}
        for path in (path for path, one in variables.items() if private.restored_at(one) != restore.uid):
            raise MismatchError(f"call {number + 1} of run.fit had ended, and its {path} has no stored value")
        for layer in walk({"model": fit.model}).objects:
            if keras_preprocessing.derives_constants(type(layer)):
                keras_preprocessing.derive_constants(layer)
        state.apply()
        fit.skip_data(at)
        edited = f" It keeps the {at.epochs} epochs that it was given then." * (at.epochs != fit.given.epochs)
        logger.warning(
            "call %d of run.fit had ended, and returns its stored History.%s Its model has the weights of step %d, and "
            "not those that it ended on", number + 1, edited, step,
        )  # fmt: skip

    def require_all_calls(self) -> None:
        """Of a program that ends, or begins a loop of its own."""
        stored = len(self._core.loop.progress.ended_fits)
        if stored and not self._core.loop.has_begun:
            raise MismatchError(
                f"the run had reached call {stored + 1} of run.fit, and the program makes {self.count}. For another "
                "program, give checkpoint.url a new place"
            )
