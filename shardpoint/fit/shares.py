"""Making a Keras step on one share of a batch add up to the step on all of it.

A replica's weight is its part of the global batch. Each loss that it computes is arranged so that the weighted mean
over the replicas is the global batch's loss. A mean over examples is so by itself. Gradients and scalar metrics are
then weighted means too. All of this wraps Keras's functions while a step is traced.
"""

import contextlib
import functools
import itertools
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from shardpoint.adapters import keras_objects, keras_optimizers, keras_steps, private
from shardpoint.adapters.handles import assign
from shardpoint.adapters.patches import Function, Patch, around_each
from shardpoint.adapters.private import Gradient
from shardpoint.data.source import Batch
from shardpoint.errors import UsageError
from shardpoint.format.dtypes import Nest
from shardpoint.group.collectives import all_gather, all_sum
from shardpoint.updates import optimizers
from shardpoint.updates.sharded_variables import of_users

logger = logging.getLogger("shardpoint")

_GATHERED_NUMBERS = 1 << 22  # of a global batch's outputs


class Share(NamedTuple):
    size: tf.Tensor
    total: tf.Tensor
    weight: tf.Tensor
    mean_weight: tf.Tensor  # the same, rounded as run.minimize rounds it
    is_usual: tf.Tensor  # whether the global batch is of the size of the first


class Shares:
    """Each replica's Share lies in a variable, so that a nested tf.function can read it too."""

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        with strategy.scope():
            self._variable = tf.Variable(tf.ones(len(Share._fields)), trainable=False)
        self._told: object = None

    def tell(self, batch: Batch, usual: int) -> None:
        if self._told != (told := (batch.sizes, batch.total, usual)):
            self._told = told
            for replica, size in zip(private.components(self._variable), batch.sizes, strict=True):
                summed = float(tf.reduce_sum(tf.fill([size], np.float32(1) / np.float32(batch.total))))
                share = Share(size, batch.total, size / batch.total, summed, batch.total == usual)
                assign((replica,), tf.constant(list(map(float, share))))

    def own(self) -> Share:
        return Share(*tf.unstack(tf.convert_to_tensor(self._variable)))


def _times(value: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    if isinstance(value, tf.IndexedSlices):
        return tf.IndexedSlices(_times(value.values, factor), value.indices, value.dense_shape)
    return None if value is None else value * tf.cast(factor, value.dtype)


class Corrections:
    def __init__(self, model: keras.Model, shares: Shares, replicas: int, is_one_batch: bool, is_stock: bool) -> None:
        self.summed_losses: dict[int, list[bool]] = {}  # by layer: whether each add_loss grows with the batch
        self.exact: list[tf.Tensor] = []  # of the current trace: losses that have been corrected
        self.differentiated: list[tf.Tensor] = []
        self._losses: dict[int, tf.Tensor] = {}  # by replica: what the mean named loss was last given
        self._model, self._own, self._replicas, self._is_stock = model, shares.own, replicas, is_stock
        self._is_one_batch = is_one_batch  # as opposed to a pipeline on each worker
        self._gathers: dict[int, bool] = {}  # by loss or metric; decided once, so that all workers agree
        self._on_whole = False
        self._usual = 0

    @contextlib.contextmanager
    def applied(self, known_optimizers: Sequence[keras.Optimizer], usual: int) -> Iterator[None]:
        self.exact, self.differentiated, self._losses, self._usual = [], [], {}, usual
        model = self._model
        with contextlib.ExitStack() as stack:
            enter = stack.enter_context
            enter(optimizers.differentiating())
            enter(keras_steps.making_variables_eagerly())
            enter(around_each({Patch.MEAN: self._update_mean, Patch.GRADIENT_SUM: _refuse_optimizer}))
            for optimizer in known_optimizers:
                enter(Patch.APPLY.around(functools.partial(self._apply, optimizer), on=optimizer))
            if self._is_stock:
                enter(Patch.SCALE_LOSS.around(self._scale_loss, on=model.optimizer))
            if self._replicas > 1:
                self._calls: dict[tuple[int, int], Iterator[int]] = defaultdict(itertools.count)
                self._to_sum: list[tf.Tensor] = []
                enter(around_each({Patch.LOSS_SCALING: lambda _, loss: loss, Patch.REDUCTION: self._reduce}))
                enter(around_each({Patch.ADD_LOSS: self._add_loss, Patch.GRADIENT: self._gradient}))
                enter(keras_steps.around_compiled_losses(model, self._compiled_loss))
                enter(Patch.ADDED_LOSS.around(self._sum_added, on=model))
                for metric in keras_steps.compiled_metrics(model):
                    if not keras_steps.is_per_example(metric):
                        enter(Patch.METRIC.around(functools.partial(self._update_own_metric, metric), on=metric))
            yield

    def loss(self, otherwise: tf.Tensor) -> tf.Tensor:
        return self._losses.get(_replica(), otherwise)

    def _as_sum(self, value: tf.Tensor, part: tf.Tensor = 1.0) -> tf.Tensor:
        """Corrects a value of which the global batch's is the sum over the replicas, each times its `part`."""
        value = _times(value, tf.math.divide_no_nan(part, self._own().weight))
        self.exact.append(value)
        return value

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

    def _gradient(
        self, stock: Function, tape: tf.GradientTape, target: Nest, sources: Nest, *args: object, **kwargs: object
    ) -> Nest:
        """TensorFlow differentiates the sum of a loss that has one value for each example."""
        are_weights = all(isinstance(one, keras.Variable | tf.Variable) for one in tf.nest.flatten(sources))
        if are_weights and tf.is_tensor(target) and not args and kwargs.get("output_gradients") is None:
            if target.shape.rank:
                kwargs["output_gradients"] = self._as_sum(tf.ones_like(target))
            else:
                self.differentiated.append(target)
        return stock(tape, target, sources, *args, **kwargs)

    # Losses.

    def _reduce(
        self, stock: Function, values: tf.Tensor, sample_weight: tf.Tensor, mask: tf.Tensor, reduction: str, dtype: str
    ) -> tf.Tensor:
        loss = stock(values, sample_weight=sample_weight, mask=mask, reduction=reduction, dtype=dtype)
        if self._on_whole or reduction in (None, "none") or not len(getattr(values, "shape", ())):
            return loss
        if reduction == "sum":
            return self._as_sum(loss)
        counted = mask
        if reduction == "mean_with_sample_weight":
            counted = keras_steps.masked_weights(sample_weight, mask, tf.float32.name, reduction)
        if counted is None:
            self.exact.append(loss)
            return loss
        count = tf.reduce_sum(tf.cast(counted, tf.float32)) * tf.sign(self._own().size)
        total = all_sum([tf.stop_gradient(count)])[0]
        return self._as_sum(loss, tf.math.divide_no_nan(count, total))

    def _compiled_loss(self, loss: tf.Tensor, y: Nest, predicted: Nest, weights: tf.Tensor) -> tf.Tensor:
        """A loss of the user's own may compare examples with each other, so it gets the global batch."""
        is_reduced = loss.reduction not in (None, "none")
        if keras_steps.is_per_example(loss) or not is_reduced or not self._can_gather(loss, (y, predicted, weights)):
            return loss(y, predicted, weights)
        with self._whole((y, predicted, weights)) as whole:
            self.exact.append(loss(*whole))
        return self.exact[-1]

    def _add_loss(self, stock: Function, layer: keras.Layer, loss: tf.Tensor) -> None:
        kinds = self.summed_losses.get(id(layer))
        for one in tf.nest.flatten(loss):
            is_sum = kinds[next(self._calls[id(layer), _replica()]) % len(kinds)] if kinds else None
            if is_sum and one.shape.rank:
                self._to_sum.append(one)
            elif is_sum is not None or layer.activity_regularizer is not None:
                one = self._as_sum(one) if is_sum else one
                self.exact.append(one)
            stock(layer, one)

    def _sum_added(self, stock: Function, loss: tf.Tensor) -> tf.Tensor:
        return self._as_sum(stock(loss)) if any(loss is one for one in self._to_sum) else stock(loss)

    # Metrics.

    def _update_mean(
        self, stock: Function, metric: keras.Metric, values: tf.Tensor, sample_weight: tf.Tensor = None
    ) -> object:
        """Keras counts a scalar once a batch. It weighs each output's loss by the batch's size only if that's usual."""
        if self._on_whole or not tf.distribute.has_strategy():
            return stock(metric, values, sample_weight)
        share, is_scalar = self._own(), not len(getattr(values, "shape", ()))
        if metric.name == "loss":
            self._losses[_replica()] = values
        if any(metric is tracker for tracker in keras_steps.output_trackers(self._model)):
            size = share.size if keras_steps.KNOWS_BATCH_SIZE else share.weight
            sample_weight = tf.where(share.is_usual > 0, size, share.weight)
        elif is_scalar and sample_weight is None and not isinstance(values, list | tuple):
            sample_weight = share.weight
        return stock(metric, values, sample_weight)

    def _update_own_metric(
        self, metric: keras.Metric, stock: Function, y: Nest, predicted: Nest, sample_weight: tf.Tensor = None
    ) -> None:
        """The user's own may keep a maximum, or a value for each batch. So replica 0 measures the global batch."""
        if not self._can_gather(metric, (y, predicted, sample_weight)):
            stock(y, predicted, sample_weight=sample_weight)
            return
        with self._whole((y, predicted, sample_weight)) as whole:
            stock(*whole[:2], sample_weight=whole[2])
        is_first = tf.distribute.get_replica_context().replica_id_in_sync_group == 0
        for variable in metric.variables:
            keras_objects.backend_variable(variable).assign(tf.where(is_first, variable, tf.zeros_like(variable)))

    # The global batch.

    def _can_gather(self, function: Any, parts: Nest) -> bool:
        if self._is_one_batch and private.is_compiled():
            raise UsageError(
                f"{function.name} may compare examples with each other, so it needs the whole batch, and a TPU cannot "
                "gather shares of unequal sizes. Use Keras's own losses and metrics, or a train_step of your own"
            )
        if id(function) not in self._gathers:
            tensors = [part for part in tf.nest.flatten(parts) if part is not None]
            can = all(isinstance(one, tf.Tensor) and one.dtype != tf.string and one.shape.rank for one in tensors)
            numbers = sum(one.shape[1:].num_elements() or 0 for one in tensors) * self._usual if can else 0
            self._gathers[id(function)] = can and self._is_one_batch and numbers <= _GATHERED_NUMBERS
            if self._is_one_batch and not self._gathers[id(function)]:
                logger.warning(
                    "%s is computed on each replica's share, as its inputs are large or no plain tensors. That gives "
                    "what model.fit gives if it is a mean over the examples", function.name,
                )  # fmt: skip
        return self._gathers[id(function)]

    @contextlib.contextmanager
    def _whole(self, parts: Nest) -> Iterator[Nest]:
        context, share = tf.distribute.get_replica_context(), self._own()
        size = tf.cast(share.size, tf.int32)
        sizes = all_gather(tf.cast(size, tf.int64)[None])
        start = tf.cast(tf.reduce_sum(sizes[: context.replica_id_in_sync_group]), tf.int32)

        def gathered(part: tf.Tensor) -> tf.Tensor:
            """The gradient reaches this replica's own rows alone, as a term of a sum."""
            if part is None:
                return None
            own = part[:size]
            whole = all_gather(tf.stop_gradient(own))
            if part.dtype.is_floating:
                factor = tf.math.divide_no_nan(1.0, share.weight)
                own = tf.custom_gradient(lambda x: (tf.identity(x), lambda upstream: _times(upstream, factor)))(own)
                whole = tf.concat([whole[:start], own, whole[start + size :]], 0)
            whole.set_shape([None, *part.shape[1:]])
            if (mask := keras_steps.mask_of(part)) is not None:
                keras_steps.set_mask(whole, gathered(mask))
            return whole

        whole = tf.nest.map_structure(gathered, parts)
        self._on_whole = True  # no collective comes before it is reset, so no other replica runs meanwhile
        try:
            yield whole
        finally:
            self._on_whole = False


def _replica() -> int:
    return int(tf.get_static_value(tf.distribute.get_replica_context().replica_id_in_sync_group) or 0)


def _refuse_optimizer(_: object, optimizer: keras.Optimizer, *args: object) -> None:
    raise UsageError(
        f"the step uses the optimizer {optimizer.name}, which would not be saved. Make it an attribute of the model, "
        "or pass it to run.track"
    )
