"""What a functional or sequential model's graph shows of where a lookup layer's output goes."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import keras

from shardpoint.adapters.keras_objects import is_tf_keras
from shardpoint.format.graph import OWN_TABLE

# These hand on the values of their input, perhaps in another shape or dtype.
_PASSING = {"Reshape", "Flatten", "Identity", "Squeeze", "ExpandDims", "Cast", "GetItem", "Permute", "Transpose"}
_JOINING = {"Concatenate", "Stack"}
_ENCODING = {"CategoryEncoding", "OneHot", "MultiHot"}  # which turn ids into a column for each token
_MAKING_IDS = {"Hashing", "HashedCrossing", "Discretization"}
_LOOKING_UP = {"StringLookup", "IntegerLookup", "TextVectorization"}


def table_of(layer: object) -> keras.Variable | None:
    """Gives the weight of an embedding layer."""
    if isinstance(layer, keras.layers.Embedding):
        return getattr(layer, "_embeddings", None)
    if is_tf_keras(type(layer), "Embedding"):
        return getattr(layer, "embeddings", None)
    return getattr(layer, OWN_TABLE) if hasattr(type(layer), "embeddings") and hasattr(layer, OWN_TABLE) else None


def is_dense(layer: object) -> bool:
    return isinstance(layer, keras.layers.Dense) or is_tf_keras(type(layer), "Dense")


def is_stock(layer: object) -> bool:
    return type(layer).__module__.startswith(("keras.", "tf_keras."))


def is_placed(layer: object) -> bool:
    """Tells whether a graph has it."""
    return bool(getattr(layer, "_inbound_nodes", ()))


def unplaced_sizes(layer: Any) -> tuple[int | None, int | None]:
    """Gives the ids that a layer outside any graph makes by itself, and those that it encodes."""
    kind = "" if is_placed(layer) else type(layer).__name__
    made = getattr(layer, "num_bins", None) if kind in _MAKING_IDS else None
    return made, layer.num_tokens if kind == "CategoryEncoding" else None


class Use(NamedTuple):
    layer: Any  # the first on the way that has weights. None where the graph does not show it
    is_encoded: bool  # whether it gets a column for each token, and not ids
    is_direct: bool = False  # whether ids keep their values on the way, and columns their places


def uses(layer: Any, is_encoded: bool) -> list[Use]:
    """Follows the output of a lookup layer."""
    outputs = [one for node in getattr(layer, "_inbound_nodes", ()) for one in keras.tree.flatten(node.outputs)]
    return [use for one in outputs for use in _uses(one, is_encoded, True)] if outputs else [Use(None, is_encoded)]


def _uses(tensor: Any, is_encoded: bool, is_direct: bool) -> Iterator[Use]:
    nodes = tensor._keras_history[0]._outbound_nodes
    takers = [node for node in nodes if any(one is tensor for one in _inputs(node))]
    for node in takers:
        taker, outputs = _operation(node), keras.tree.flatten(node.outputs)
        kind = type(taker).__name__
        if getattr(taker, "weights", None):
            yield Use(taker, is_encoded, is_direct)
        elif is_encoded:
            for one in outputs:
                stays = kind in {*_PASSING, "Dropout"} and one.shape[-1:] == tensor.shape[-1:]
                yield from _uses(one, True, is_direct and stays)
        elif kind in _PASSING | _JOINING | _ENCODING | _MAKING_IDS:
            yield from _uses(outputs[0], kind in _ENCODING, is_direct and kind not in _MAKING_IDS)
        elif any(one.dtype != "bool" for one in outputs):  # A mask tells no tokens apart.
            yield Use(None, False)
    if not takers:
        yield Use(None, is_encoded)


def _inputs(node: Any) -> list[Any]:
    return list(getattr(node, "keras_inputs", None) or keras.tree.flatten(node.input_tensors))


def _operation(node: Any) -> Any:
    return getattr(node, "operation", None) or node.layer


def _feeders(layer: Any) -> list[str]:
    """Names the kinds of layers or operations whose values it gets."""
    sources = [one._keras_history[0] for node in getattr(layer, "_inbound_nodes", ()) for one in _inputs(node)]
    kinds = [(type(source).__name__, source) for source in sources]
    return [found for kind, source in kinds for found in (_feeders(source) if kind in _PASSING else [kind])]


def has_known_ids(layer: Any) -> bool:
    """Tells whether the graph shows the layers that make all of its ids."""
    return bool(kinds := _feeders(layer)) and set(kinds) <= _MAKING_IDS | _LOOKING_UP


def gets_computed_ids(layer: Any) -> bool:
    return not {"Add", "Subtract", "Lambda", "TFOpLambda"}.isdisjoint(_feeders(layer))


def is_fed_by_layers(layer: Any) -> bool:
    return bool(kinds := _feeders(layer)) and "InputLayer" not in kinds


def is_inner(layer: keras.Layer) -> bool:
    """Tells whether its output goes on to a layer that has weights."""
    following = map(_operation, getattr(layer, "_outbound_nodes", ()))
    return any(getattr(one, "weights", None) or is_inner(one) for one in following)
