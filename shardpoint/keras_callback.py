"""Save and resume inside a plain model.fit, in one process."""

import functools
import json
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from shardpoint.adapters import keras_callbacks, keras_objects
from shardpoint.adapters.keras_objects import Holder
from shardpoint.callbacks.rates import Rates, apply_edits, learning_rates
from shardpoint.callbacks.state import CallbackState
from shardpoint.checkpointer import Checkpointer, best_rule
from shardpoint.errors import UsageError
from shardpoint.format.graph import OWN_STATE
from shardpoint.objects.copies import LAST_STEP, WEIGHTS, Copy, Place, holder_of, weights_of
from shardpoint.objects.python_state import State
from shardpoint.objects.walk import walk
from shardpoint.restoring.own_values import put_back, stored_places
from shardpoint.restoring.status import restore_of
from shardpoint.stores.urls import Url

_NOT_SAVED = (keras.callbacks.History, keras.callbacks.ProgbarLogger, keras.callbacks.BackupAndRestore)
# By optimizer: the rates that the program gave, and those that its last fit left. Only a change of those is an edit.
_RATES: weakref.WeakKeyDictionary[object, tuple[Rates, Rates]] = weakref.WeakKeyDictionary()


class KerasCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Saves after each epoch of a plain `model.fit` in one process, and has the next `fit` go on with the next epoch.

    A checkpoint's step is the number of epochs done. The order of examples is Keras's, and is not saved.

    Args:
        url: The run's folder, on a disk or in a bucket.
        callbacks: The state of all callbacks of `fit` is saved, except that of a History, which has this call's epochs
            as it does after `initial_epoch`. A History that is listed here too has those of all calls.
        **options: As for Checkpointer.
    """

    def __init__(self, url: Url, *, callbacks: Sequence[keras.callbacks.Callback] = (), **options: Any) -> None:
        super().__init__()
        self._keep_best = options.pop("keep_best", None)  # its direction may be known only to the model's metric
        self._open = functools.partial(Checkpointer, url, **options)
        self._checkpointer = self._open()
        self._listed, self._best_metric = list(callbacks), ""
        self._last_step: tuple[int, dict[str, float], dict[Place, Copy]] | None = None  # while the fit is ending

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        others = [one for one in keras_callbacks.move_last(self) if not isinstance(one, (*_NOT_SAVED, KerasCallback))]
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
        ended, live = State(stopped_before=0, shapes="null"), walk({"model": self.model})
        self._root = {"model": self.model, "callbacks": self._states, "fit": ended}
        given, left = _RATES.get(self.model.optimizer or self.model, ({}, {}))
        rates = {name: given[name] if rate == left.get(name) else rate for name, rate in learning_rates(live).items()}
        status, self._last_step = self._checkpointer.restore(self._root), None
        done = status.step
        edits = apply_edits(live, rates, ended.get("rates", {}))
        ended["rates"] = rates
        self._states.begin()
        self._states.resume(edits)
        if done is not None:
            if not self.model.built and (shapes := json.loads(ended["shapes"])):  # there may be no epoch left to do it
                self.model.build_from_config(shapes)
            if self.model.built and not self.model.optimizer.built:  # nor one to make the average that `fit` ends on
                keras_objects.build_optimizer(self.model.optimizer, self.model.trainable_variables)
            put_back(restore_of(status), (LAST_STEP,), weights_of(self.model), WEIGHTS, self._root)
            stopped = ended["stopped_before"] >= self.params["epochs"]
            keras_objects.set_initial_epoch(self.model, self.params["epochs"] if stopped else done)
            if (stopped or done >= self.params["epochs"]) and not stored_places(restore_of(status), (LAST_STEP,)):
                self._states.refresh()
                self._hold_last_step(done, {})

    def on_epoch_end(self, epoch: int, logs: Mapping[str, float] | None = None) -> None:
        self._states.is_stale = True
        self._root["fit"]["stopped_before"] = self.params["epochs"] if self.model.stop_training else 0
        self._root["fit"]["shapes"] = json.dumps(self.model.get_build_config(), default=list)
        self.model.reset_metrics()  # as the next epoch will, perhaps before a restore can reach them
        numbers = {name: value for name, value in (logs or {}).items() if np.ndim(value) == 0}
        self._checkpointer.save(epoch + 1, self._root, numbers)
        if self.model.stop_training or epoch + 1 >= self.params["epochs"]:
            self._hold_last_step(epoch + 1, numbers)

    def _hold_last_step(self, epochs: int, numbers: Mapping[str, float]) -> None:
        copies = {place: Copy(held.resource) for place, held in weights_of(self.model).items()}
        self._last_step = epochs, {name: one for name, one in numbers.items() if name != self._best_metric}, copies

    def on_train_end(self, logs: Mapping[str, float] | None = None) -> None:
        keras_objects.set_initial_epoch(self.model, None)
        left = learning_rates(walk({"model": self.model}))
        _RATES[self.model.optimizer or self.model] = self._root["fit"]["rates"], left
        if self._last_step:  # restore_best_weights and use_ema have changed the model by now
            (epochs, numbers, copies), now, self._last_step = self._last_step, weights_of(self.model), None
            changed = {at: one for at, one in copies.items() if at in now and not one.is_like(now[at].resource)}
            if changed:
                own = Holder({LAST_STEP: holder_of(changed)})
                self._checkpointer.save(epochs, {**self._root, OWN_STATE: own}, numbers)
        self._checkpointer.wait()
