"""Updating a table by a sparse gradient with no tensor of the table's size, wherever that gives Keras's own result."""

import functools
from typing import Any

import keras
import tensorflow as tf

from shardpoint.adapters import keras_optimizers, private, sparse, tpu
from shardpoint.adapters.patches import Function, Patch, Scope, around_each
from shardpoint.adapters.private import Gradient


@keras.saving.register_keras_serializable("shardpoint")
class LazyAdam(keras.optimizers.Adam):  # type: ignore[misc]
    """Is Adam, except that a sparse gradient changes only its own rows of a table and of the table's moments.

    So a step costs what its batch costs. Adam also moves each row that has momentum left, and so gives another result.
    It takes the arguments of Keras's Adam.
    """

    def update_step(self, gradient: Gradient, variable: tf.Variable, learning_rate: tf.Tensor) -> None:
        if not isinstance(gradient, tf.IndexedSlices):
            super().update_step(gradient, variable, learning_rate)
            return
        once = sparse.merged(gradient)
        values, rate, step = (tf.cast(one, variable.dtype) for one in (once.values, learning_rate, self.iterations + 1))
        slots = keras_optimizers.slots_by_name(self, variable, ["_momentums", "_velocities", "_velocity_hats"])
        before = [private.read_rows(slot.value, once.indices) for slot in slots]
        momentum = before[0] + (values - before[0]) * (1 - self.beta_1)
        velocity = before[1] + (tf.square(values) - before[1]) * (1 - self.beta_2)
        after = [momentum, velocity, *(tf.maximum(most, velocity) for most in before[2:])]
        for slot, rows in zip(slots, after, strict=True):
            self.assign(slot, _with_values(once, rows))
        first, second = (tf.cast(beta, variable.dtype) ** step for beta in (self.beta_1, self.beta_2))
        change = momentum * (rate * tf.sqrt(1 - second) / (1 - first)) / (tf.sqrt(after[-1]) + self.epsilon)
        self.assign_sub(variable, _with_values(once, change))


def _clipping_rows(stock: Function) -> Function:
    """LazyAdam must get sparse gradients outside a run too, since it would take dense ones as Adam does."""

    def clip(optimizer: LazyAdam, gradients: list[Gradient]) -> list[Gradient]:
        return clipped(functools.partial(stock, optimizer), gradients) if _clips(optimizer) else gradients

    return clip


Patch.CLIP.keep(_clipping_rows, on=LazyAdam)

_BY_ROWS = [kind.update_step for kind in (keras.optimizers.SGD, keras.optimizers.Adagrad, LazyAdam)]


def touching_rows(optimizer: keras.Optimizer) -> Scope:
    """Takes an optimizer that holds its own slots."""
    rule = type(optimizer).update_step

    def update(stock: Function, gradient: Gradient, variable: tf.Variable, learning_rate: tf.Tensor) -> None:
        is_sparse = isinstance(gradient, tf.IndexedSlices)
        if is_sparse and rule is keras.optimizers.Adagrad.update_step:
            _adagrad(optimizer, gradient, variable, learning_rate)
        else:
            stock(gradient, variable, learning_rate)
        if is_sparse and _has_memory_of_its_own(variable):
            private.stop_copying_on_read(variable.handle)  # Keras's Embedding reads the whole table in the next step.

    calls: dict[Patch, Function] = {Patch.UPDATE_ONE: update}
    if rule in _BY_ROWS and _clips(optimizer):
        calls[Patch.CLIP] = clipped
    return around_each(calls, on=optimizer)


def _clips(optimizer: keras.Optimizer) -> bool:
    return bool(optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue)


def _has_memory_of_its_own(variable: tf.Variable) -> bool:
    is_compiled = private.is_compiled() or tpu.is_tpu(tf.distribute.get_strategy())
    return not (is_compiled or isinstance(variable, keras_optimizers.Box))


def _adagrad(optimizer: keras.Optimizer, gradient: Gradient, variable: tf.Variable, learning_rate: tf.Tensor) -> None:
    """Keras takes the root of the whole accumulator. As there, each row is squared before its repeats are added."""
    (accumulator,) = keras_optimizers.slots_by_name(optimizer, variable, ["_accumulators"])
    values, rate = (tf.cast(one, variable.dtype) for one in (gradient.values, learning_rate))
    optimizer.assign_add(accumulator, _with_values(gradient, tf.square(values)))
    root = tf.sqrt(private.read_rows(accumulator.value, gradient.indices) + optimizer.epsilon)
    optimizer.assign_sub(variable, _with_values(gradient, rate * values / root))


def clipped(stock: Function, gradients: list[Gradient]) -> list[Gradient]:
    """Keras makes a sparse gradient dense when it clips. So it is shown a table that has only the gradient's rows."""
    ids: dict[int, tf.Tensor] = {}
    compact = list(gradients)
    for place, gradient in enumerate(gradients):
        if isinstance(gradient, tf.IndexedSlices) and not private.is_compiled():
            ids[place], rows = tf.unique(gradient.indices)
            shape = tf.concat([tf.shape(ids[place]), tf.shape(gradient.values)[1:]], 0)
            compact[place] = tf.IndexedSlices(gradient.values, rows, shape)
    results = list(stock(compact))
    for place, own in ids.items():
        found, given = results[place], gradients[place]
        values, own = (found.values, given.indices) if isinstance(found, tf.IndexedSlices) else (found, own)
        results[place] = tf.IndexedSlices(
            tf.ensure_shape(values, [None, *given.values.shape[1:]]), own, given.dense_shape
        )
    return results


def _with_values(gradient: Gradient, values: Any) -> Gradient:
    return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
