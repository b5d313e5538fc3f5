"""The private methods of Keras 3's optimizers that Shardpoint calls or replaces."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from shardpoint.adapters import private
from shardpoint.adapters.patches import Function, Patch, Scope, around_each
from shardpoint.adapters.private import Gradient

_SHARDING = "_shardpoint_sharding"


def trained_by(optimizer: keras.Optimizer) -> list[keras.Variable]:
    return list(optimizer._trainable_variables)


def known_to(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """Gives the weights that it was built for. One of tf-keras keeps no list of them."""
    return trained_by(optimizer) if isinstance(optimizer, keras.optimizers.Optimizer) and optimizer.built else []


def build_tf_keras(optimizer: Any, weights: list[tf.Variable]) -> Any:
    """Gives the optimizer that holds the slots."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    with tf.init_scope():
        inner._create_all_weights(weights) if hasattr(inner, "get_slot") else inner.build(weights)
    return inner


def finalize(optimizer: Any, model: keras.Model) -> None:
    """Ends a fit, as Keras and tf-keras do. With use_ema, the weights become their average."""
    is_built = vars(optimizer).get("built", vars(optimizer).get("_built")) if optimizer is not None else False
    if is_built and hasattr(optimizer, "finalize_variable_values"):
        optimizer.finalize_variable_values(model.trainable_weights)


def slots_by_weight(optimizer: keras.Optimizer, weights: list[keras.Variable]) -> dict[int, list[keras.Variable]]:
    """Builds an optimizer of Keras 3 or tf-keras. Gives each weight's slots by its id, but no moving average."""
    if isinstance(optimizer, keras.optimizers.Optimizer):
        if not optimizer.built:
            optimizer.build(weights)
        places = [(inner, n, one) for inner in innermost(optimizer) for n, one in enumerate(trained_by(inner))]
    else:
        inner = build_tf_keras(optimizer, weights)
        if hasattr(inner, "get_slot"):
            return {id(one): [inner.get_slot(one, name) for name in inner.get_slot_names()] for one in weights}
        places = [(inner, inner._index_dict[inner._var_key(one)], one) for one in weights]
    return {id(weight): _entries(inner, place) for inner, place, weight in places}


def _entries(optimizer: keras.Optimizer, place: int) -> list[keras.Variable]:
    count = len(getattr(optimizer, "_trainable_variables_indices", None) or optimizer._index_dict)
    others = ("_variables", "_trainable_variables", "_model_variables_moving_average", "_self_tracked_trackables")
    lists = (one for name, one in vars(optimizer).items() if name not in others and isinstance(one, list))
    return [one[place] for one in lists if len(one) == count and isinstance(one[place], keras.Variable | tf.Variable)]


def slots_by_name(optimizer: keras.Optimizer, variable: tf.Variable, names: list[str]) -> list[keras.Variable]:
    """Gives a weight's entry in each of these lists that the optimizer has."""
    place = optimizer._get_variable_index(variable)
    return [getattr(optimizer, name)[place] for name in names if hasattr(optimizer, name)]


def innermost(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """Gives those that hold the slots. A MultiOptimizer knows its own only once it is built."""
    wrapped = getattr(optimizer, "inner_optimizer", optimizer)
    return list(getattr(wrapped, "optimizers", [wrapped]))


def strategy_of(optimizer: keras.Optimizer) -> tf.distribute.Strategy:
    return optimizer._distribution_strategy


def key_of(optimizer: keras.Optimizer, variable: keras.Variable) -> object:
    """Gives the same for a distributed variable and each of its replicas."""
    return optimizer._var_key(variable)


def averages(optimizer: keras.Optimizer) -> list[keras.Variable]:
    return list(optimizer._model_variables_moving_average)


def set_sharded(optimizer: keras.Optimizer) -> None:
    vars(optimizer)[_SHARDING] = True


def is_sharded(optimizer: keras.Optimizer) -> bool:
    return _SHARDING in getattr(optimizer, "__dict__", ())


def taking_summed_gradients(optimizer: keras.Optimizer) -> Scope:
    """Meanwhile the optimizer does not sum over replicas, and branches only where all replicas can."""
    calls: dict[Patch, Function] = {Patch.GRADIENT_SUM: lambda _, pairs: list(pairs)}
    if optimizer.gradient_accumulation_steps or (optimizer.use_ema and optimizer.ema_overwrite_frequency):
        calls[Patch.BACKEND_APPLY] = lambda _, *args: _apply(optimizer, *args)
    return around_each(calls, on=optimizer)


def _apply(optimizer: keras.Optimizer, gradients: list[Gradient], variables: list[keras.Variable]) -> None:
    """Stands in for Keras's own, which branches inside the replicas, where a branch may not call across them."""

    def update(gradients: list[Gradient]) -> None:
        gradients = optimizer._clip_gradients(gradients)
        optimizer._apply_weight_decay(variables)
        optimizer._backend_update_step(gradients, variables, optimizer.learning_rate)

    if optimizer.gradient_accumulation_steps:
        _accumulate(optimizer, list(map(tf.convert_to_tensor, gradients)), variables, update)
    else:
        update(gradients)
    if optimizer.use_ema:
        optimizer._update_model_variables_moving_average(optimizer._trainable_variables)
    if optimizer.use_ema and optimizer.ema_overwrite_frequency:

        def overwrite() -> None:
            optimizer._overwrite_model_variables_with_average_value(optimizer._trainable_variables)

        every = optimizer.ema_overwrite_frequency
        across_replicas(lambda *_: tf.cond((optimizer.iterations + 1) % every == 0, overwrite, lambda: None), [])


def _accumulate(
    optimizer: keras.Optimizer, gradients: list[Gradient], variables: list[keras.Variable], update: Callable[..., None]
) -> None:
    steps = optimizer.gradient_accumulation_steps
    sums = [optimizer._accumulated_gradients[optimizer._get_variable_index(variable)] for variable in variables]

    def finish(gradients: list[Gradient]) -> None:
        update([(gradient + total) / steps for gradient, total in zip(gradients, sums, strict=True)])
        optimizer._backend_reset_gradient_accumulators()

    def add(gradients: list[Gradient]) -> None:
        optimizer._backend_increment_gradient_accumulators(gradients, sums)

    def decide(call: Callable[..., Any], gradients: list[Gradient]) -> None:
        def branch(function: Callable[[list[Gradient]], None]) -> None:
            call(function, (gradients,))

        tf.cond((optimizer._iterations + 1) % steps == 0, lambda: branch(finish), lambda: branch(add))

    across_replicas(decide, gradients)


def across_replicas(work: Callable[[Callable[..., Any], list[Any]], object], gradients: list[Gradient]) -> None:
    """`work` gets a way to call a function in each replica, and the gradients of all."""
    if private.needs_no_merge_call():
        work(lambda function, args: function(*args), gradients)
        return

    def merged(strategy: tf.distribute.Strategy, gradients: list[Gradient]) -> None:
        work(strategy.extended.call_for_each_replica, gradients)

    tf.distribute.get_replica_context().merge_call(merged, args=(gradients,))


class Box(tf.Variable):  # type: ignore[misc]
    """Stands for a box of a variable in `update_step`. What is assigned becomes its value, and goes no further."""

    def __init__(self, key: object, value: tf.Tensor) -> None:
        self._unique_id, self._held = key, value

    dtype = property(lambda self: self._held.dtype)
    shape = property(lambda self: self._held.shape)

    def value(self) -> tf.Tensor:
        return self._held

    read_value = value

    def assign(self, value: tf.Tensor, **options: object) -> None:
        self._held = tf.ensure_shape(value, self.shape)

    def assign_add(self, delta: Gradient, **options: object) -> None:
        self.assign(self._held + delta)

    def assign_sub(self, delta: Gradient, **options: object) -> None:
        self.assign(self._held - delta)

    def scatter_add(self, delta: Gradient, **options: object) -> None:
        self.assign(tf.tensor_scatter_nd_add(self._held, delta.indices[:, None], delta.values))

    def scatter_sub(self, delta: Gradient, **options: object) -> None:
        self.assign(tf.tensor_scatter_nd_sub(self._held, delta.indices[:, None], delta.values))

    def scatter_update(self, delta: Gradient, **options: object) -> None:
        self.assign(tf.tensor_scatter_nd_update(self._held, delta.indices[:, None], delta.values))


tf.register_tensor_conversion_function(Box, lambda box, dtype=None, **_: tf.convert_to_tensor(box.value(), dtype))
