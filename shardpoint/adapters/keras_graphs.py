"""What a functional or sequential model's graph shows of where a layer's input comes from."""

import keras

from shardpoint.adapters.keras_objects import is_tf_keras
from shardpoint.format.graph import OWN_TABLE

# These hand on the values of their input, perhaps in another shape or dtype.
_PASSING = {"Reshape", "Flatten", "Identity", "Squeeze", "ExpandDims", "Cast", "GetItem", "Permute", "Transpose"}


def table_of(layer: object) -> keras.Variable | None:
    """Gives the weight of an embedding layer."""
    if isinstance(layer, keras.layers.Embedding):
        return getattr(layer, "_embeddings", None)
    if is_tf_keras(type(layer), "Embedding"):
        return getattr(layer, "embeddings", None)
    return getattr(layer, OWN_TABLE) if hasattr(type(layer), "embeddings") and hasattr(layer, OWN_TABLE) else None


def is_dense(layer: object) -> bool:
    return isinstance(layer, keras.layers.Dense) or is_tf_keras(type(layer), "Dense")


def feeders(layer: keras.Layer) -> list[object] | None:
    """Gives the layers or operations whose values it gets, or None if no graph has it or it gets a model's input."""
    found: list[object] = []
    for node in getattr(layer, "_inbound_nodes", ()):
        for tensor in keras.tree.flatten(node.input_tensors):
            source = tensor._keras_history[0]
            behind = feeders(source) if type(source).__name__ in _PASSING else [source]
            if behind is None or type(source).__name__ == "InputLayer":
                return None
            found += [getattr(one, "_lookup_layer", one) for one in behind]  # as TextVectorization has one
    return found or None


def is_inner(layer: keras.Layer) -> bool:
    """Tells whether its output goes on to a layer that has weights."""
    following = [getattr(node, "operation", None) or node.layer for node in getattr(layer, "_outbound_nodes", ())]
    return any(getattr(one, "weights", None) or is_inner(one) for one in following)
