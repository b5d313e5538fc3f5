"""Making a Keras step on one share of a batch add up over the replicas.

A replica's weight is its part of the global batch. Gradients and scalar metrics are weighted means, and Keras's own
losses are arranged so that their weighted mean is the global batch's loss.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from shardpoint.adapters import keras_optimizers, keras_steps, private
from shardpoint.adapters.handles import assign
from shardpoint.adapters.patches import Function, Patch, around_each
from shardpoint.adapters.private import Gradient
from shardpoint.data.source import Batch
from shardpoint.errors import UsageError
from shardpoint.group.collectives import all_sum
from shardpoint.loop.variables import SCRATCH
from shardpoint.updates import optimizers
from shardpoint.updates.sharded_variables import of_users


class Share(NamedTuple):
    size: tf.Tensor
    total: tf.Tensor
    weight: tf.Tensor
    mean_weight: tf.Tensor  # the same, rounded as run.minimize rounds it


class Shares:
    """Each replica's Share lies in a variable, so that a nested tf.function can read it too."""

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        with strategy.scope(), private.without_broadcast(strategy):
            self._variable = tf.Variable(tf.ones(len(Share._fields)), trainable=False, name=f"{SCRATCH}share")
        self._told: object = None

    def tell(self, batch: Batch) -> None:
        if self._told != (told := (batch.sizes, batch.total)):
            self._told = told
            for replica, size in zip(private.components(self._variable), batch.sizes, strict=True):
                summed = float(tf.reduce_sum(tf.fill([size], np.float32(1) / np.float32(batch.total))))
                share = Share(size, batch.total, size / batch.total, summed)
                assign((replica,), tf.constant(list(map(float, share))))

    def own(self) -> Share:
        return Share(*tf.unstack(tf.convert_to_tensor(self._variable)))


def _times(value: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    if isinstance(value, tf.IndexedSlices):
        return tf.IndexedSlices(_times(value.values, factor), value.indices, value.dense_shape)
    return None if value is None else value * tf.cast(factor, value.dtype)


class Corrections:
    def __init__(self, model: keras.Model, shares: Shares, replicas: int, is_stock: bool) -> None:
        self._losses: dict[int, tf.Tensor] = {}  # by replica: what the mean named loss was last given
        self._model, self._own, self._replicas, self._is_stock = model, shares.own, replicas, is_stock

    @contextlib.contextmanager
    def applied(self, known_optimizers: Sequence[keras.Optimizer]) -> Iterator[None]:
        self._losses, model = {}, self._model
        with contextlib.ExitStack() as stack:
            enter = stack.enter_context
            enter(optimizers.differentiating())
            enter(keras_steps.making_variables_eagerly())
            enter(around_each({Patch.MEAN: self._update_mean, Patch.GRADIENT_SUM: _refuse}))
            for optimizer in known_optimizers:
                enter(Patch.APPLY.around(functools.partial(self._apply, optimizer), on=optimizer))
            if self._is_stock:
                enter(Patch.SCALE_LOSS.around(self._scale_loss, on=model.optimizer))
            if self._replicas > 1:
                enter(around_each({Patch.LOSS_SCALING: lambda _, loss: loss, Patch.REDUCTION: self._reduce}))
            yield

    def loss(self, otherwise: tf.Tensor) -> tf.Tensor:
        return self._losses.get(_replica(), otherwise)

    def _as_sum(self, value: tf.Tensor, part: tf.Tensor = 1.0) -> tf.Tensor:
        """Corrects a value of which the global batch's is the sum over the replicas, each times its `part`."""
        return _times(value, tf.math.divide_no_nan(part, self._own().weight))

    # Gradients.

    def _scale_loss(self, stock: Function, loss: tf.Tensor) -> tf.Tensor:
        return stock(_times(loss, self._own().mean_weight))

    def _apply(
        self, optimizer: keras.Optimizer, stock: Function, grads: Gradient, trainable_variables: Any = None
    ) -> None:
        if optimizers.is_applying():
            stock(grads, trainable_variables)
        elif len(grads):
            variables = keras_optimizers.trained_by(optimizer) if trainable_variables is None else trainable_variables
            is_weighted = self._is_stock or self._replicas == 1
            if not is_weighted and (sharded := of_users(variables)):  # its gradient has every replica's share in it
                raise UsageError(
                    f"{sharded[0].path} is sharded, so a train_step of your own cannot train it. Use Keras's "
                    "train_step, or a loop with run.minimize"
                )
            gradients = list(grads) if is_weighted else [_times(gradient, self._own().weight) for gradient in grads]
            optimizers.apply_summed(optimizer, gradients, list(variables))

    # Losses.

    def _reduce(
        self, stock: Function, values: tf.Tensor, sample_weight: tf.Tensor, mask: tf.Tensor, reduction: str, dtype: str
    ) -> tf.Tensor:
        loss = stock(values, sample_weight=sample_weight, mask=mask, reduction=reduction, dtype=dtype)
        if reduction in (None, "none") or not len(getattr(values, "shape", ())):
            return loss
        if reduction == "sum":
            return self._as_sum(loss)
        counted = mask
        if reduction == "mean_with_sample_weight":
            counted = keras_steps.masked_weights(sample_weight, mask, tf.float32.name, reduction)
        if counted is None:
            return loss
        count = tf.reduce_sum(tf.cast(counted, tf.float32)) * tf.sign(self._own().size)
        total = all_sum([tf.stop_gradient(count)])[0]
        return self._as_sum(loss, tf.math.divide_no_nan(count, total))

    # Metrics.

    def _update_mean(
        self, stock: Function, metric: keras.Metric, values: tf.Tensor, sample_weight: tf.Tensor = None
    ) -> object:
        """Keras counts a scalar once a batch, and each output's loss by the size of the batch."""
        if not tf.distribute.has_strategy():
            return stock(metric, values, sample_weight)
        share, is_scalar = self._own(), not len(getattr(values, "shape", ()))
        if metric.name == "loss":
            self._losses[_replica()] = values
        if any(metric is tracker for tracker in keras_steps.output_trackers(self._model)):
            sample_weight = share.size
        elif is_scalar and sample_weight is None and not isinstance(values, list | tuple):
            sample_weight = share.weight
        return stock(metric, values, sample_weight)


def _replica() -> int:
    return int(tf.get_static_value(tf.distribute.get_replica_context().replica_id_in_sync_group) or 0)


def _refuse(_: object, optimizer: keras.Optimizer, *args: object) -> None:
    optimizers.refuse_untracked(optimizer)
