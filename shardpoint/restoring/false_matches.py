"""Matches that fit by shape and dtype, and would still give a wrong model."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from shardpoint.adapters import keras_graphs, keras_objects, keras_preprocessing
from shardpoint.adapters.handles import read_replica
from shardpoint.adapters.keras_preprocessing import Bins, Vocabulary, are_alike
from shardpoint.format.graph import VARIABLE_VALUE, Graph
from shardpoint.format.manifest import Catalog
from shardpoint.format.values import Value, encode
from shardpoint.objects.resources import Variable
from shardpoint.objects.walk import ObjectGraph
from shardpoint.restoring.loading import Loader, LoadTask

logger = logging.getLogger("shardpoint")

Tasks = Mapping[int, tuple[int, LoadTask]]  # by live node, with the stored one
Label = Callable[[int], str]
# For each child of the stored root: the nodes below it, and those among them that lie in a layer of each name.
StoredNames = list[tuple[set[int], dict[str, set[int]]]]


def _given(names: set[str]) -> set[str]:
    """Leaves out Keras's own names, which are a class's name in snake case, and perhaps a number."""
    kinds = [keras.layers.Layer, tf.Module] if names else []  # tf-keras's layers are modules
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    automatic = {re.sub(r"[\W_]", "", kind.__name__).lower() for kind in kinds}
    return {name for name in names if re.sub(r"_\d+$", "", name).replace("_", "") not in automatic}


def _stored_scopes(graph: Graph, node: int, catalog: Catalog) -> list[str]:
    """A weight's Keras path has the names of the layers that it was built in."""
    path = catalog.detail(graph.nodes[node].values.get(VARIABLE_VALUE, "")) or graph.nodes[node].full_name
    return path.split("/")[:-1]


def names_in(graph: Graph, catalog: Catalog) -> StoredNames:
    found: StoredNames = []
    tops = [graph.below([child]) for child in graph.nodes[0].children.values()]
    for held in tops or [set(range(len(graph.nodes)))]:  # an export has only its tensors
        found.append((held, defaultdict(set)))
        for node in (node for node in held if graph.nodes[node].values):
            for name in _stored_scopes(graph, node, catalog):
                found[-1][1][name].add(node)
    return found


def swapped_layers(
    live: ObjectGraph, tasks: Tasks, stored_names: Callable[[], StoredNames], label: Label
) -> Iterator[str]:
    """Layers in a list match by position. If the checkpoint knows a layer's name, it must know it for these weights."""
    layers = defaultdict(list)
    for node, thing in enumerate(live.objects):
        if keras_objects.is_layer(thing):
            layers[thing.name].append(node)
    variables = live.variables()
    partners = {stored: node for node, (stored, _) in tasks.items() if node in variables}
    scopes = {stored: variables[node].name.split("/")[:-1] for stored, node in partners.items()}
    is_weight = isinstance(live.objects[0], keras.Variable)  # that has just been made, in a layer that is not at hand
    names = _given({name for own in scopes.values() for name in own} if is_weight else set(layers))
    if not names:
        return
    by_name: dict[str, set[int]] = defaultdict(set)
    for held, named in stored_names():
        for name in names & named.keys() if not held.isdisjoint(partners) else ():
            by_name[name] |= named[name]
    for name, stored_nodes in by_name.items():
        own = live.graph.below(layers[name])
        strays = [one for one in stored_nodes & partners.keys() if partners[one] not in own and name not in scopes[one]]
        paired = [one for one in partners if name in scopes[one]]
        for stored in strays[:1] or (paired[:1] if stored_nodes.isdisjoint(paired) else []):
            yield (
                f"{label(partners[stored])} would get the weights of another layer, as the stored layer named {name} "
                "is in another place. Make the layers in their stored order"
            )


def newly_tied(
    pairs: list[tuple[int, int]], tasks: Tasks, graph: Graph, catalog: Catalog, label: Label
) -> Iterator[str]:

    def content(key: str) -> Any:
        return [(piece.slice, piece.crc) for piece in catalog.index.tensors[key].stored]

    for stored, node in pairs:
        key = graph.nodes[stored].values.get(VARIABLE_VALUE)
        if key and node in tasks and tasks[node][0] != stored and isinstance(tasks[node][1].resource, Variable):
            first = tasks[node][1].key
            if content(key) != content(first):
                yield (
                    f"{label(node)} is one variable, where the checkpoint has two: {catalog.name(first)} and "
                    f"{catalog.name(key)}. Untie them, or choose one with a warm start's include"
                )


def stale_preprocessing(live: ObjectGraph, tasks: Tasks, loader: Loader, label: Label) -> Iterator[str]:
    """Objects to layers whose stored state differs from what a traced function computes with."""
    changed = []
    for node, thing in enumerate(live.objects):
        if isinstance(thing, Vocabulary | Bins) and node in tasks:
            stored, now = loader.peek(tasks[node][1]), thing.read()
            if not next(iter(stored.values())).array.size or are_alike(stored, now):
                continue
            if not (isinstance(thing, Vocabulary) and thing.is_given):
                changed.append((node, thing))
            elif not np.array_equal(tokens := stored["tokens"].array, now["tokens"].array[: len(tokens)]):
                yield (
                    f"{label(node)} has other tokens than the stored one, or has them in another order, so they would "
                    "get each other's weights. Give it the stored vocabulary, which new tokens may follow. Or have the "
                    "rows follow their tokens, with grow=True in shardpoint.restore or init_from.grow in a config"
                )
        elif keras_preprocessing.derives_constants(type(thing)) and _would_change(thing, live, tasks, loader):
            changed.append((node, thing))
    if not changed:
        return
    functions = keras_preprocessing.traced_functions([one for one in live.objects if isinstance(one, keras.Model)])
    for node, thing in changed:
        if isinstance(thing, Vocabulary):
            is_baked_in = thing.is_baked_in(functions)
        else:
            is_baked_in = keras_preprocessing.is_called_in(getattr(thing, "layer", thing), functions)
        if is_baked_in:
            yield (
                f"{label(node)} differs from what is stored, and a tf.data pipeline or a tf.function would go on with "
                "its present values. Make those after the restore; in a run, pass the layer to run.track first"
            )
        elif not (isinstance(thing, Vocabulary | Bins) and next(iter(thing.read().values())).array.size):
            continue
        elif keras_preprocessing.has_converted_data(thing.layer, live.objects):
            yield (
                f"{label(node)} differs from what is stored, and the layer has converted data with it, whose numbers "
                "would then mean other tokens. Convert after the restore; in a run, pass the layer to run.track first"
            )
        else:
            logger.warning(
                "the stored %s replaces the one that the program has adapted. Data that the layer has already "
                "converted must be converted again", label(node),
            )  # fmt: skip


def exported_tokens(catalog: Catalog, path: str, vocabulary: Vocabulary) -> int | None:
    """Gives how many tokens an export had, if this vocabulary begins with them. It gives 0 if they are other ones.

    Under a path that the export does not have, it may be any of the export's vocabularies.
    """
    noted = catalog.safetensors.vocabularies if catalog.safetensors else {}
    dtype, tokens = vocabulary.read()["tokens"]
    known = [
        (count, crc) for count, crc in ([noted[path]] if path in noted else noted.values()) if count and len(tokens)
    ]
    if fitting := [count for count, crc in known if encode(Value(dtype, tokens[:count])).crc == crc]:
        return max(fitting)
    return 0 if any(path in noted or count == len(tokens) for count, _ in known) else None


def other_tokens_than_exported(live: ObjectGraph, tasks: Tasks, catalog: Catalog, label: Label) -> Iterator[str]:
    """They do no harm if no table is restored, and no other weight with room for them."""
    tables = {id(keras_graphs.table_of(thing)) for thing in live.objects}
    has_table = any(id(live.objects[node]) in tables for node in tasks)
    lengths = {length for node, one in live.variables().items() if node in tasks for length in one.shape}
    for node, thing in enumerate(live.objects):
        if not isinstance(thing, Vocabulary) or exported_tokens(catalog, live.paths[node], thing) != 0:
            continue
        if has_table or any(length >= len(thing.read()["tokens"].array) for length in lengths):
            yield (
                f"{label(node)} has other tokens than the exported model had, or has them in another order. Give it "
                "that vocabulary, which new tokens may follow. Or restore from the checkpoint, which has the tokens"
            )


def _would_change(layer: keras.Layer, live: ObjectGraph, tasks: Tasks, loader: Loader) -> bool:
    nodes = (live.numbers.get(id(getattr(layer, name, None)), -1) for name in ("adapt_mean", "adapt_variance"))
    for task in (tasks[node][1] for node in nodes if node in tasks):
        if isinstance(variable := task.resource, Variable) and variable.parts:
            now = Value(variable.dtype, np.asarray(read_replica(variable.parts[0].replicas[0])))
            if not are_alike(loader.peek(task), {"": now}):
                return True
    return False
