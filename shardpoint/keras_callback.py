"""Save and resume inside a plain model.fit, in one process."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from shardpoint.adapters import keras_callbacks, keras_objects
from shardpoint.callbacks.rates import apply_edits, learning_rates
from shardpoint.callbacks.state import CallbackState
from shardpoint.checkpointer import Checkpointer, best_rule
from shardpoint.errors import UsageError
from shardpoint.objects.python_state import State
from shardpoint.objects.walk import walk
from shardpoint.stores.urls import Url

_NOT_SAVED = (keras.callbacks.History, keras.callbacks.ProgbarLogger, keras.callbacks.BackupAndRestore)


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
        self._listed = list(callbacks)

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
            self._checkpointer.wait()
            self._checkpointer = self._open(keep_best=best.model_dump() if best else False)
        ended, live = State(stopped_before=0, shapes="null"), walk({"model": self.model})
        self._root = {"model": self.model, "callbacks": self._states, "fit": ended}
        rates = learning_rates(live)
        done = self._checkpointer.restore(self._root).step
        apply_edits(live, rates, ended.get("rates", {}))
        ended["rates"] = rates
        self._states.begin()
        if done is not None:
            if not self.model.built and (shapes := json.loads(ended["shapes"])):  # there may be no epoch left to do it
                self.model.build_from_config(shapes)
            if self.model.built and not self.model.optimizer.built:  # nor one to make the average that `fit` ends on
                keras_objects.build_optimizer(self.model.optimizer, self.model.trainable_variables)
            stopped = ended["stopped_before"] >= self.params["epochs"]
            keras_objects.set_initial_epoch(self.model, self.params["epochs"] if stopped else done)

    def on_epoch_end(self, epoch: int, logs: Mapping[str, float] | None = None) -> None:
        self._states.is_stale = True
        self._root["fit"]["stopped_before"] = self.params["epochs"] if self.model.stop_training else 0
        self._root["fit"]["shapes"] = json.dumps(self.model.get_build_config(), default=list)
        self.model.reset_metrics()  # as the next epoch will, perhaps before a restore can reach them
        numbers = {name: value for name, value in (logs or {}).items() if np.ndim(value) == 0}
        self._checkpointer.save(epoch + 1, self._root, numbers)

    def on_train_end(self, logs: Mapping[str, float] | None = None) -> None:
        keras_objects.set_initial_epoch(self.model, None)
        self._checkpointer.wait()
