"""The private methods of Keras 3's optimizers that `minimize` calls or replaces."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from shardpoint.adapters import private

Prepare = Callable[[list[Any], list[Any]], list[Any]]  # from gradients and variables to the gradients to apply


def trained_by(optimizer: Any) -> list[Any]:
    return list(optimizer._trainable_variables)


@contextlib.contextmanager
def taking_summed_gradients(optimizer: Any, prepare: Prepare) -> Iterator[None]:
    """Meanwhile the optimizer does not sum over replicas, and `prepare` has the last word before an update."""
    update = optimizer._backend_update_step
    if optimizer.gradient_accumulation_steps:
        accumulate = functools.partial(_accumulate, optimizer)
        applying = private.overriding(optimizer, "_backend_apply_gradients", lambda g, v: accumulate(prepare(g, v), v))
    else:
        applying = private.overriding(optimizer, "_backend_update_step", lambda g, v, lr: update(prepare(g, v), v, lr))
    with private.overriding(optimizer, "_all_reduce_sum_gradients", list), applying:
        yield


def _accumulate(optimizer: Any, gradients: list[Any], variables: list[Any]) -> None:
    """Keras's own branches inside the replicas, where a branch may not call across them."""
    steps = optimizer.gradient_accumulation_steps
    sums = [optimizer._accumulated_gradients[optimizer._get_variable_index(variable)] for variable in variables]

    def update(gradients: list[Any]) -> None:
        means = [(gradient + total) / steps for gradient, total in zip(gradients, sums, strict=True)]
        means = optimizer._clip_gradients(means)
        optimizer._apply_weight_decay(variables)
        optimizer._backend_update_step(means, variables, optimizer.learning_rate)
        optimizer._backend_reset_gradient_accumulators()

    def add(gradients: list[Any]) -> None:
        optimizer._backend_increment_gradient_accumulators(gradients, sums)

    def decide(call: Callable[..., Any], gradients: list[Any]) -> None:
        def branch(function: Callable[[list[Any]], None]) -> None:
            call(function, (gradients,))

        tf.cond((optimizer._iterations + 1) % steps == 0, lambda: branch(update), lambda: branch(add))

    dense = [tf.convert_to_tensor(gradient) for gradient in gradients]
    if private.needs_no_merge_call():
        decide(lambda function, args: function(*args), dense)
    else:
        context = tf.distribute.get_replica_context()
        context.merge_call(
            lambda strategy, dense: decide(strategy.extended.call_for_each_replica, dense), args=(dense,)
        )
    if optimizer.use_ema:
        optimizer._update_model_variables_moving_average(optimizer._trainable_variables)
        if optimizer.ema_overwrite_frequency:
            optimizer._backend_maybe_overwrite_model_variables(optimizer._trainable_variables)
