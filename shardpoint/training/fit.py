"""The training loop of a compiled Keras 3 model, on any number of workers."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import keras
import numpy as np
import tensorflow as tf

from shardpoint.adapters import keras_objects
from shardpoint.errors import UsageError
from shardpoint.training.callback_state import CallbackState
from shardpoint.training.optimizers import minimize


class Driver(Protocol):
    """What fitting needs of a Run."""

    strategy: Any

    def log(self, **values: Any) -> None: ...

    def stop(self) -> None: ...


class Fit:
    def __init__(self, run: Driver, model: Any, callbacks: Sequence[Any]) -> None:
        if not isinstance(model, keras.Model) or not model.compiled or model.optimizer is None:
            raise UsageError(
                "run.fit takes a Keras 3 model that was compiled with an optimizer, in run.strategy.scope()"
            )
        if type(model).train_step is not keras.Model.train_step:
            raise UsageError("run.fit cannot use a train_step of your own. Loop over run.batches and call run.minimize")
        if any(getattr(loss, "reduction", None) == "sum" for loss in tf.nest.flatten(model.loss)):
            raise UsageError("run.fit averages the loss over the global batch, so its reduction cannot be 'sum'")
        self._run, self._model, self._strategy = run, model, run.strategy
        self.history = keras.callbacks.History()
        self._callbacks = [*callbacks, self.history]
        self.state = CallbackState(self._callbacks)
        self._train = tf.function(lambda batch: self._strategy.run(self._train_step, args=(batch,)))
        self._test = tf.function(lambda *args: self._strategy.run(self._test_step, args=args), reduce_retracing=True)

    def _call(self, hook: str, *args: Any) -> None:
        for callback in self._callbacks:
            getattr(callback, hook)(*args)

    def build(self, example: Any) -> None:
        """Before the restore, so that all of it is checked at once; and the step is traced only once."""
        x, y, _ = keras.utils.unpack_x_y_sample_weight(example)
        with self._strategy.scope():
            keras_objects.build_compiled(self._model, x, y)

    def begin(self, examples: int, batch_size: int, total_steps: int) -> None:
        self._model.stop_training = False
        params = {
            "verbose": 0,
            "epochs": math.ceil(total_steps * batch_size / examples),
            "steps": math.ceil(examples / batch_size),
        }
        self._call("set_model", self._model)
        self._call("set_params", params)
        self._call("on_train_begin", {})
        self.state.begin()
        hooks = ("on_batch_end", "on_train_batch_end")
        base = keras.callbacks.Callback
        self._wants_loss = any(
            getattr(type(c), hook) is not getattr(base, hook) for c in self._callbacks for hook in hooks
        )

    def step(self, batch: Any, epoch: int, within: int) -> None:
        if self.state.open_epoch != epoch:
            self._call("on_epoch_begin", epoch, {})
            self.state.open_epoch = epoch
        self._call("on_train_batch_begin", within, {})
        losses = self._train(batch)
        self._run.log(loss=losses)
        if self._wants_loss:  # fetching it makes the step wait
            local = np.concatenate(self._strategy.experimental_local_results(losses))
            self._call("on_train_batch_end", within, {"loss": float(local.mean())})

    def end_epoch(self, epoch: int, validation: Iterator[tuple[Any, Any]] | None) -> None:
        logs = self._take_results()
        if validation is not None:
            self._call("on_test_begin", {})
            for batch, sizes in validation:
                self._test(batch, sizes)
            results = self._take_results()
            self._call("on_test_end", results)
            logs |= {f"val_{name}": value for name, value in results.items()}
        self._call("on_epoch_end", epoch, logs)
        self._run.log(**{"epoch_loss" if name == "loss" else name: value for name, value in logs.items()})

    def end_step(self) -> None:
        if self._model.stop_training:
            self._run.stop()

    def end(self) -> Any:
        with self._strategy.scope():  # with use_ema, the weights become their average
            self._model.optimizer.finalize_variable_values(self._model.trainable_weights)
        self._call("on_train_end", {name: values[-1] for name, values in self.history.history.items()})
        return self.history

    def _take_results(self) -> dict[str, Any]:
        """Reading a metric sums it over the replicas, so every worker gets the same."""
        with self._strategy.scope():
            results = {name: np.asarray(value).tolist() for name, value in self._model.get_metrics_result().items()}
            self._model.reset_metrics()
        return results

    def _measure(self, x: Any, y: Any, predicted: Any, weights: Any, training: bool) -> Any:
        """The mean loss once for each example, or each unmasked token, so that uneven shares weigh as they should."""
        first = tf.nest.flatten(predicted)[0]
        mask = keras_objects.mask_of(first)
        size = tf.shape(first)[0] if mask is None else tf.math.count_nonzero(mask, dtype=tf.int32)
        scaled = self._model.compute_loss(x, y, predicted, weights, training=training)  # divided by the replica count
        loss = tf.where(size > 0, scaled * self._strategy.num_replicas_in_sync, tf.zeros_like(scaled))
        next(metric for metric in self._model.metrics if metric.name == "loss").update_state(loss, sample_weight=size)
        self._model.compute_metrics(x, y, predicted, weights)
        return tf.fill([size], loss)

    def _train_step(self, batch: Any) -> Any:
        x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
        with tf.GradientTape() as tape:
            losses = self._measure(x, y, self._model(x, training=True), weights, training=True)
        minimize(self._model.optimizer, losses, self._model.trainable_variables, tape, None)
        return losses

    def _test_step(self, batch: Any, size: Any) -> None:
        x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
        predicted = self._model(x, training=False)

        def counted(value: Any) -> Any:
            return value if value is None else keras_objects.sliced_with_mask(value, size)

        x, y, predicted, weights = tf.nest.map_structure(counted, (x, y, predicted, weights))
        self._measure(x, y, predicted, weights, training=False)
