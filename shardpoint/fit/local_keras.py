"""Letting a script evaluate, predict, save, and get or set weights with Keras's own methods, as it always did.

Keras's own fail on several workers, wait for the others, or take one worker's part of a sharded variable for all of it.
Here each worker that calls one uses its own replica alone, and sees sharded variables whole.
"""

import contextlib
from collections.abc import Callable, Sequence

import keras
import numpy as np
import tensorflow as tf

from shardpoint.adapters import keras_local, keras_objects, keras_steps, private, tf_keras_models
from shardpoint.adapters.patches import Function, Patch, Scope, around_each
from shardpoint.errors import UsageError
from shardpoint.format.dtypes import Array
from shardpoint.format.slices import Slice
from shardpoint.group.collectives import outside_scope
from shardpoint.group.workers import Group
from shardpoint.loop import statistics
from shardpoint.objects.walk import walk
from shardpoint.split.tracing import Alone
from shardpoint.updates.parts import Parts, spread_shard
from shardpoint.updates.sharded_variables import of_users

_STORING = ("save", "save_weights")


class LocalKeras:
    def __init__(self, parts: Parts, meet: Callable[[], None], group: Group) -> None:
        """`meet` returns when every worker has called it."""
        self._parts, self._meet, self._group = parts, meet, group

    def installed(self) -> Scope:
        of_models: dict[Patch, Function] = {Patch.MODEL_METHODS: self._alone, Patch.LOAD_WEIGHTS: self._load_weights}
        return around_each({**of_models, Patch.GET_WEIGHTS: self._get_weights, Patch.SET_WEIGHTS: self._set_weights})

    def _alone(self, stock: Function, model: keras.Model, *args: object, **kwargs: object) -> object:
        is_own, replicas = _has_own_step(model, stock.__name__), self._group.rank.layout.replicas
        if replicas == 1 and not is_own:
            return stock(model, *args, **kwargs)
        if replicas > 1 and stock.__name__ not in _STORING and (sharded := of_users(model.weights)):
            raise UsageError(
                f"model.{stock.__name__} would use only this worker's part of {sharded[0].path}. Use run.evaluate, "
                "run.export, or call the model inside run.strategy.run"
            )

        def call() -> object:
            variables = _variables(model)
            totals = [variable for metric in model.metrics for variable in metric.variables]
            needed = filter(spread_shard, variables if stock.__name__ in _STORING else model.weights)
            wholes = {id(one): _plain(self._parts.read(one), one) for one in needed}
            with contextlib.ExitStack() as stack:
                strategy = model.distribute_strategy
                stack.enter_context(keras_local.as_local(model, variables, totals, wholes, builds=not is_own))
                if is_own:  # the model may have no call, so the step itself must make what is missing
                    stack.enter_context(private.without_broadcast(strategy))
                    stack.enter_context(Alone(strategy).entered())
                return stock(model, *args, **kwargs)

        return outside_scope(call) if keras_local.has_strategy(model) else stock(model, *args, **kwargs)

    def _get_weights(self, stock: Function, layer: keras.Layer) -> list[Array]:
        with contextlib.ExitStack() as stack:
            for weight in [weight for weight in layer.weights if spread_shard(weight)]:
                stack.enter_context(keras_objects.holding(weight, _plain(self._parts.read(weight), weight)))
            return list(stock(layer))

    def _set_weights(self, stock: Function, layer: keras.Layer, weights: Sequence[Array]) -> None:
        if any(map(spread_shard, layer.weights)) and len(weights) == len(layer.weights):
            self._meet()  # or a worker that is behind could read what this one assigns
            weights = list(map(_own_part, layer.weights, weights))
        stock(layer, weights)

    def _load_weights(self, stock: Function, model: keras.Model, *args: object, **kwargs: object) -> None:
        spread = [variable for variable in _variables(model) if spread_shard(variable)]
        if spread:
            self._meet()
        wholes = [_plain(_among_zeros(variable), variable) for variable in spread]
        with contextlib.ExitStack() as stack:
            for variable, whole in zip(spread, wholes, strict=True):
                stack.enter_context(keras_objects.holding(variable, whole))
            outside_scope(lambda: stock(model, *args, **kwargs)) if spread else stock(model, *args, **kwargs)
        for variable, whole in zip(spread, wholes, strict=True):
            variable.assign(_own_part(variable, private.host_view(whole.read_value())))


def tf_keras_alone(strategy: tf.distribute.Strategy) -> Scope:
    """Lets each worker evaluate and predict by itself with a tf-keras model, whose metrics keep their totals."""

    def call(stock: Function, model: keras.Model, *args: object, **kwargs: object) -> object:
        def alone() -> object:
            with (
                tf_keras_models.without_strategy(model),
                private.without_broadcast(strategy),
                Alone(strategy).entered(),
            ):
                return stock(model, *args, **kwargs)

        def totals() -> list[tuple[tf.Variable, tf.Tensor]]:
            return statistics.hold(live := walk(list(model.metrics)), list(live.variables()))

        if Alone.current or model.distribute_strategy is not strategy:
            return stock(model, *args, **kwargs)
        before = totals()
        try:
            return outside_scope(alone)
        finally:
            statistics.put_back([(replica, tf.zeros_like(value)) for replica, value in totals()] + before)

    return Patch.TF_KERAS_METHODS.around(call, on=tf_keras_models.model_class())


def _has_own_step(model: keras.Model, method: str) -> bool:
    step = "predict_step" if "predict" in method else "test_step"
    return method not in (*_STORING, "export") and keras_steps.has_own(model, step)


def _variables(model: keras.Model) -> list[keras.Variable]:
    return [thing for thing in walk(model).objects if isinstance(thing, keras.Variable)]


def _plain(value: Array, variable: keras.Variable) -> tf.Variable:
    """Makes a variable outside the strategy. It is on the host, since it may be too large for a device."""

    def make() -> tf.Variable:
        with tf.device(private.HOST):
            return tf.Variable(value, variable.trainable, name=variable.name)

    return outside_scope(make)


def _own_part(variable: keras.Variable, value: Array) -> Array:
    """Cuts this worker's part out of a whole value, and pads it as the variable is. Any other value stays as it is."""
    shard = spread_shard(variable)
    if shard is None or tuple(np.shape(value)) != shard.placement.shape:
        return value
    part = np.asarray(value)[shard.box.index_in(Slice.whole(shard.placement.shape))]
    return np.pad(part, [(0, padded - length) for padded, length in zip(variable.shape, part.shape, strict=True)])


def _among_zeros(variable: keras.Variable) -> Array:
    """Gives a whole value that has only this worker's part, which it keeps if the file has none."""
    shard, own = spread_shard(variable), variable.numpy()
    assert shard is not None
    whole = np.zeros(shard.placement.shape, own.dtype)
    whole[shard.box.index_in(Slice.whole(whole.shape))] = own[: shard.box.shape[0]]
    return whole
