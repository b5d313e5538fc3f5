"""Keras's own evaluate, predict and save, on one worker's copy of a distributed model."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from shardpoint.adapters import keras_objects, private
from shardpoint.adapters.handles import assign, read_replica
from shardpoint.adapters.patches import Function, Patch, Scope
from shardpoint.format.dtypes import Nest


def is_distributed(variable: keras.Variable) -> bool:
    return isinstance(keras_objects.backend_variable(variable), private.DistributedVariable)


def distribute_total(variable: keras.Variable, strategy: tf.distribute.Strategy) -> None:
    """Distributes a total of a metric that was made outside the scope, and would count one replica's examples."""
    value = variable.numpy()
    with strategy.scope():
        variable._value = tf.Variable(
            tf.zeros_like(value),
            trainable=False,
            synchronization=tf.VariableSynchronization.ON_READ,
            aggregation=tf.VariableAggregation.SUM,
        )
    assign(private.components(variable._value)[:1], tf.constant(value))


@contextlib.contextmanager
def as_local(
    model: keras.Model,
    variables: Sequence[keras.Variable],
    totals: Sequence[keras.Variable],
    wholes: Mapping[int, tf.Variable],
    builds: bool,
) -> Iterator[None]:
    """Meanwhile the model has no strategy, and its variables are their first replicas. Its metrics keep their totals.

    `wholes` has, by the id of a sharded variable, a plain one that stands for it instead.
    With `builds`, what the model has yet to make, such as the metrics of a first `evaluate`, is made in the scope.
    """
    strategy, localized = model._distribute_strategy, contextlib.ExitStack()

    def localize(variables: Sequence[keras.Variable], totals: Sequence[keras.Variable]) -> None:
        for total in filter(is_distributed, totals):
            first = private.components(total._value)[0]
            localized.callback(assign, (first,), read_replica(first))
        for variable in filter(is_distributed, variables):  # each once, as it is no longer distributed then
            held = wholes.get(id(variable), private.components(variable._value)[0])
            localized.enter_context(keras_objects.holding(variable, held))

    def build(_: Function, iterator: Any = None, data_batch: Nest = None) -> None:
        parts = (*model._flatten_layers(), model._compile_metrics, model._compile_loss)
        if builds and not all(part.built for part in parts if part is not None):
            batch = data_batch if iterator is None else next(next(iter(iterator))[2])
            localized.close()
            with strategy.scope(), private.without_broadcast(strategy) if model.built else contextlib.nullcontext():
                model._symbolic_build(data_batch=batch)
            localize([*variables, *model.variables, *model.metrics_variables], model.metrics_variables)

    vars(model)["_distribute_strategy"] = None
    try:
        with localized, Patch.SYMBOLIC_BUILD.around(build, on=model):
            localize([*variables, *totals], totals)
            yield
    finally:
        vars(model)["_distribute_strategy"] = strategy
        if wholes:  # which the traced functions would go on using
            model.test_function = model.predict_function = None


def has_strategy(model: keras.Model) -> bool:
    return isinstance(model, keras.Model) and model._distribute_strategy is not None


def as_numbers() -> Scope:
    """Lets `int` and `float` take a Keras variable that is distributed, such as an optimizer's `iterations`."""

    def convert(stock: Function, variable: keras.Variable) -> object:
        return (
            getattr(tf.convert_to_tensor(variable), stock.__name__)() if is_distributed(variable) else stock(variable)
        )

    return Patch.NUMBER.around(convert)
