"""Save and resume inside a plain model.fit, of Keras or of tf-keras."""

import contextlib
import functools
import itertools
import json
import logging
import time
import weakref
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from pydantic import TypeAdapter, ValidationError

from shardpoint.adapters import keras_callbacks, keras_objects, private, tf_keras_models
from shardpoint.adapters.keras_epochs import FitInput, frame_of_fit
from shardpoint.adapters.keras_objects import Holder
from shardpoint.callbacks.preemption import Preemption
from shardpoint.callbacks.rates import Rates, apply_edits, learning_rates
from shardpoint.callbacks.state import CallbackState
from shardpoint.checkpointer import Checkpointer, best_rule, save_at
from shardpoint.errors import UsageError
from shardpoint.format.graph import OWN_STATE
from shardpoint.format.manifest import Progress
from shardpoint.group.rank import spanning_strategy
from shardpoint.group.team import Team
from shardpoint.objects.copies import LAST_STEP, WEIGHTS, Copy, Place, holder_of, weights_of
from shardpoint.objects.python_state import State
from shardpoint.objects.walk import walk
from shardpoint.plain_fit.forward import EPOCH, FastForward, loose_totals
from shardpoint.plain_fit.order import Order
from shardpoint.protocol.config import Period
from shardpoint.restoring.own_values import put_back, stored_places
from shardpoint.restoring.restore import Restore
from shardpoint.restoring.status import restore_of
from shardpoint.runs.reading import checkpoints
from shardpoint.stores.urls import Url

logger = logging.getLogger("shardpoint")

_NOT_SAVED = ("History", "ProgbarLogger", "BackupAndRestore")
# By optimizer: the rates that the program gave, and those that its last fit left. Only a change of those is an edit.
_RATES: weakref.WeakKeyDictionary[object, tuple[Rates, Rates]] = weakref.WeakKeyDictionary()
# By model and URL: the optimizer with which a fit has ended there.
_ENDED: weakref.WeakKeyDictionary[object, dict[str, weakref.ref[object]]] = weakref.WeakKeyDictionary()


class KerasCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Saves after each epoch of a plain `model.fit`, and has the next `fit` go on from the last checkpoint.

    On SIGTERM, SIGUSR1 or SIGUSR2 it saves after the step under way, and ends the process with 75. It serves Keras and
    tf-keras. Under a MultiWorkerMirroredStrategy, every worker has one with the same URL.

    A checkpoint's step is the number of epochs done.

    Args:
        url: The run's folder, on a disk or in a bucket.
        every: Also saves within an epoch, after so many steps, or after a time such as "10m".
        callbacks: The state of all callbacks of `fit` is saved, except that of a History, which has this call's epochs
            as it does after `initial_epoch`. A History that is listed here too has those of all calls.
        **options: As for Checkpointer.
    """

    _supports_tf_logs = True  # so that tf-keras does not wait for each step's logs

    def __init__(
        self,
        url: Url,
        *,
        every: int | str | timedelta | None = None,
        callbacks: Sequence[keras.callbacks.Callback] = (),
        **options: Any,
    ) -> None:
        super().__init__()
        self._every, self._url = _period(every), str(url)
        self._keep_best = options.pop("keep_best", None)  # its direction may be known only to the model's metric
        self._stored = functools.partial(checkpoints, url, storage_options=options.get("storage_options"))
        self._open = functools.partial(Checkpointer, url, **options)
        self._checkpointer, self._preemption, self._team = self._open(), Preemption(), Team()
        self._listed, self._best_metric = list(callbacks), ""
        self._last_step: tuple[int, dict[str, float], dict[Place, Copy]] | None = None  # while the fit is ending
        self._forward: FastForward | None = None
        self._order: Order | None = None
        self._unmade: Restore | None = None  # while metrics that have yet to be made would get an epoch's totals

    def _implements_train_batch_hooks(self) -> bool:
        return True

    def _implements_test_batch_hooks(self) -> bool:
        return False

    _implements_predict_batch_hooks = _implements_test_batch_hooks

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        self._list = listed = keras_callbacks.list_of(self)
        others = keras_callbacks.move_last(self, listed) if listed else []
        others = [
            one for one in others if not (keras_callbacks.is_a(one, *_NOT_SAVED) or isinstance(one, KerasCallback))
        ]
        self._states = CallbackState(list({id(one): one for one in (*self._listed, *others)}.values()))
        self._states.before_begin(walk(model))

    def on_train_begin(self, logs: Mapping[str, float] | None = None) -> None:
        if any(other.model is not self.model for other in self._listed):
            raise UsageError("the callbacks that KerasCallback lists must be given to fit as well")
        if self._keep_best is not None:
            best = best_rule(self._keep_best, self.model)
            self._best_metric = best.metric if best else ""
            self._checkpointer.wait()
            self._checkpointer = self._open(keep_best=best.model_dump() if best else False)
        self._refuse_another_phase()
        tf_keras_models.make_rates(self.model.optimizer)
        ended, live = State(stopped_before=0, shapes="null"), walk({"model": self.model})
        self._team, self._order = Team(spanning_strategy(live)), None
        self._root = {"model": self.model, "callbacks": self._states, "fit": ended}
        if frame := frame_of_fit():  # A loop of the program's own may call the hooks too.
            self._order = Order(FitInput(frame), self._team, self.params["steps"], self.params["epochs"])
            self._root["data"] = self._order.bookmark
        given, left = _RATES.get(self.model.optimizer or self.model, ({}, {}))
        rates = {name: given[name] if rate == left.get(name) else rate for name, rate in learning_rates(live).items()}
        status, self._last_step, self._forward = self._checkpointer.restore(self._root), None, None
        edits = apply_edits(live, rates, ended.get("rates", {}))
        ended["rates"] = rates
        self._states.begin()
        self._states.resume(edits)
        if status.step is not None:
            self._go_on(restore_of(status), status.step, edits)
        self._unsaved_steps, self._saved_at = 0, time.monotonic()
        self._at_once = int(tf.convert_to_tensor(self.model.steps_per_execution or 1))
        self._preemption.listen(
            lambda frame: frame.f_code.co_name == "fit" and frame.f_locals.get("self") is self.model
        )

    def _refuse_another_phase(self) -> None:
        earlier = _ENDED.get(self.model, {}).get(self._url)
        if earlier and earlier() is not self.model.optimizer and self._stored():
            raise UsageError(
                "the model was compiled with another optimizer after a fit had ended, and would now get the state of "
                "that fit. Give each phase of training a KerasCallback with a URL of its own"
            )

    def _build(self, shapes: object) -> None:
        """From shapes alone, tf-keras would build with floats."""
        if self._order and self._order.spec is not None and tf_keras_models.has_stock_step(self.model):
            tf_keras_models.build_for(self.model, self._order.spec)
        else:
            self.model.build_from_config(shapes)

    def _go_on(self, restore: Restore, done: int, edits: Rates) -> None:
        model, ended, epochs = self.model, self._root["fit"], self.params["epochs"]
        if not model.built and (shapes := json.loads(ended["shapes"])):  # there may be no epoch left to do it
            self._build(shapes)
        if model.built and keras_objects.build_method(optimizer := private.unwrapped(model.optimizer)):
            keras_objects.build_optimizer(optimizer, model.trainable_variables)  # nor to make the average to end on
        put_back(restore, (LAST_STEP,), weights_of(model), WEIGHTS, self._root)
        stopped = ended["stopped_before"] >= epochs
        _start_at(model, epochs if stopped else done)
        if (stopped or done >= epochs) and not stored_places(restore, (LAST_STEP,)):
            self._states.refresh()
            self._hold_last_step(done, {})
        if (stopped or done >= epochs) and not self._team.rank:
            logger.warning("this fit trains nothing, as the stored one has ended with epoch %d", done)
        if stopped or done >= epochs or not restore.reader.manifest:
            return
        batches, order = restore.reader.manifest.progress.batches, self._order
        obstacle = order.go_back(done, bool(batches)) if order else "the loop is not that of model.fit"
        if batches:
            self._unmade, then = restore, functools.partial(self._states.resume, edits)
            if order and not obstacle:
                self._forward = FastForward(self._root, restore, batches, ended["logs"], order, then)
            else:
                logger.warning("epoch %d begins again, so that no example is left out: %s", done + 1, obstacle)
                self._leave_metrics_as_made()

    def on_epoch_begin(self, epoch: int, logs: Mapping[str, float] | None = None) -> None:
        self._epoch = epoch
        if self._order:
            self._order.begin_epoch(is_resumed=self._forward is not None)
        if self._forward:
            self._forward.begin(self._list)

    def on_train_batch_begin(self, batch: int, logs: Mapping[str, float] | None = None) -> None:
        if self._order:
            self._order.begin_step()

    def on_train_batch_end(self, batch: int, logs: Mapping[str, float] | None = None) -> None:
        if self._forward:
            is_leaving = self._any_is_preempted()
            if is_leaving or not self._forward.batches_left:
                self._end_forward()
            if is_leaving:
                self._leave("Nothing was trained, so all")
            return
        self._unmade, self._unsaved_steps = None, self._unsaved_steps + self._at_once
        if isinstance(self._every, timedelta):
            is_due = time.monotonic() - self._saved_at >= self._every.total_seconds()
        else:
            is_due = self._every is not None and self._unsaved_steps >= self._every
        is_due, is_leaving = self._team.any(is_due, self._preemption.number is not None)
        if (is_due or is_leaving) and not self.model.stop_training:
            own = {place: Copy(held.resource) for place, held in loose_totals(self.model).items()}
            self._root["fit"]["logs"] = _numbers(logs)
            self._save(
                Progress(step=self._epoch, batches=batch + 1),
                {OWN_STATE: Holder({EPOCH: holder_of(own)})} if own else {},
                {},
            )
            if is_leaving:
                self._leave(f"Step {batch + 1} of epoch {self._epoch + 1}")

    def _end_forward(self) -> None:
        forward, self._forward = self._forward, None
        if forward:
            forward.end()

    def on_test_begin(self, logs: Mapping[str, float] | None = None) -> None:
        self._leave_metrics_as_made()

    def _leave_metrics_as_made(self) -> None:
        restore, self._unmade = self._unmade, None
        if restore and not self._forward:  # The checkpoint was of the epoch's last step.
            restore.leave_as_made(self._root, self.model.metrics)

    def on_epoch_end(self, epoch: int, logs: Mapping[str, float] | None = None) -> None:
        self._end_forward()
        self._leave_metrics_as_made()
        self._root["fit"]["stopped_before"] = self.params["epochs"] if self.model.stop_training else 0
        self._root["fit"].pop("logs", None)
        self.model.reset_metrics()  # as the next epoch will, perhaps before a restore can reach them
        self._save(Progress(step=epoch + 1), {}, numbers := _numbers(logs))
        if self.model.stop_training or epoch + 1 >= self.params["epochs"]:
            self._hold_last_step(epoch + 1, numbers)
        elif self._any_is_preempted():
            self._leave(f"Epoch {epoch + 1}")

    def _save(self, progress: Progress, own: Mapping[str, object], numbers: Mapping[str, float]) -> None:
        self._states.is_stale = True
        if self._order:
            self._order.note(is_within_epoch=bool(progress.batches))
        self._root["fit"]["shapes"] = json.dumps(self.model.get_build_config(), default=list)
        save_at(self._checkpointer, progress, {**self._root, **own}, numbers)
        self._unsaved_steps, self._saved_at = 0, time.monotonic()

    def _any_is_preempted(self) -> bool:
        return self._team.any(False, self._preemption.number is not None)[1]

    def _leave(self, where: str) -> None:
        self._checkpointer.wait()
        self._preemption.leave(where)

    def _hold_last_step(self, epochs: int, numbers: Mapping[str, float]) -> None:
        copies = {place: Copy(held.resource) for place, held in weights_of(self.model).items()}
        self._last_step = epochs, {name: one for name, one in numbers.items() if name != self._best_metric}, copies

    def on_train_end(self, logs: Mapping[str, float] | None = None) -> None:
        _start_at(self.model, None)
        left = learning_rates(walk({"model": self.model}))
        _RATES[self.model.optimizer or self.model] = self._root["fit"]["rates"], left
        if self.model.optimizer:
            _ENDED.setdefault(self.model, {})[self._url] = weakref.ref(self.model.optimizer)
        if self._last_step:  # restore_best_weights and use_ema have changed the model by now
            (epochs, numbers, copies), now, self._last_step = self._last_step, weights_of(self.model), None
            differs = [at in now and not one.is_like(now[at].resource) for at, one in copies.items()]
            changed = dict(itertools.compress(copies.items(), self._team.any(False, *differs)[1:]))
            if changed:
                own = Holder({LAST_STEP: holder_of(changed)})
                self._checkpointer.save(epochs, {**self._root, OWN_STATE: own}, numbers)
        self._checkpointer.wait()
        if self._any_is_preempted():
            self._leave("The end of the fit")
        self._preemption.stop_listening()
        self._order = None  # which holds on to the data


def _period(every: object) -> int | timedelta | None:
    if every is None:
        return None
    written = f"{every.total_seconds():f}s" if isinstance(every, timedelta) else every
    with contextlib.suppress(ValidationError):
        period: int | timedelta | str = TypeAdapter(Period).validate_python(written)
        if not isinstance(period, str):  # "auto" needs a coordinator
            return period
    raise UsageError(f'every is a number of steps or a time such as "10m", not {every!r}')


def _numbers(logs: Mapping[str, Any] | None) -> dict[str, float]:
    """A callback may have added text or a list."""
    found = {name: np.asarray(value) for name, value in (logs or {}).items() if not isinstance(value, list | tuple)}
    return {name: float(value) for name, value in found.items() if not value.ndim and value.dtype.kind not in "OSUMmc"}


def _start_at(model: keras.Model, epoch: int | None) -> None:
    (tf_keras_models.start_at if tf_keras_models.is_model(model) else keras_objects.set_initial_epoch)(model, epoch)
