"""What each replica measures on its own share: BatchNormalization's statistics, and the totals of metrics."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from shardpoint.adapters import keras_objects, private
from shardpoint.adapters.handles import assign, read_replica
from shardpoint.format.dtypes import is_real
from shardpoint.format.placement import MEAN
from shardpoint.format.values import Value
from shardpoint.group.workers import Group
from shardpoint.objects.resources import PythonValue
from shardpoint.objects.tensors import to_tensor
from shardpoint.objects.walk import ObjectGraph, walk


def average(root: object, group: Group) -> list[tuple[Any, Any, Any]]:
    """Gives each replica of the layers' statistics the mean that a checkpoint stores. Every worker must call it.

    Returns each replica, with what it held and what it now holds.
    """
    if group.rank.layout.replicas == 1:
        return []
    live = walk(root)
    in_layers = live.graph.below(node for node, thing in enumerate(live.objects) if keras_objects.is_layer(thing))
    variables = [v for n, v in live.variables().items() if n in in_layers and v.placement == MEAN and is_real(v.dtype)]
    held = [[read_replica(replica) for replica in variable.parts[0].replicas] for variable in variables]
    own = [np.sum([private.host_view(one) for one in tensors], axis=0, dtype=np.float64) for tensors in held]
    changes = []
    for variable, tensors, total in zip(variables, held, group.totals(own), strict=True):
        mean = np.asarray(total / group.rank.layout.replicas).astype(private.host_view(tensors[0]).dtype)
        assign(variable.parts[0].replicas, to_tensor(Value(variable.dtype, mean)))
        changes += [(one, before, mean) for one, before in zip(variable.parts[0].replicas, tensors, strict=True)]
    return changes


@contextlib.contextmanager
def averaged(root: object, group: Group) -> Iterator[None]:
    """Averages only within the block, so that a validation does not change training. What it assigns stays."""
    changes = average(root, group)
    try:
        yield
    finally:
        for replica, before, mean in changes:
            if np.array_equal(private.host_view(read_replica(replica)), mean, equal_nan=True):
                assign((replica,), before)


def of_normalization(live: ObjectGraph) -> list[int]:
    layers = (n for n, thing in enumerate(live.objects) if hasattr(thing, "moving_variance"))
    below = live.graph.below(layers)
    return [node for node, variable in live.variables().items() if node in below and variable.placement == MEAN]


def of_metrics(live: ObjectGraph) -> list[int]:
    metrics = (n for n, thing in enumerate(live.objects) if isinstance(thing, keras.metrics.Metric))
    return list(live.graph.below(metrics) & live.variables().keys())


def hold(live: ObjectGraph, nodes: Sequence[int], devices: Sequence[int] | None = None) -> list[tuple[Any, Any]]:
    variables = live.variables()
    groups = (part.replicas for node in nodes for part in variables[node].parts)
    chosen = (one for group in groups for device, one in enumerate(group) if devices is None or device in devices)
    return [(replica, read_replica(replica)) for replica in chosen]


def put_back(held: list[tuple[Any, Any]]) -> None:
    for replica, value in held:
        assign((replica,), value)


@contextlib.contextmanager
def unchanged(live: ObjectGraph) -> Iterator[None]:
    """Undoes what the block does to the variables and the Python values."""
    held = hold(live, list(live.variables()))
    values = [(one, one.read()) for one in live.resources.values() if isinstance(one, PythonValue)]
    yield
    put_back(held)
    for resource, value in values:
        resource.write(value)
