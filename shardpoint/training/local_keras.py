"""Letting a script call model.evaluate, model.predict and model.save as it always did.

Keras's own fail on several workers, or wait for the others. Here each worker that calls one uses its own replica alone.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras

from shardpoint.adapters import keras_local, private
from shardpoint.errors import UsageError
from shardpoint.objects.collectives import outside_scope
from shardpoint.objects.walk import walk
from shardpoint.training.sharded_variables import of_users


@contextlib.contextmanager
def installed() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name in keras_local.METHODS:
            stack.enter_context(private.replacing(keras.Model, name, _local))
        yield


def _local(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def method(model: Any, *args: Any, **kwargs: Any) -> Any:
        if sharded := of_users(model.weights):
            raise UsageError(
                f"model.{stock.__name__} would use only this worker's part of {sharded[0].path}. Use run.evaluate, "
                "run.export, or call the model inside run.strategy.run"
            )

        def call() -> Any:
            variables = [thing for thing in walk(model).objects if isinstance(thing, keras.Variable)]
            totals = [variable for metric in model.metrics for variable in metric.variables]
            with keras_local.as_local(model, variables, totals):
                return stock(model, *args, **kwargs)

        return outside_scope(call) if keras_local.has_strategy(model) else stock(model, *args, **kwargs)

    return method
