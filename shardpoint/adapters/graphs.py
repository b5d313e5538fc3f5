"""The private parts of TensorFlow that reading a traced function, and copying its ops into another, need."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import distribute_lib
from tensorflow.python.framework import auto_control_deps_utils
from tensorflow.python.ops import handle_data_util
from tensorflow.python.saved_model import save_context

from shardpoint.adapters import private
from shardpoint.adapters.patches import Function, Patch
from shardpoint.format.dtypes import Nest

# TensorFlow's notes on a copied op, all else of which names the graph that it came from.
_KEPT_NOTES = ("_read_only_resource_inputs", "_lower_using_switch_merge", "_num_original_outputs", "_kernel")


@contextlib.contextmanager
def without_strategy() -> Iterator[None]:
    """On this thread no strategy is in force, and distributed variables act as they do in an export: as one replica."""
    distribute_lib._push_per_thread_mode(distribute_lib._get_default_replica_mode())
    try:
        with save_context.save_context(tf.saved_model.SaveOptions()), Patch.SCATTER_ND.around(_on_first_replica):
            yield
    finally:
        distribute_lib._pop_per_thread_mode()


def _on_first_replica(stock: Function, variable: tf.Variable, *args: object, **kwargs: object) -> object:
    return getattr(private.components(variable)[0], stock.__name__)(*args, **kwargs)


def make_variable(arguments: Mapping[str, object]) -> tf.Variable:
    """Takes what a variable creator is given."""
    names = ("initial_value", "trainable", "name", "dtype", "constraint", "synchronization", "aggregation", "shape")
    return tf.Variable(**{name: arguments[name] for name in names if name in arguments})


def is_stateful(op: tf.Operation) -> bool:
    return bool(op._is_stateful)


def draws(graph: tf.Graph) -> bool:
    """Tells whether it has a random op with a stream of its own, which starts again when the kernels are dropped."""
    stateful = filter(is_stateful, graph.get_operations())
    return any("seed2" in op.node_def.attr or any(map(draws, all_functions_of(op))) for op in stateful)


def functions_of(op: tf.Operation, attrs: Sequence[str]) -> list[tf.Graph]:
    """Gives the functions that these attributes name, or none if they are of TensorFlow 1, which keeps no graph."""
    functions = [_function_named(op.graph, op.get_attr(attr).name) for attr in attrs]
    return [function.graph for function in functions] if all(hasattr(one, "graph") for one in functions) else []


def function_names(op: tf.Operation) -> list[str]:
    """Gives the attribute that names each function of `all_functions_of`, unless the op's type does."""
    return [attr for attr, _ in _called(op)]


def all_functions_of(op: tf.Operation) -> list[tf.Graph]:
    names = [op.type] if op.graph._is_function(op.type) else [name for _, name in _called(op)]
    functions = [_function_named(op.graph, name) for name in names]
    return [function.graph for function in functions] if all(hasattr(one, "graph") for one in functions) else []


def _called(op: tf.Operation) -> list[tuple[str, str]]:
    attrs = sorted(op.node_def.attr.items())
    return [(attr, one.name) for attr, value in attrs for one in (value.func, *value.list.func) if one.name]


def copy(op: tf.Operation, inputs: Sequence[tf.Tensor], flags: Mapping[str, bool]) -> list[tf.Tensor]:
    """Adds an op like this one to the function that is being traced. It stays on the host if it was put there."""
    graph, given = tf.compat.v1.get_default_graph(), op.node_def.attr
    attrs = {name: given[name] for name in given if not name.startswith("_") or name in _KEPT_NOTES}
    attrs |= {name: tf.compat.v1.AttrValue(b=flag) for name, flag in flags.items()}
    if op.type == "OptionalGetValue":
        attrs["output_shapes"] = tf.compat.v1.AttrValue(list={"shape": [{"unknown_rank": True}] * len(op.outputs)})
    called = [name for attr, name in _called(op) if attr in attrs]
    for name in [*called, op.type] if op.graph._is_function(op.type) else called:
        function = _function_named(op.graph, name)
        graph._add_function_recursive(function) if hasattr(function, "graph") else function.add_to_graph(graph)
    stays = private.is_host(op.device) and not private.is_host(private.current_device()) and not private.is_compiled()
    with tf.device(private.HOST) if stays else contextlib.nullcontext():
        dtypes = [one.dtype for one in op.outputs]
        return list(graph._create_op_internal(op.type, list(inputs), dtypes, name=op.name, attrs=attrs).outputs)


def _function_named(graph: tf.Graph, name: str) -> Any:
    return graph._get_function(name) or _function_named(graph.outer_graph, name)


def dtype_behind(handle: tf.Tensor) -> tf.DType:
    return tf.as_dtype(handle_data_util.get_resource_handle_data(handle).shape_and_type[0].dtype)


def call(function: tf.types.experimental.ConcreteFunction, tensors: list[tf.Tensor]) -> Nest:
    """Takes flat arguments that are known to fit. Checking them takes a tenth of a small step's time."""
    return function._call_flat(tensors, function.captured_inputs)


def variables_written(function: tf.types.experimental.ConcreteFunction) -> list[tf.Variable]:
    """Gives the variables of a function, less those that it is known only to read."""
    graph = function.graph
    indices = auto_control_deps_utils.get_read_only_resource_input_indices_graph(graph)
    inside = {id(graph.inputs[index]) for index in indices}
    only_read = {id(handle) for handle, placeholder in graph.captures if id(placeholder) in inside}
    return [variable for variable in replicas_used(function) if id(variable.handle) not in only_read]


def replicas_used(function: tf.types.experimental.ConcreteFunction) -> list[tf.Variable]:
    """Gives them in the order of their first use. TensorFlow's own list has the order of a set."""
    # Not `captured_inputs`: it draws a key for each collective, and a worker that traced alone would be out of step.
    places = {id(handle): place for place, handle in enumerate(function.graph.external_captures)}
    used = (variable for reference in function.graph._weak_variables if (variable := reference()) is not None)
    replicas = (one for variable in used for one in private.replicas_of(variable))
    return sorted(replicas, key=lambda replica: places.get(id(replica.handle), len(places)))


def structured(function: tf.types.experimental.ConcreteFunction, tensors: Sequence[tf.Tensor]) -> Nest:
    """Puts a function's flat results into the structure that it returns."""
    return tf.nest.pack_sequence_as(function.structured_outputs, list(tensors), expand_composites=True)
