"""All of TensorFlow's private API that Shardpoint uses. Its tests fail when a release moves any of it."""

import contextlib
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.checkpoint import saveable_compat
from tensorflow.python.client import device_lib
from tensorflow.python.distribute import device_util, ps_values, sharded_variable, values
from tensorflow.python.distribute.cross_device_utils import INSTANCE_KEY_START_NUMBER
from tensorflow.python.distribute.mirrored_strategy import MirroredExtended
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import ops
from tensorflow.python.ops import control_flow_util, gen_resource_variable_ops, resource_variable_ops
from tensorflow.python.saved_model import registration
from tensorflow.python.trackable import base, base_delegate, converter, data_structures
from tensorflow.python.trackable.base import Trackable as Trackable
from tensorflow.python.training.saving import saveable_object_util

from shardpoint.adapters.patches import Function, Patch, Scope
from shardpoint.format.dtypes import Array
from shardpoint.format.slices import Slice

HOST = "/device:CPU:0"  # beside an accelerator, an op that names no device runs there and not here

Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices
Reference = base.TrackableReference  # a second listing of a child that its parent also holds by name
Delegating = base_delegate.DelegatingTrackableMixin
Containers = (data_structures.TrackableDataStructure, data_structures._TupleWrapper)
ResourceVariable = resource_variable_ops.BaseResourceVariable
DistributedVariable = values.DistributedVariable
ShardedVariable = sharded_variable.ShardedVariableMixin
ServerWrappers = (ps_values.AggregatingVariable, ps_values.CachingVariable)

read_handle = gen_resource_variable_ops.read_variable_op
gather_handle = gen_resource_variable_ops.resource_gather
assign_handle = gen_resource_variable_ops.assign_variable_op
stop_copying_on_read = gen_resource_variable_ops.disable_copy_on_read
note_access = resource_variable_ops.variable_accessed  # so that a tape watches it
next_uid = ops.uid
needs_no_merge_call = tf.__internal__.distribute.strategy_supports_no_merge_call


def children(trackable: Trackable) -> dict[str, Trackable]:
    trackable._maybe_initialize_trackable()
    return {
        name: child if isinstance(child, Trackable) else converter.convert_to_trackable(child, parent=trackable)
        for name, child in trackable._trackable_children(base.SaveType.CHECKPOINT).items()
    }


def checkpoint_root(checkpoint: tf.train.Checkpoint) -> tuple[Any, dict[str, Any]]:
    view = checkpoint._saver._graph_view
    return view.root, {link.name: link.ref for link in view.attached_dependencies or ()}


def unwrapped(thing: object) -> Any:
    return unwrapped(thing._trackable) if isinstance(thing, Delegating) else thing


def server_variable(wrapper: tf.Variable) -> tf.Variable:
    return wrapper._v


def components(variable: tf.Variable) -> tuple[tf.Variable, ...]:
    """Gives this process's copies of a distributed variable. Reading them runs no collective."""
    return tuple(variable._values)


def replicas_of(variable: tf.Variable) -> tuple[tf.Variable, ...]:
    """A plain variable is its own only replica."""
    return components(variable) if isinstance(variable, DistributedVariable) else (variable,)


def variable_name(variable: tf.Variable) -> str:
    info = variable._save_slice_info
    return str(info.full_name if info else variable._shared_name)


def partition(variable: tf.Variable) -> tuple[tuple[int, ...], Slice] | None:
    """Gives the whole shape and this part, for a variable that a partitioner made."""
    info = getattr(variable, "_save_slice_info", None)
    return (tuple(info.full_shape), Slice(tuple(info.var_offset), tuple(info.var_shape))) if info else None


def generator_state(generator: tf.random.Generator) -> tf.Variable:
    return generator._state_var


def host_view(tensor: tf.Tensor) -> Array:
    """Gives a tensor's values to read. That takes no copy if the tensor is on the host."""
    array: Array = np.asarray(tensor._numpy())
    array.setflags(write=False)
    return array


def writable_view(tensor: tf.Tensor) -> Array:
    """Gives the memory of a tensor on the host. What is written to the view of any other would be lost."""
    if not is_host(tensor.backing_device):
        raise ValueError(f"the tensor is in the memory of {tensor.backing_device}, which the host cannot write to")
    return np.asarray(tensor._numpy())


def is_host(device: str) -> bool:
    return "device:CPU:" in device


def memory_limits() -> dict[str, int]:
    """Gives the bytes that each device's allocator may use, by a name such as /device:GPU:0."""
    return {one.name: one.memory_limit for one in device_lib.list_local_devices(context.context().config)}


def joint_read(variables: list[tf.Variable]) -> Callable[[], list[tf.Tensor]]:
    """Gives one op that does `read_handle` for each of the variables of one device."""
    handles = [variable.handle for variable in variables]
    attributes = ("N", len(handles), "dtypes", [variable.dtype.as_datatype_enum for variable in variables])
    return lambda: execute.execute(b"_ReadVariablesOp", len(handles), handles, attributes, context.context())


def shape_of(tensor: tf.Tensor) -> tuple[int, ...]:
    """Gives the shape of an eager tensor, in a tenth of the time that a TensorShape takes."""
    return tuple(tensor._shape_tuple())


def eager_copy(array: Array, dtype: Any) -> tf.Tensor:
    """Makes a tensor on the host, without the dispatch that is most of tf.constant's time for a small array."""
    context.ensure_initialized()
    return ops.EagerTensor(array.copy(), HOST, tf.as_dtype(dtype).as_datatype_enum)  # it shares an aligned array


def host_variable(tensor: tf.Tensor) -> tf.Variable:
    """Makes a plain variable in the host's memory, whatever scope the program has entered."""
    with tf.device(HOST):
        return resource_variable_ops.ResourceVariable(tensor, trainable=False)


def spans_workers(strategy: tf.distribute.Strategy) -> bool:
    return bool(getattr(strategy.extended, "_num_workers", 1) > 1)


def has_server(strategy: tf.distribute.Strategy) -> bool:
    """Tells whether it can span workers, as that of a lone worker which may get company does."""
    return bool(getattr(strategy.extended, "_std_server_started", False))


def container_of(handle: tf.Tensor) -> tf.Variable | None:
    """Gives the distributed variable of which this is one replica's handle."""
    container = getattr(handle, "_distributed_container", None)
    return container() if container else None


def strategy_of(component: tf.Variable) -> tf.distribute.Strategy:
    container = container_of(component.handle)
    return None if container is None else container.distribute_strategy


def read_rows(variable: tf.Variable, ids: tf.Tensor) -> tf.Tensor:
    """tf.gather reads all of a distributed variable, which after a sparse write is a copy of all of it."""
    return tf.gather(variable._get() if isinstance(variable, DistributedVariable) else variable, ids)


def set_aggregation(variable: tf.Variable, how: tf.VariableAggregation) -> None:
    """Changes how the replicas of a variable that is synchronized on reading become one value."""
    for holder in (variable, *filter(None, [getattr(variable, "_policy", None)])):
        holder._aggregation = how


def current_device() -> str:
    return str(device_util.current() or "")


def overrides_hooks(kind: type) -> bool:
    stock = (Trackable, tf.Variable, ResourceVariable)
    hooks = ("_serialize_to_tensors", "_gather_saveables_for_checkpoint")
    return any(hook in vars(parent) for parent in kind.__mro__ if parent not in stock for hook in hooks)


def has_instance_hooks(trackable: Trackable) -> bool:
    attributes = getattr(trackable, "__dict__", {})
    return "_serialize_to_tensors" in attributes or bool(attributes.get("_self_saveable_object_factories"))


def has_registered_saver(trackable: Trackable) -> bool:
    return bool(registration.get_registered_saver_name(trackable))


def saveables(trackable: Trackable, escape: Callable[[str], str]) -> tuple[list[str], list[Any]]:
    """Gives an object's attribute names, and its saveables with each tensor named as its key ends."""
    attributes: list[str] = []
    found = []
    for name, factory in saveable_object_util.saveable_objects_from_trackable(trackable).items():
        if saveable_object_util.trackable_has_serialize_to_tensor(trackable):
            legacy = saveable_compat.get_saveable_name(trackable) or ""
            saveable = factory(name=legacy)
            attributes += [legacy] if legacy else dict.fromkeys(spec.name for spec in saveable.specs)
            found.append(saveable)
        else:
            made = factory(name=escape(name)) if callable(factory) else factory
            attributes.append(name)
            found += saveable_object_util.saveable_objects_for_op(made, escape(name))
    return attributes, found


def restored_at(trackable: Trackable) -> int:
    """Gives the uid of the last restore that reached an object, ours or TensorFlow's; -1 if none has."""
    if not isinstance(trackable, Trackable):
        return -1
    trackable._maybe_initialize_trackable()
    return int(trackable._update_uid)


def mark_restored(trackable: Trackable, uid: int) -> None:
    if isinstance(trackable, Trackable):
        trackable._maybe_initialize_trackable()
        trackable._update_uid = uid


class Position:
    """Stands where TensorFlow expects a place in a checkpoint, and calls back when the object for it appears."""

    def __init__(
        self, uid: int, arrived: Callable[[Any], None], initial: Callable[[], tf.Tensor] | None = None
    ) -> None:
        self.restore_uid = uid
        self.restore = self.eager_restore = self.arrived = arrived
        self._initial = initial

    @property
    def checkpoint(self) -> SimpleNamespace:
        return SimpleNamespace(restore_uid=self.restore_uid)

    def is_simple_variable(self) -> bool:
        return self._initial is not None

    def value_shape(self) -> tf.TensorShape:
        return self.value_tensors()[base.VARIABLE_VALUE_KEY].shape

    def value_tensors(self, _: object = None) -> dict[str, tf.Tensor]:
        assert self._initial is not None
        return {base.VARIABLE_VALUE_KEY: self._initial()}


def awaiting_child(trackable: Trackable, name: str) -> list[object]:
    trackable._maybe_initialize_trackable()
    positions: list[object] = trackable._deferred_dependencies.setdefault(name, [])
    return positions


def awaiting_any_child(trackable: Trackable) -> set[object]:
    trackable._maybe_initialize_trackable()
    positions: set[object] = trackable._name_based_restores
    return positions


def make_slot(optimizer: keras.Optimizer, owner: tf.Variable, name: str, position: Position) -> None:
    """Has an older optimizer make a slot now if it can, or else call the position back when it does."""
    if hasattr(optimizer, "_create_or_restore_slot_variable"):
        slot = optimizer._create_or_restore_slot_variable(
            slot_variable_position=position, slot_name=name, variable=owner
        )
        if slot is not None:
            position.restore(slot)


def exporting_children(trackable: Trackable, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Scope:
    """Changes which children a SavedModel gives an object."""

    def changed(
        stock: Function, save_type: base.SaveType = base.SaveType.CHECKPOINT, **kwargs: object
    ) -> dict[str, Trackable]:
        found: dict[str, Trackable] = stock(save_type, **kwargs)
        return change(found) if save_type == base.SaveType.SAVEDMODEL else found

    return Patch.EXPORTED_CHILDREN.around(changed, on=trackable)


def exporting_as(wrapper: tf.Variable, variable: tf.Variable) -> Scope:
    """Makes a wrapper the same variable in an exported graph as the one that it wraps."""

    def export(_: Function, object_map: Any, tensor_map: object, options: object, **kwargs: object) -> object:
        resources = variable._export_to_saved_model_graph(object_map, tensor_map, options, **kwargs)
        object_map[wrapper] = object_map[variable]
        return resources

    return Patch.EXPORTED_VARIABLE.around(export, on=wrapper)


def cpu_replicas(count: int) -> Scope:
    """A MultiWorkerMirroredStrategy made meanwhile uses so many CPU devices. By itself it uses one."""

    def devices(_: object, cluster_resolver: object, worker_device: str) -> tuple[tuple[str, ...], str]:
        return tuple(f"{worker_device}/device:CPU:{number}" for number in range(count)), "CPU"

    return Patch.LOCAL_DEVICES.wrapped(lambda stock: devices if count > 1 else stock)


def without_broadcast(strategy: tf.distribute.Strategy) -> Scope:
    """Variables made meanwhile keep this worker's first value. Receiving worker 0's takes several copies of it."""
    if not has_server(strategy):
        return contextlib.nullcontext()
    own = functools.partial(MirroredExtended._get_variable_creator_initial_value, strategy.extended)
    return Patch.FIRST_VALUE.wrapped(lambda _: own, on=strategy.extended)


def broadcasts(strategy: tf.distribute.Strategy) -> bool:
    own = MirroredExtended._get_variable_creator_initial_value
    return spans_workers(strategy) and strategy.extended._get_variable_creator_initial_value.func is not own


def broadcast_bfloat16_too(strategy: tf.distribute.Strategy) -> None:
    """TensorFlow cannot send worker 0's first value of such a variable, so it travels as float32."""

    def first_value(
        stock: Function, replica_id: int, device: str, primary_var: tf.Variable, **kwargs: object
    ) -> object:
        given = kwargs["initial_value"]
        if replica_id or tf.bfloat16 != (kwargs.get("dtype") or getattr(given, "dtype", None)):
            return stock(replica_id, device, primary_var, **kwargs)

        def wide() -> tf.Tensor:
            return tf.cast(tf.convert_to_tensor(given() if callable(given) else given, tf.bfloat16), tf.float32)

        received = stock(replica_id, device, primary_var, **{**kwargs, "initial_value": wide, "dtype": tf.float32})
        return lambda: tf.cast(received(), tf.bfloat16)

    Patch.FIRST_VALUE.keep(lambda stock: functools.partial(first_value, stock), on=strategy.extended)


def is_compiled() -> bool:
    """Tells whether XLA will compile what is being traced, as it does with jit_compile and on a TPU."""
    return not tf.executing_eagerly() and control_flow_util.GraphOrParentsInXlaContext(ops.get_default_graph())


def assigning_own_values() -> Scope:
    """Meanwhile a replica without merge_call takes its own value for the first replica's, which must be the same.

    TensorFlow would fetch that with a merge_call all the same, which fails or lets the next replica run in between.
    """

    def aggregate(stock: Function, value: tf.Tensor, how: tf.VariableAggregation, destinations: object) -> tf.Tensor:
        return value if how == tf.VariableAggregation.ONLY_FIRST_REPLICA else stock(value, how, destinations)

    return Patch.AGGREGATION.around(aggregate)


def collectives_begun(strategy: tf.distribute.Strategy) -> int:
    """Gives a number that grows alike on all workers, as soon as one calls a function that has a collective."""
    table = strategy.extended._collective_keys._instance_key_table
    return sum(next(iter(by_device.values())) - INSTANCE_KEY_START_NUMBER for by_device in table.values())


def local_replica() -> int:
    replica = tf.get_static_value(tf.distribute.get_replica_context().replica_id_in_sync_group)
    return int(replica or 0) % len(tf.distribute.get_strategy().extended.worker_devices)


def own_component(variable: tf.Variable) -> tf.Variable:
    return components(variable)[local_replica()] if isinstance(variable, DistributedVariable) else variable


def gather_equal_rows(value: tf.Tensor) -> tf.Tensor:
    """Gathers in a traced replica that is its worker's only one. The public call sends sizes, and copies thrice."""
    extended = tf.distribute.get_strategy().extended
    (launcher,) = extended._cross_device_ops._launchers
    return launcher._all_gather(value, extended._communication_options)
