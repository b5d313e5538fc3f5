"""What Keras's preprocessing layers learn, and keep outside variables or derive from them."""

import gc
import re
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.types.core import ConcreteFunction

from shardpoint.adapters.keras_objects import Children, is_tf_keras, is_unborn, per_class
from shardpoint.adapters.patches import Function, Patch, Scope, around_each
from shardpoint.format.dtypes import Array
from shardpoint.format.values import Value, of_bytes

_KERAS_STEPS = ("one_step_on_data", "multi_step_on_")
_last_read: weakref.WeakKeyDictionary[Any, dict[str, Value]] = weakref.WeakKeyDictionary()  # by table
_replaced_tables: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()  # by layer
# By their owner: traces that may be dropped at any time, as it then makes them again.
retracing: weakref.WeakKeyDictionary[object, dict[str, Any]] = weakref.WeakKeyDictionary()


@per_class
def derives_constants(kind: type) -> bool:
    """Normalization computes with constants that it derives from its variables."""
    return issubclass(kind, keras.layers.Normalization) or is_tf_keras(kind, "Normalization")


def derive_constants(layer: keras.Layer) -> None:
    if layer.built and not any(map(is_unborn, layer.weights)):
        layer.finalize_state()


@per_class
def _kind_of_learner(kind: type) -> str | None:
    names = {parent.__name__ for parent in kind.__mro__ if "keras" in parent.__module__}
    return next((name for name in ("IndexLookup", "Discretization") if name in names), None)


def is_cache(thing: object) -> bool:
    """keras-hub's tokenizers remember how they split the words that they have seen. Any worker's memory will do."""
    return type(thing).__name__ == "BytePairTokenizerCache"


def learned_children(thing: Any) -> Children:
    kind = _kind_of_learner(type(thing))
    if kind == "IndexLookup":
        return {"vocabulary": Vocabulary(thing)}
    return {"bins": Bins(thing)} if kind and thing.num_bins is not None else {}


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """Holds the tokens of a lookup layer. They lie in a static table, which no checkpoint of TensorFlow's holds."""

    layer: keras.Layer

    @property
    def is_given(self) -> bool:
        """Tells whether the program gave it, as opposed to `adapt`."""
        return bool(self.layer._has_input_vocabulary)

    def read(self) -> dict[str, Value]:
        table = self.layer.lookup_table
        if table not in _last_read:
            _last_read[table] = self._read()
        return _last_read[table]

    def _read(self) -> dict[str, Value]:
        tokens = self.layer.get_vocabulary() if self.layer.lookup_table.size() else []
        if tf.as_dtype(self.layer.vocabulary_dtype) == tf.string:
            encoded = [str(token).encode(self.layer.encoding, "surrogateescape") for token in tokens]
            found = {"tokens": Value("string", of_bytes(encoded, (len(tokens),)))}
        else:
            found = {"tokens": Value("int64", np.array(tokens, np.int64))}
        if self.layer.output_mode == "tf_idf":
            weights: Any = np.array(self.layer.idf_weights_const)[: len(tokens)] if tokens else []
            found["idf"] = Value("float32", np.array(weights, np.float32))
        return found

    def write(self, values: dict[str, Value]) -> None:
        tokens = values["tokens"].array.tolist()
        if values["tokens"].dtype == "string":
            tokens = [token.decode(self.layer.encoding, "surrogateescape") for token in tokens]
        if not tokens or self.is_given or are_alike(values, self.read()):
            return
        replaced = _replaced_tables.setdefault(self.layer, [])
        replaced.append(self.layer.lookup_table)
        self.layer._frozen_vocab_size = None
        self.layer.set_vocabulary(tokens, **({"idf_weights": values["idf"].array} if "idf" in values else {}))
        for table in replaced:  # a function that was traced before, such as a dataset's map, holds on to its table
            with tf.device(table.resource_handle.device):
                tf.raw_ops.DestroyResourceOp(resource=table.resource_handle)
                keys, numbers = self.layer.lookup_table.export()
                tf.raw_ops.LookupTableImportV2(table_handle=table._create_resource(), keys=keys, values=numbers)

    def is_baked_in(self, functions: list[ConcreteFunction]) -> bool:
        """In any mode but "int", a traced function has the number of tokens and their weights as constants."""
        handle = self.layer.lookup_table.resource_handle
        captured = (tensor for function in functions for tensor in function.graph.external_captures)
        return self.layer.output_mode != "int" and any(tensor is handle for tensor in captured)


@dataclass(frozen=True, eq=False)
class Bins:
    """Holds the boundaries that `adapt` gave a Discretization layer."""

    layer: keras.Layer

    def read(self) -> dict[str, Value]:
        return {"boundaries": Value("float64", np.array(list(self.layer.bin_boundaries or ()), np.float64))}

    def write(self, values: dict[str, Value]) -> None:
        if values["boundaries"].array.size:
            self.layer.bin_boundaries = values["boundaries"].array.tolist()


def are_alike(these: dict[str, Value], those: dict[str, Value]) -> bool:
    def alike(a: Array, b: Array) -> bool:
        is_real = a.dtype.kind == "f"
        return a.shape == b.shape and bool(np.allclose(a, b, atol=0) if is_real else np.array_equal(a, b))

    return these.keys() == those.keys() and all(alike(these[name].array, those[name].array) for name in these)


def traced_functions(models: list[keras.Model]) -> list[ConcreteFunction]:
    """Gives all that exist in this process, once these models have dropped their own, which Keras traces again."""
    for model in models:
        model.train_function = model.test_function = model.predict_function = None
    for traces in retracing.values():
        traces.clear()
    gc.unfreeze()  # a standby has frozen what its imports made, which hides it from the collector's list
    gc.collect()
    functions = (thing for thing in gc.get_objects() if type(thing).__name__ == "ConcreteFunction")
    return [one for one in functions if not one.graph.name.startswith(_KERAS_STEPS)]  # caches may outlive the drop


def is_called_in(layer: keras.Layer, functions: list[ConcreteFunction]) -> bool:
    scope = re.compile(rf"(^|/){re.escape(layer.name)}(_\d+)?/")
    return any(scope.search(op.name) for function in functions for op in function.graph.get_operations())


_have_converted = weakref.WeakSet[keras.Layer]()


def noting_conversions() -> Scope:
    """Within the block it notes each lookup or Discretization layer that is called on real data."""

    def call(stock: Function, layer: keras.Layer, *args: object, **kwargs: object) -> object:
        if tf.executing_eagerly():
            _have_converted.add(layer)
        return stock(layer, *args, **kwargs)

    return around_each({Patch.LOOK_UP: call, Patch.DISCRETIZE: call})


def has_converted_data(layer: keras.Layer, objects: Iterable[object]) -> bool:
    """A model's own layer does not count, as a program may call a model only to build it."""
    in_models = (one for model in objects if isinstance(model, keras.Model) for one in model._flatten_layers())
    return layer in _have_converted and not any(one is layer for one in in_models)
