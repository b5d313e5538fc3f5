"""Making a plain `model.fit` go on within an epoch, which Keras cannot."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

import keras
import tensorflow as tf

from shardpoint.adapters import keras_steps
from shardpoint.adapters.keras_epochs import frame_of_fit
from shardpoint.adapters.patches import Function, Patch
from shardpoint.loop import statistics
from shardpoint.objects.copies import Held, Place, held_in
from shardpoint.objects.walk import walk
from shardpoint.plain_fit.order import Order
from shardpoint.restoring.own_values import put_back
from shardpoint.restoring.restore import Restore

EPOCH, METRICS = "epoch", "metrics"  # the path, in the run's own state, of the totals that the model does not hold


def loose_totals(model: keras.Model) -> dict[Place, Held]:
    """tf-keras keeps the metrics of `compile` apart from the model's objects."""
    reached = walk(model).numbers
    live = walk({metric.name: metric for metric in model.metrics if id(metric) not in reached})
    return held_in(METRICS, live, set(live.variables()))


def _frames() -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(sys._getframe())]


class FastForward:
    """The epoch begins as usual. Its first batches are then dropped, with no callback hearing of them.

    After that, all that the epoch's beginning has changed is put back.
    """

    def __init__(
        self,
        root: Mapping[str, Any],
        restore: Restore,
        batches: int,
        logs: Mapping[str, float],
        order: Order,
        then: Callable[[], None],
    ) -> None:
        self._model, self._restore, self._logs, self._then = root["model"], restore, logs, then
        self.batches_left, self._has_ended, self._order = batches, False, order
        self._held = statistics.hold(live := walk(self._model), list(live.variables()))
        self._patches = contextlib.ExitStack()

    def begin(self, listed: Any) -> None:
        """Call it after the other callbacks' on_epoch_begin."""
        others, listed.callbacks = listed.callbacks, listed.callbacks[-1:]
        self._patches.callback(setattr, listed, "callbacks", others)
        self._fit = frame_of_fit()
        self._patches.enter_context(Patch.TRAIN_FUNCTION.around(self._drop, on=self._model))

    def _drop(self, stock: Function, iterator: Iterator[object]) -> Mapping[str, float]:
        if self._fit not in _frames():  # That fit has raised, and this is a later one.
            self._patches.close()
            return stock(iterator)  # type: ignore[no-any-return]
        count = min(int(tf.convert_to_tensor(self._model.steps_per_execution)), self.batches_left)
        if count == self.batches_left and not isinstance(self._model, keras.Model) and not self._model.run_eagerly:
            stock.get_concrete_function(iterator)  # type: ignore[attr-defined]  # which makes the metrics
        try:
            if not (taken := self._order.drop(iterator, count)):
                raise tf.errors.OutOfRangeError(None, None, "the data has ended")
        except BaseException:
            self.end()
            raise
        self.batches_left -= count
        if not self.batches_left and isinstance(self._model, keras.Model):  # The epoch may end, and ask for results.
            keras_steps.build_metrics(self._model, taken[-1])
        return dict(self._logs)

    def end(self) -> None:
        if self._has_ended:
            return
        self.batches_left, self._has_ended = 0, True
        self._patches.close()
        statistics.put_back(self._held)
        put_back(self._restore, (EPOCH,), loose_totals(self._model), "", {})
        self._held = []
        self._then()
