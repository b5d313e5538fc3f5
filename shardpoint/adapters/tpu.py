"""What a TPUStrategy needs in order to take the programs that the other strategies take."""

import functools
import re
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from shardpoint.adapters.patches import Patch
from shardpoint.format.dtypes import Nest


def is_tpu(strategy: tf.distribute.Strategy) -> bool:
    return isinstance(strategy, tf.distribute.TPUStrategy)


def accept_lambdas(strategy: tf.distribute.Strategy) -> None:
    """The strategy names an op after the tf.function that calls it, and "<lambda>" is no valid name for an op."""

    def run(*args: object, **kwargs: object) -> object:
        if not tf.executing_eagerly():
            graph = tf.compat.v1.get_default_graph()
            graph.name = re.sub(r"[^\w.-]", "_", graph.name, flags=re.ASCII)
        return type(strategy).run(strategy, *args, **kwargs)

    Patch.TPU_RUN.keep(lambda _: run, on=strategy)


def runner(strategy: tf.distribute.Strategy, function: Callable[[Nest], Nest]) -> Callable[[Nest], Nest]:
    """Gives a way to call a function on each replica's argument from eager code, which a TPU does only when traced."""
    return (_traced if is_tpu(strategy) else _on_replicas)(strategy, function)


def _on_replicas(strategy: tf.distribute.Strategy, function: Callable[[Nest], Nest]) -> Callable[[Nest], Nest]:
    def on_replicas(argument: Nest) -> Nest:
        return strategy.run(function, args=(argument,))

    return on_replicas


@functools.lru_cache(8)  # so that each validation does not compile again
def _traced(strategy: tf.distribute.Strategy, function: Callable[[Nest], Nest]) -> Any:
    return tf.function(_on_replicas(strategy, function))
