"""Making the metrics that the function of run.evaluate updates count each example once."""

import contextlib
import gc
from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf

from shardpoint.adapters import keras_local, private
from shardpoint.adapters.handles import assign, read_replica
from shardpoint.adapters.patches import Function, Patch, around_each
from shardpoint.data.source import Batch
from shardpoint.errors import UsageError
from shardpoint.group.workers import Group
from shardpoint.loop.variables import SCRATCH


class Counting:
    def __init__(self, group: Group) -> None:
        """A traced function may also run outside an evaluation, so what differs between the two lies in a variable."""
        self._strategy, self._replicas = group.strategy, group.rank.layout.replicas
        self._usual = tf.constant([1, 1 / self._replicas])  # a scalar's weight in a Mean, and the factor of a loss
        with group.strategy.scope(), private.without_broadcast(group.strategy):
            self._factors = tf.Variable(self._usual, trainable=False, name=f"{SCRATCH}factors")

    @contextlib.contextmanager
    def evaluation(self) -> Iterator[None]:
        metrics = _instances(keras.Metric) if self._replicas > 1 else []
        local = [one for metric in metrics for one in metric.variables if not keras_local.is_distributed(one)]
        before = [one.numpy() for one in local]
        try:
            with around_each({Patch.MEAN: self._update_mean, Patch.LOSS_SCALING: self._scale}):
                yield
        finally:
            assign(private.components(self._factors), self._usual)
        for variable, value in zip(local, before, strict=True):
            if not np.array_equal(variable.numpy(), value, equal_nan=True):
                raise UsageError(
                    f"the function of run.evaluate updates {variable.path}, which would not count each example once. "
                    "Make the metric in run.strategy.scope()"
                )

    @contextlib.contextmanager
    def batch(self, batch: Batch) -> Iterator[None]:
        """A replica whose share is empty runs on a stand-in, which must leave no trace."""
        for replica, size in zip(private.components(self._factors), batch.sizes, strict=True):
            assign((replica,), tf.constant([float(size), 1]))
        empty = [device for device, size in enumerate(batch.sizes) if not size]
        held = {id(replica): (replica, read_replica(replica)) for replica in self._totals(empty)}
        yield
        for replica in self._totals(empty):  # a metric may make its totals at its first update
            assign((replica,), held[id(replica)][1] if id(replica) in held else tf.zeros(replica.shape, replica.dtype))

    def _update_mean(
        self, stock: Function, metric: keras.Metric, values: tf.Tensor, sample_weight: tf.Tensor = None
    ) -> object:
        is_scalar = not isinstance(values, list | tuple) and not len(getattr(values, "shape", ()))
        if is_scalar and sample_weight is None and tf.distribute.has_strategy():
            sample_weight = self._factors[0]
        return stock(metric, values, sample_weight)

    def _scale(self, stock: Function, loss: tf.Tensor) -> tf.Tensor:
        """Keras divides a mean loss by the number of replicas, for training that adds up their gradients."""
        if not tf.distribute.has_strategy():
            return stock(loss)
        factor = tf.cast(self._factors[1], loss.dtype)
        return loss / factor if stock.__name__.startswith("unscale") else loss * factor

    def _totals(self, devices: list[int]) -> list[tf.Variable]:
        found = _instances(private.DistributedVariable) if devices else []
        own = (one for one in found if one.distribute_strategy is self._strategy)
        totals = (one for one in own if one.synchronization == tf.VariableSynchronization.ON_READ)
        return [private.components(one)[device] for one in totals for device in devices]


def _instances(base: type) -> list[keras.Metric]:
    """The function may use any object of the program, tracked or not."""
    kinds = [base]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return [thing for thing in gc.get_referrers(*kinds) if issubclass(type(thing), base)]
