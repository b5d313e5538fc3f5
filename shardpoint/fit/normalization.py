"""BatchNormalization by the moments of each replica's own examples, for which the replicas need not meet."""

import functools

import keras
import tensorflow as tf

from shardpoint.adapters.patches import Function, Patch, Scope
from shardpoint.split.layouts import WHOLE, Layout, Split
from shardpoint.split.tracing import Alone, Deferred


def by_replica(alone: Alone) -> Scope:
    return Patch.NORMALIZATION.around(functools.partial(_call, alone))


def _call(
    alone: Alone, stock: Function, layer: keras.Layer, inputs: tf.Tensor, training: bool = False, mask: tf.Tensor = None
) -> tf.Tensor:
    is_usual = mask is None and not (layer.synchronized or getattr(layer, "renorm", False))
    if not (training and layer.trainable and is_usual and alone.can_defer) or tf.executing_eagerly():
        return stock(layer, inputs, training=training, mask=mask)
    x = tf.cast(inputs, layer.moving_mean.dtype)
    channel = layer.axis % x.shape.rank
    axes = [axis for axis in range(1, x.shape.rank) if axis != channel]
    mean = _mean_of_share(alone, tf.reduce_mean(x, axes, keepdims=True))
    squares = tf.math.squared_difference(x, tf.stop_gradient(mean))
    variance = _mean_of_share(alone, tf.reduce_mean(squares, axes, keepdims=True))
    for moving, now in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
        moving.assign(moving * layer.momentum + tf.reduce_mean(now, [0, *axes]) * (1 - layer.momentum))
    shape = [-1 if axis == channel else 1 for axis in range(x.shape.rank)]
    beta, gamma = (None if one is None else tf.reshape(one, shape) for one in (layer.beta, layer.gamma))
    return tf.cast(tf.nn.batch_normalization(x, mean, variance, beta, gamma, layer.epsilon), layer.compute_dtype)


def _mean_of_share(alone: Alone, rows: tf.Tensor) -> tf.Tensor:
    """Puts in each row the mean of the rows of its replica. That is linear, and its own transpose."""
    chosen: list[Layout] = []

    def forward(given: list[Layout]) -> tuple[list[Layout], list[Layout]]:
        chosen[:] = given if isinstance(given[0], Split) and not given[0].axis else [WHOLE]
        return backward(given)

    def backward(_: list[Layout]) -> tuple[list[Layout], list[Layout]]:
        return list(chosen), list(chosen)

    def run(tensors: list[tf.Tensor], _: list[Layout]) -> list[tf.Tensor]:
        return [tf.broadcast_to(tf.reduce_mean(tensors[0], 0, keepdims=True), tf.shape(tensors[0]))]

    def averaged(layouts: Function, tensor: tf.Tensor) -> tf.Tensor:
        return alone.defer(Deferred(layouts, run), [tensor], tf.ensure_shape(tensor, tensor.shape))

    return tf.custom_gradient(lambda x: (averaged(forward, x), functools.partial(averaged, backward)))(rows)
