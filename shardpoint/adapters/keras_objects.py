"""What Keras 3 and tf-keras hold that TensorFlow's object graph lacks, and when they make it.

Their private attributes are read in the keras_ modules of this package, and nowhere else.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import keras
import tensorflow as tf
from keras.src.backend.common import global_state, symbolic_scope
from keras.src.initializers import random_initializers

from shardpoint.adapters import private
from shardpoint.adapters.patches import Function, Patch, require
from shardpoint.adapters.private import Trackable
from shardpoint.format.graph import ALL_SLOTS, OWNERS, UNBUILT

T = TypeVar("T")
Children = dict[str, Any]


class Holder:
    """Has children that TensorFlow does not see, so that its own restore never asks for them."""

    def __init__(self, children: Mapping[str, object] | None = None) -> None:
        self.children = dict(children or {})


UNTRACKABLE = (keras.metrics.Metric, keras.random.SeedGenerator, Holder)
_STATEFUL = (
    *UNTRACKABLE,
    keras.Variable,
    keras.layers.Layer,
    keras.optimizers.Optimizer,
    tf.Variable,
    tf.Module,
    tf.random.Generator,
    tf.train.experimental.PythonState,
    tf.saved_model.experimental.TrackableResource,
)
_STORES = {
    "weight": ("_trainable_variables", "_non_trainable_variables"),
    "layer": ("_layers",),
    "metric": ("_metrics",),
    "seed": ("_seed_generators",),
}
_BOOKKEEPING = {"_operations_by_depth", "_nodes_by_depth", "_inbound_nodes", "_outbound_nodes", "_nodes"}.union(
    *_STORES.values()
)


def per_class(function: Callable[..., T]) -> Callable[..., T]:
    """Caches by class, within a bound, as tf-keras makes a class for each mixed-precision variable."""
    return functools.lru_cache(maxsize=2048)(function)


def is_tf_keras(kind: type, name: str) -> bool:
    """Goes by name, since tf-keras need not be installed."""
    return any(parent.__name__ == name and parent.__module__.startswith("tf_keras") for parent in kind.__mro__)


def items(container: Any) -> Iterable[tuple[str, object]]:
    if isinstance(container, Mapping):
        return ((str(key), value) for key, value in container.items())
    return ((str(position), value) for position, value in enumerate(container))


@per_class
def _sort(kind: type, wanted: tuple[type, ...]) -> str:
    if issubclass(kind, wanted):
        return "wanted"
    return "container" if issubclass(kind, (list, tuple, dict, *private.Containers)) else "other"


def _within(value: Any, wanted: tuple[type, ...], depth: int = 8) -> Iterator[object]:
    sort = _sort(type(value), wanted)
    if sort == "wanted":
        yield value
    elif sort == "container" and depth:
        inner = value.values() if isinstance(value, Mapping) else value
        if any(_sort(kind, wanted) != "other" for kind in set(map(type, inner))):
            for item in inner:
                yield from _within(item, wanted, depth - 1)


def _holding(named: Iterable[tuple[str, object]], wanted: tuple[type, ...]) -> Children:
    return {
        name: value
        for name, value in named
        if _sort(type(value), wanted) != "other"
        and not name.startswith("_self_")
        and next(_within(value, wanted), None) is not None
    }


def tracked_children(trackable: Trackable) -> Children:
    """A tf-keras optimizer remembers its first answer, which would hide the slots that it makes later."""
    optimizer = private.unwrapped(trackable)
    if not is_optimizer(optimizer):
        return private.children(trackable)
    vars(optimizer).pop("_coalesced_children", None)
    children = private.children(trackable)
    vars(optimizer).pop("_coalesced_children", None)
    return children


def is_tracked_copy(container: Any) -> bool:
    """Keras 3 replaces a list or dict that is assigned to one of its objects by a copy of its own kind."""
    return isinstance(container, list | dict) and type(container).__module__.startswith("keras.")


def container_children(container: Any) -> Children:
    return _holding(items(container), _STATEFUL)


def _layer_children(layer: keras.Layer) -> Children:
    """Keras 3 hides lists and dicts of layers from TensorFlow, and weights that are no attribute."""
    attributes = vars(layer)
    found = _holding(((name, value) for name, value in attributes.items() if name not in _BOOKKEEPING), _STATEFUL)
    if isinstance(layer, keras.Sequential | keras.Function):
        found["layers"] = layer.layers
    reached = {id(item) for value in found.values() for item in _within(value, _STATEFUL)}
    for label, stores in _STORES.items():
        unnamed = (item for store in stores for item in attributes[store] if id(item) not in reached)
        for position, item in enumerate(item for item in unnamed if not isinstance(item, keras.layers.InputLayer)):
            found[f"{label}-{position}"] = item
    return found


def _tf_keras_layer_children(layer: keras.Layer) -> Children:
    generator = getattr(getattr(layer, "_random_generator", None), "_generator", None)
    return {} if generator is None else {"random_generator": generator}


def _metric_children(metric: keras.Metric) -> Children:
    return {"variables": metric._variables, "metrics": metric._metrics}


@per_class
def _finder(kind: type) -> Callable[[Any], Children]:
    if kind is Holder:
        return lambda holder: dict(holder.children)
    if issubclass(kind, keras.layers.Layer):
        return _layer_children
    if is_tf_keras(kind, "Layer"):
        return _tf_keras_layer_children
    if issubclass(kind, keras.metrics.Metric):
        return _metric_children
    if issubclass(kind, keras.optimizers.Optimizer):
        return lambda optimizer: _holding(vars(optimizer).items(), _STATEFUL)
    if issubclass(kind, keras.random.SeedGenerator):
        return lambda generator: {"state": generator.state}
    if issubclass(kind, private.Containers):
        return lambda wrapper: _holding(items(wrapper), UNTRACKABLE)
    if issubclass(kind, tf.__internal__.tracking.AutoTrackable):
        return lambda module: _holding(vars(module).items(), UNTRACKABLE)
    return lambda _: {}


def extra_children(thing: object) -> Children:
    found = _finder(type(thing))(thing)
    if build_method(thing):
        found[UNBUILT] = ()
    return found


@per_class
def _family(kind: type) -> str | None:
    if issubclass(kind, keras.optimizers.Optimizer) or is_tf_keras(kind, "_BaseOptimizer"):
        return "optimizer"
    if issubclass(kind, keras.metrics.Metric) or is_tf_keras(kind, "Metric"):
        return "metric"
    return "layer" if issubclass(kind, keras.layers.Layer) or is_tf_keras(kind, "Layer") else None


def is_optimizer(thing: object) -> bool:
    return _family(type(thing)) == "optimizer"


def is_metric(thing: object) -> bool:
    return _family(type(thing)) == "metric"


def is_layer(thing: object) -> bool:
    return _family(type(thing)) == "layer"


def build_method(thing: object) -> Patch | None:
    """Gives the method after which an object will have its variables, or None if it has them."""
    if _family(type(thing)) is None:
        return None
    attributes = vars(thing)
    if attributes.get("built", attributes.get("_built", not is_optimizer(thing))):
        return None
    if isinstance(thing, keras.layers.Layer):
        return Patch.LAYER_BUILT
    return Patch.TF_KERAS_BUILD if hasattr(thing, "_build") else Patch.BUILD


def is_symbolic() -> bool:
    """Tells whether Keras is calling layers only to build them."""
    return bool(symbolic_scope.in_symbolic_scope())


def is_unborn(variable: keras.Variable) -> bool:
    """Tells whether it is a Keras variable from a symbolic build, which gets its memory when that ends."""
    return isinstance(variable, keras.Variable) and backend_variable(variable) is None


def backend_variable(variable: keras.Variable) -> tf.Variable:
    """A TensorFlow variable is its own. Asking for it does not count as a use of a Keras variable."""
    return vars(variable)["_value"] if isinstance(variable, keras.Variable) else variable


@contextlib.contextmanager
def born_at_once() -> Iterator[None]:
    """A Keras variable made meanwhile gets its memory now, even in a symbolic build or a trace."""
    scope = global_state.get_global_attribute("stateless_scope")
    global_state.set_global_attribute("stateless_scope", None)
    try:
        with tf.init_scope():
            yield
    finally:
        global_state.set_global_attribute("stateless_scope", scope)


@contextlib.contextmanager
def before_any_use(call: Callable[[keras.Variable], None]) -> Iterator[None]:
    """Within the block, each Keras variable is handed to `call` before it is read, written or copied."""

    def get(variable: keras.Variable) -> object:
        call(variable)
        if "_value" not in vars(variable):
            raise AttributeError("_value")
        return backend_variable(variable)

    def copy(stock: Function, variable: keras.Variable, protocol: int) -> object:
        call(variable)
        return stock(variable, protocol)

    watched = property(get, lambda variable, value: vars(variable).update(_value=value))
    with Patch.VALUE.wrapped(lambda _: watched), Patch.PICKLE.around(copy):
        yield


def fans(initializer: keras.Initializer, shape: tuple[int, ...]) -> tuple[int, int]:
    axes = {name: given for name in ("input_axes", "output_axes") if (given := getattr(initializer, name, None))}
    return random_initializers.compute_fans(shape, **axes)  # type: ignore[no-any-return]


@contextlib.contextmanager
def holding(variable: keras.Variable, other: tf.Variable) -> Iterator[None]:
    """A Keras variable stands for another TensorFlow variable meanwhile, of any shape."""
    before = variable._value, variable._shape
    variable._value, variable._shape = other, tuple(other.shape)
    try:
        yield
    finally:
        variable._value, variable._shape = before


def default_signature(model: keras.Model) -> tf.types.experimental.PolymorphicFunction:
    return model._default_save_signature


def input_names(model: keras.Model) -> list[str]:
    """Gives the names of a functional or sequential model's inputs. One that Keras has made up is empty text."""
    inputs = getattr(getattr(model, "_functional", model), "_inputs", ())
    return ["" if re.fullmatch(r"(input_layer|keras_tensor)(_\d+)?", one.name) else one.name for one in inputs]


def autocast_inner(variable: keras.Variable) -> tf.Variable:
    return variable._variable


def tf_keras_owners(optimizer: keras.Optimizer, weights: Iterable[keras.Variable]) -> dict[int, tf.Variable]:
    """Gives those of the weights that a tf-keras optimizer trains, by position. It keeps only their ids."""
    positions = getattr(optimizer, "_index_dict", None) if is_tf_keras(type(optimizer), "_BaseOptimizer") else None
    if not positions:
        return {}
    keyed = ((optimizer._var_key(weight), weight) for weight in weights if hasattr(weight, "_unique_id"))
    return dict(sorted({positions[key]: weight for key, weight in keyed if key in positions}.items()))


def slots_of(optimizer: keras.Optimizer, position: int) -> list[keras.Variable]:
    """Gives the slots of one weight: its entry in each list of a Keras 3 optimizer that parallels the weights."""
    count = len(getattr(optimizer, OWNERS))
    lists = (value for name, value in vars(optimizer).items() if name not in (OWNERS, ALL_SLOTS))
    entries = (value[position] for value in lists if isinstance(value, list) and len(value) == count)
    return [entry for entry in entries if isinstance(entry, keras.Variable)]


def build_optimizer(optimizer: keras.Optimizer, weights: list[keras.Variable]) -> None:
    with optimizer._distribution_strategy.scope():
        optimizer.build(weights)


def set_initial_epoch(model: keras.Model, epoch: int | None) -> None:
    require(model, "_initial_epoch")
    model._initial_epoch = epoch
