"""Copies of what objects hold at one moment, which are saved and restored as the objects themselves are."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping
from typing import NamedTuple

import keras
import tensorflow as tf

from shardpoint.adapters import keras_objects, private, tf_keras_models
from shardpoint.adapters.handles import assign, read_replica
from shardpoint.adapters.keras_objects import Holder
from shardpoint.format.dtypes import raw_bytes
from shardpoint.format.placement import PerReplica
from shardpoint.format.values import Value, encode
from shardpoint.objects.pages import are_equal
from shardpoint.objects.resources import Part, Resource, StandIn, Variable
from shardpoint.objects.walk import ObjectGraph, walk

Place = tuple[str, str]  # a group, and a path within it

LAST_STEP = "last_step"  # in the run's own state: what the end of a fit has replaced, to train on from
WEIGHTS = "weights"  # the group of a model's own variables


class Held(NamedTuple):
    thing: object
    resource: Resource


def held_in(group: str, live: ObjectGraph, nodes: set[int]) -> dict[Place, Held]:
    return {(group, live.paths[node]): Held(live.objects[node], live.resources[node]) for node in sorted(nodes)}


def weights_of(model: keras.Model) -> dict[Place, Held]:
    """Gives a model's variables, but for those of its optimizers and metrics."""
    live = walk({"model": model})
    kinds = (keras_objects.is_metric, keras_objects.is_optimizer, tf_keras_models.is_optimizer)
    others = live.graph.below(n for n, one in enumerate(live.objects) if any(is_a(one) for is_a in kinds))
    return held_in(WEIGHTS, live, live.variables().keys() - others)


def _differing(variable: Variable) -> list[tuple[tf.Variable, ...]]:
    """Gives, for each part, the replicas that may hold values of their own."""
    return [
        part.replicas if isinstance(variable.placement, PerReplica) else part.replicas[:1] for part in variable.parts
    ]


@dataclasses.dataclass
class _Values:
    values: dict[str, Value]

    def read(self) -> dict[str, Value]:
        return self.values

    def write(self, values: dict[str, Value]) -> None:
        self.values = values


class Copy(StandIn):
    """It lies in the host's memory. On a CPU it shares that with the variable, until one of them is written."""

    def __init__(self, of: Resource, is_blank: bool = False) -> None:
        """A blank one is to be restored, and does not read a variable."""
        self._of = of
        if isinstance(of, Variable):
            with tf.device(private.HOST):
                read = _zeros if is_blank else read_replica
                self._tensors = [[tf.identity(read(one)) for one in replicas] for replicas in _differing(of)]
        else:
            self._values = _Values(of.read())
        private.mark_restored(self, 0)  # so that a seed is not taken for a new one

    @functools.cached_property
    def resource(self) -> Resource:  # type: ignore[override]
        """Makes its variables, which most copies never need."""
        if not isinstance(self._of, Variable):
            return self._values
        parts = zip(self._of.parts, self._tensors, strict=True)
        own = [Part(part.slice, tuple(map(private.host_variable, tensors))) for part, tensors in parts]
        self._tensors, self._of = [], dataclasses.replace(self._of, parts=own, learns=False)
        return self._of

    def _read(self) -> list[list[tf.Tensor]]:
        assert isinstance(self._of, Variable)
        return self._tensors or [list(map(read_replica, part.replicas)) for part in self._of.parts]

    def is_like(self, other: Resource) -> bool:
        if not (isinstance(other, Variable) and isinstance(self._of, Variable)):
            return not isinstance(other, Variable) and _encoded(self._values.read()) == _encoded(other.read())
        if (other.dtype, other.shape, other.placement) != (self._of.dtype, self._of.shape, self._of.placement):
            return False
        pairs = (pair for both in zip(self._read(), _differing(other), strict=True) for pair in zip(*both, strict=True))
        return all(_are_equal(tensor, read_replica(replica)) for tensor, replica in pairs)

    def put_into(self, other: Resource) -> None:
        if isinstance(other, Variable):
            for tensors, part in zip(self._read(), other.parts, strict=True):
                for tensor, replica in zip(itertools.cycle(tensors), part.replicas):
                    assign((replica,), tensor)
        elif not self.is_like(other):
            other.write(self._values.read())


def _zeros(replica: tf.Variable) -> tf.Tensor:
    return tf.zeros(replica.shape, replica.dtype)


def _are_equal(a: tf.Tensor, b: tf.Tensor) -> bool:
    return are_equal(raw_bytes(private.host_view(a)), raw_bytes(private.host_view(b)))


def _encoded(values: dict[str, Value]) -> object:
    return {name: encode(value) for name, value in values.items()}


def holder_of(copies: Mapping[Place, Copy]) -> Holder:
    groups = sorted({group for group, _ in copies})
    return Holder(
        {name: Holder({path: one for (group, path), one in copies.items() if group == name}) for name in groups}
    )
