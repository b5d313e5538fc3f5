"""Save and resume inside a plain model.fit, in one process."""

import itertools
import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from shardpoint.adapters import keras_callbacks, keras_objects
from shardpoint.callbacks.rates import learning_rates, warn_of_edits
from shardpoint.callbacks.state import CallbackState
from shardpoint.checkpointer import Checkpointer
from shardpoint.errors import UsageError
from shardpoint.objects.python_state import State
from shardpoint.objects.walk import walk
from shardpoint.stores.urls import Url

logger = logging.getLogger("shardpoint")

_MADE_BY_FIT = (keras.callbacks.History, keras.callbacks.ProgbarLogger)
_ADVICE = "in the on_train_begin of a callback that comes after KerasCallback"


class KerasCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Saves after each epoch of a plain `model.fit` in one process, and has the next `fit` go on with the next epoch.

    A checkpoint's step is the number of epochs done. The order of examples is Keras's, and is not saved.

    Args:
        url: The run's folder, on a disk or in a bucket.
        callbacks: Those whose state should survive too. Give them to `fit` as well, before this one. It warns of
            others that have state.
        **options: As for Checkpointer.
    """

    def __init__(self, url: Url, *, callbacks: Sequence[keras.callbacks.Callback] = (), **options: Any) -> None:
        super().__init__()
        self._checkpointer = Checkpointer(url, **options)
        self._others = list(callbacks)

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        self._states = CallbackState(self._others)
        self._states.before_begin(walk(model))

    def on_train_begin(self, logs: Mapping[str, float] | None = None) -> None:
        beside = keras_callbacks.listed_beside(self)
        earlier = list(itertools.takewhile(lambda one: one is not self, beside)) if beside else self._others
        if any(other.model is not self.model for other in self._others):
            raise UsageError("the callbacks that KerasCallback saves must be given to fit as well, before it")
        for other in (other for other in self._others if all(other is not one for one in earlier)):
            logger.warning("%s comes after KerasCallback, so it does not resume. List it before", type(other).__name__)
        known = {id(one) for one in (self, *self._others)}
        unlisted = [one for one in beside if id(one) not in known and not isinstance(one, _MADE_BY_FIT)]
        self._unlisted, self._unlisted_names = CallbackState(unlisted), set[str]()
        ended, live = State(stopped_before=0, shapes="null"), walk({"model": self.model})
        self._root = {"model": self.model, "callbacks": self._states, "fit": ended}
        self._has_baseline, rates = False, learning_rates(live)
        done = self._checkpointer.restore(self._root).step
        warn_of_edits(rates, ended.setdefault("rates", {} if done else rates), learning_rates(live), _ADVICE)
        self._states.begin()
        if done is not None:
            if not self.model.built and (shapes := json.loads(ended["shapes"])):  # there may be no epoch left to do it
                self.model.build_from_config(shapes)
            if self.model.built and not self.model.optimizer.built:  # nor one to make the average that `fit` ends on
                keras_objects.build_optimizer(self.model.optimizer, self.model.trainable_variables)
            stopped = ended["stopped_before"] >= self.params["epochs"]
            keras_objects.set_initial_epoch(self.model, self.params["epochs"] if stopped else done)

    def on_epoch_begin(self, epoch: int, logs: Mapping[str, float] | None = None) -> None:
        if not self._has_baseline:
            self._has_baseline = True
            self._unlisted.before_begin(walk(self.model))

    def on_epoch_end(self, epoch: int, logs: Mapping[str, float] | None = None) -> None:
        self._states.is_stale = True
        self._states.warn_of_losses()
        for name in sorted({name.rpartition("-")[0] for name, _ in self._unlisted.changed()} - self._unlisted_names):
            self._unlisted_names.add(name)
            logger.warning(
                "a resume would start %s afresh. To save its state, pass it in KerasCallback's callbacks=", name
            )
        self._root["fit"]["stopped_before"] = self.params["epochs"] if self.model.stop_training else 0
        self._root["fit"]["shapes"] = json.dumps(self.model.get_build_config(), default=list)
        self.model.reset_metrics()  # as the next epoch will, perhaps before a restore can reach them
        numbers = {name: value for name, value in (logs or {}).items() if np.ndim(value) == 0}
        self._checkpointer.save(epoch + 1, self._root, numbers)

    def on_train_end(self, logs: Mapping[str, float] | None = None) -> None:
        keras_objects.set_initial_epoch(self.model, None)
        self._checkpointer.wait()
