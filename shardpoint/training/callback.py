"""Save and resume inside a plain model.fit, in one process."""

import json
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from shardpoint.adapters import keras_objects
from shardpoint.checkpointer import Checkpointer
from shardpoint.errors import UsageError
from shardpoint.objects.python_state import State
from shardpoint.stores.store import Url
from shardpoint.training.callback_state import CallbackState


class KerasCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Saves after each epoch, and has `fit` go on with the next. A checkpoint's step is the number of epochs done.

    `callbacks` are those whose state should survive too; in `fit`, list this one after them. Other arguments are
    Checkpointer's.
    """

    def __init__(self, url: Url, *, callbacks: Sequence[Any] = (), **options: Any) -> None:
        super().__init__()
        self._checkpointer = Checkpointer(url, **options)
        self._others = list(callbacks)

    def on_train_begin(self, logs: Any = None) -> None:
        if any(other.model is not self.model for other in self._others):
            raise UsageError("the callbacks that KerasCallback saves must be given to fit as well, before it")
        states, ended = CallbackState(self._others), State(stopped_before=0, shapes="null")
        self._root = {"model": self.model, "callbacks": states, "fit": ended}
        done = self._checkpointer.restore(self._root).step
        states.begin()
        if done is not None:
            if not self.model.built and (shapes := json.loads(ended["shapes"])):  # there may be no epoch left to do it
                self.model.build_from_config(shapes)
            if self.model.built and not self.model.optimizer.built:  # nor one to make the average that `fit` ends on
                keras_objects.build_optimizer(self.model.optimizer, self.model.trainable_variables)
            stopped = ended["stopped_before"] >= self.params["epochs"]
            keras_objects.set_initial_epoch(self.model, self.params["epochs"] if stopped else done)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._root["fit"]["stopped_before"] = self.params["epochs"] if self.model.stop_training else 0
        self._root["fit"]["shapes"] = json.dumps(self.model.get_build_config(), default=list)
        self.model.reset_metrics()  # as the next epoch will, perhaps before a restore can reach them
        numbers = {name: value for name, value in (logs or {}).items() if np.ndim(value) == 0}
        self._checkpointer.save(epoch + 1, self._root, numbers)

    def on_train_end(self, logs: Any = None) -> None:
        keras_objects.set_initial_epoch(self.model, None)
        self._checkpointer.wait()
