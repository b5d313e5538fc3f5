"""The one table of how each kind of resource maps to stored tensors. A wrapper delegates to what it wraps."""

import copy
import dataclasses
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import keras
import numpy as np
import tensorflow as tf

from shardpoint.adapters import keras_objects, keras_preprocessing, private
from shardpoint.adapters.handles import assign, read_replica
from shardpoint.format.dtypes import DTYPES, ENCODED, Shape
from shardpoint.format.graph import VARIABLE_VALUE, escape
from shardpoint.format.placement import MEAN, REPLICATED, PerReplica, PerWorker, Placement, Reduction, Sharded
from shardpoint.format.slices import Slice
from shardpoint.format.values import Value, of_bytes
from shardpoint.objects.tensors import to_tensor, to_value

SMALL_BYTES = 64 << 10  # a frozen variable up to this size may be a statistic that differs by replica
_LONG_AXIS = 256  # from which parts are nearly equal
_SHARD = "_shardpoint_shard"
_ON_READ = {tf.VariableAggregation.SUM: Reduction.SUM, tf.VariableAggregation.MEAN: Reduction.MEAN}


class Part(NamedTuple):
    slice: Slice  # it lies at the start of each replica, which may be padded with more rows
    replicas: tuple[tf.Variable, ...]


@dataclass(slots=True)
class Variable:
    dtype: str
    shape: Shape
    parts: list[Part]  # none in a Keras variable that has no memory yet
    placement: Placement
    name: str  # as a name-based checkpoint knows it
    learns: bool  # a weight or a slot, which NaN would ruin

    def as_part_of(self, shape: Shape, part: Slice, placement: Placement = REPLICATED) -> "Variable":
        return dataclasses.replace(self, shape=shape, parts=[Part(part, self.parts[0].replicas)], placement=placement)

    def as_box(self, placement: Sharded, box: Slice) -> "Variable":
        return self.as_part_of(placement.shape, box, placement)


class Shard(NamedTuple):
    placement: Sharded
    box: Slice
    is_table: bool = False  # of a ShardedEmbedding, whose gradient is by the rows of the whole
    name: str = ""  # the same on all workers. The slots of a replicated weight have none


# By the name of its shard: each distributed variable of this process that holds a part of a tensor.
named_parts: weakref.WeakValueDictionary[str, tf.Variable] = weakref.WeakValueDictionary()


def slots_placement(shape: Shape, workers: int) -> Sharded:
    """Places a sharded optimizer's slot. The axis does not depend on the workers, so a resize never changes it."""
    long = [axis for axis, length in enumerate(shape) if length >= _LONG_AXIS]
    return Sharded(shape, long[0] if long else shape.index(max(shape)), workers)


def mark(variable: tf.Variable, shard: Shard) -> None:
    setattr(held := keras_objects.backend_variable(variable), _SHARD, shard)
    if shard.name:
        named_parts[shard.name] = held


def shard_of(variable: tf.Variable) -> Shard | None:
    return getattr(keras_objects.backend_variable(variable), "__dict__", {}).get(_SHARD)


class Opaque(Protocol):
    """Holds state that only its owner understands, read and written whole. Each worker has its own."""

    def read(self) -> dict[str, Value]:
        """Gives the values by the end of each key."""

    def write(self, values: dict[str, Value]) -> None: ...


Resource = Variable | Opaque


def placement_of(resource: Resource) -> Placement:
    return resource.placement if isinstance(resource, Variable) else PerWorker()


class StandIn(private.Trackable):  # type: ignore[misc]
    """Is saved and restored as the resource that it gives."""

    resource: Resource


class Portable:
    """Marks state that differs by worker, but of which worker 0's will do on another layout."""


class Primary(Portable):
    """Marks state that worker 0 alone keeps up to date, and that every worker gets from it."""


class Dispensable:
    """Marks state that needs no stored value."""


def is_dispensable(thing: object) -> bool:
    """A restore does not require a Discretization's bins, or a vocabulary that the program gives."""
    is_given = isinstance(thing, keras_preprocessing.Vocabulary) and thing.is_given
    return is_given or isinstance(thing, Dispensable | keras_preprocessing.Bins)


@dataclass(frozen=True)
class LooseVariable:
    """Holds a variable of strings, or one whose shape may change."""

    replicas: tuple[tf.Variable, ...]
    ending: str = VARIABLE_VALUE

    def read(self) -> dict[str, Value]:
        return {self.ending: to_value(read_replica(self.replicas[0]))}

    def write(self, values: dict[str, Value]) -> None:
        assign(self.replicas, to_tensor(values[self.ending]))


@dataclass(frozen=True)
class PythonValue:
    state: tf.train.experimental.PythonState

    def read(self) -> dict[str, Value]:
        return {"py_state": Value("string", of_bytes([tf.compat.as_bytes(self.state.serialize())], ()))}

    def write(self, values: dict[str, Value]) -> None:
        self.state.deserialize(values["py_state"].array.item())


class Hooked:
    """Saves whatever has TensorFlow's serialisation hooks: tables, iterators and users' own types."""

    def __init__(self, trackable: private.Trackable) -> None:
        self.trackable = trackable
        self.attributes: list[str] = []  # known once it has been read
        self.is_portable = isinstance(trackable, Portable)

    def read(self) -> dict[str, Value]:
        self.attributes, saveables = private.saveables(self.trackable, escape)
        values: dict[str, Value] = {}
        for spec in (spec for saveable in saveables for spec in saveable.specs):
            tensor = spec.tensor
            value = to_value(tf.convert_to_tensor(tensor() if callable(tensor) else tensor))
            if spec.slice_spec:
                shape, index = _parse_slice_spec(spec.slice_spec)
                whole = values.setdefault(spec.name, Value(value.dtype, np.zeros(shape, value.array.dtype)))
                whole.array[index] = value.array
            else:
                values[spec.name] = value
        return values

    def write(self, values: dict[str, Value]) -> None:
        for saveable in private.saveables(self.trackable, escape)[1]:
            tensors = []
            for spec in saveable.specs:
                dtype, array = values[spec.name]
                tensors.append(
                    to_tensor(Value(dtype, array[_parse_slice_spec(spec.slice_spec)[1]] if spec.slice_spec else array))
                )
            saveable.restore(tensors, restored_shapes=None)


def _parse_slice_spec(text: str) -> tuple[Shape, tuple[slice, ...]]:
    *shape, extents = text.split()
    bounds = [[int(number) for number in extent.split(",")] if extent != "-" else None for extent in extents.split(":")]
    return tuple(map(int, shape)), tuple(slice(b[0], b[0] + b[1]) if b else slice(None) for b in bounds)


def _copies(variable: tf.Variable, replicas: tuple[tf.Variable, ...]) -> Resource:
    first = replicas[0]
    dtype, known = first.dtype.base_dtype.name, first.shape
    shape = (None,) if known.rank is None else tuple(known.as_list())
    if dtype in ENCODED or None in shape:
        return LooseVariable(replicas)
    whole = Slice.whole(shape)
    if variable.synchronization == tf.VariableSynchronization.ON_READ:
        placement: Placement = PerReplica(_ON_READ.get(variable.aggregation, Reduction.FIRST))
    else:
        placement = REPLICATED if variable.trainable else _when_frozen(dtype, whole)
    found = Variable(dtype, shape, [Part(whole, replicas)], placement, private.variable_name(first), variable.trainable)
    return found.as_box(shard.placement, shard.box) if (shard := shard_of(variable)) else found


def _when_frozen(dtype: str, whole: Slice) -> Placement:
    return MEAN if whole.size * DTYPES[dtype].itemsize <= SMALL_BYTES else REPLICATED


def _keras_variable(variable: tf.Variable) -> Resource | None:
    if keras_objects.is_unborn(variable):
        return Variable(variable.dtype, tuple(variable.shape), [], REPLICATED, variable.path, variable.trainable)
    inner = resource_of(keras_objects.backend_variable(variable))
    if not isinstance(inner, Variable):
        return inner
    inner.name, inner.learns = variable.path, variable.trainable
    if inner.placement == REPLICATED and not variable.trainable:
        inner.placement = _when_frozen(inner.dtype, Slice.whole(inner.shape))
    return inner


def _sharded_variable(variable: tf.Variable) -> Resource:
    shards = [resource_of(shard) for shard in variable.variables]
    parts, offset = [], 0
    for shard in shards:
        if not isinstance(shard, Variable):
            return Hooked(variable)
        parts.append(Part(Slice.whole(tuple(variable.shape)).along(0, offset, shard.shape[0]), shard.parts[0].replicas))
        offset += shard.shape[0]
    dtype, learns = variable.dtype.name, variable.variables[0].trainable
    return Variable(dtype, tuple(variable.shape), parts, REPLICATED, variable.name.partition(":")[0], learns)


def _is(*parents: type) -> Callable[[type], bool]:
    return lambda kind: issubclass(kind, parents)


# The first row that fits a class decides.
_TABLE: list[tuple[Callable[[type], bool], Callable[[Any], Resource | None]]] = [
    (_is(keras_preprocessing.Vocabulary, keras_preprocessing.Bins), lambda learned: learned),
    (_is(StandIn), lambda one: copy.copy(one.resource) if isinstance(one.resource, Variable) else one.resource),
    (_is(keras.Variable), _keras_variable),
    (_is(private.Delegating), lambda wrapper: resource_of(private.unwrapped(wrapper))),
    (
        lambda kind: keras_objects.is_tf_keras(kind, "AutoCastVariable"),
        lambda wrapper: resource_of(keras_objects.autocast_inner(wrapper)),
    ),
    (_is(*private.ServerWrappers), lambda wrapper: resource_of(private.server_variable(wrapper))),
    (_is(private.DistributedVariable), lambda variable: _copies(variable, private.components(variable))),
    (_is(private.ShardedVariable), _sharded_variable),
    (_is(tf.train.experimental.PythonState), PythonValue),
    (private.overrides_hooks, Hooked),
    (_is(private.ResourceVariable), lambda variable: _copies(variable, (variable,))),
    (_is(tf.Variable), Hooked),
    (_is(private.Trackable), lambda trackable: Hooked(trackable) if private.has_instance_hooks(trackable) else None),
    (lambda _: True, lambda _: None),
]


@keras_objects.per_class
def _mapping(kind: type) -> Callable[[Any], Resource | None]:
    return next(mapping for fits, mapping in _TABLE if fits(kind))


def resource_of(thing: object) -> Resource | None:
    """Gives None for an object that only holds others."""
    return _mapping(type(thing))(thing)
