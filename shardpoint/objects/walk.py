"""The walk of a program's objects: first what TensorFlow would see, in its order, then what it would miss."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import keras
import tensorflow as tf

from shardpoint.adapters import keras_objects, keras_preprocessing, private
from shardpoint.errors import UsageError
from shardpoint.format.graph import OWNERS, Graph, Node, escape
from shardpoint.format.placement import MEAN, REPLICATED, PerReplica, Reduction, Sharded
from shardpoint.format.replicas import EXTRA
from shardpoint.objects import collector
from shardpoint.objects.resources import Hooked, Resource, StandIn, Variable, resource_of

_PLAIN = (dict, list, tuple)


@dataclass
class ObjectGraph:
    graph: Graph = field(default_factory=lambda: Graph([], 0))
    objects: list[Any] = field(default_factory=list)
    key_paths: list[str] = field(default_factory=list)  # how each node's keys begin
    numbers: dict[int, int] = field(default_factory=dict)  # by id()
    resources: dict[int, Resource] = field(default_factory=dict)

    @cached_property
    def paths(self) -> dict[int, str]:
        return self.graph.paths()

    def label(self, node: int, within: str = "") -> str:
        path = "/".join(filter(None, [within, self.paths[node]])) or "the root"
        return f"{path} ({name})" if (name := self.keras_name(node)) else path

    def keras_name(self, node: int) -> str:
        if isinstance(self.objects[node], StandIn) and isinstance(copy := self.resources.get(node), Variable):
            return copy.name
        return str(self.objects[node].path) if isinstance(self.objects[node], keras.Variable) else ""

    def variables(self) -> dict[int, Variable]:
        return {node: resource for node, resource in self.resources.items() if isinstance(resource, Variable)}

    def add(self, thing: object, key_path: str) -> int:
        number = self.numbers.setdefault(id(thing), len(self.objects))
        if number == len(self.objects):
            self.objects.append(thing)
            self.key_paths.append(key_path)
            self.graph.nodes.append(Node())
        return number


def walk(root: object) -> ObjectGraph:
    """`root` is what a user hands over: a trackable, a tf.train.Checkpoint, or a dict of them."""
    if isinstance(root, tf.train.Checkpoint):
        return walk_from(*private.checkpoint_root(root))
    if isinstance(root, Mapping) and not isinstance(root, private.Trackable):
        return walk_from(dict(sorted(_named(root, "").items())), {})
    _require_state(root, "the root")
    return walk_from(root, {"root": root})  # the edge that tf.train.Checkpoint(root) adds


@collector.paused()
def walk_from(start: object, attached: dict[str, object]) -> ObjectGraph:
    live = ObjectGraph()
    live.add(start, "")
    nodes = live.graph.nodes

    def link(parent: int, name: str, child: object, prefix: str) -> None:
        path = live.key_paths[parent].removeprefix(prefix)
        nodes[parent].children[name] = live.add(
            child, f"{prefix}{path}/{escape(name)}" if parent else prefix + escape(name)
        )

    for number, thing in enumerate(live.objects):  # the list grows as it is walked
        children = _native_children(thing, live.key_paths[number])
        for name, child in ({**children, **attached} if number == 0 else children).items():
            link(number, name, child, "")
    _add_slots(live)
    live.graph.native = len(nodes)
    for number, thing in enumerate(live.objects):
        if isinstance(thing, _PLAIN) and not isinstance(thing, private.Trackable):
            children = keras_objects.container_children(thing)
        else:
            hidden = number >= live.graph.native and isinstance(thing, private.Trackable)
            children = {
                **keras_objects.extra_children(thing),
                **keras_preprocessing.learned_children(thing),
                **(keras_objects.tracked_children(thing) if hidden else {}),
            }
        for name, child in children.items():
            seen = nodes[number].children.get(name)
            if seen is None or (live.objects[seen] is not child and keras_objects.is_tracked_copy(child)):
                name += "" if seen is None else "~"  # TensorFlow holds the container as it was when it was assigned
                nodes[number].extra.add(name)
                link(number, name, child, EXTRA)
        resource = resource_of(thing)
        if resource is not None:
            live.resources[number] = resource
    _add_tf_keras_owners(live)
    _assign_placements(live)
    return live


def _native_children(thing: object, path: str) -> dict[str, object]:
    if isinstance(thing, private.Trackable):
        try:
            return keras_objects.tracked_children(thing)
        except ValueError as error:  # a list that was changed in place, or a dict with keys that are no strings
            raise UsageError(
                f"{path or 'the root'} cannot be saved: {str(error).partition(chr(10))[0][:400]}"
            ) from error
    if not isinstance(thing, _PLAIN):
        return {}
    return {
        name: child for name, child in _named(thing, path).items() if not isinstance(child, keras_objects.UNTRACKABLE)
    }


def _named(container: Any, path: str) -> dict[str, object]:
    """Gives the children of a list, tuple or dict that the user hands over directly. All must be state."""
    if isinstance(container, Mapping) and not all(isinstance(key, str) for key in container):
        raise UsageError(f"the keys of {path or 'the root'} must be strings")
    children = dict(keras_objects.items(container))
    for name, child in children.items():
        _require_state(child, f"{path}/{name}".lstrip("/"))
    if hasattr(container, "_fields"):
        return {**dict(zip(container._fields, container, strict=True)), **children}
    return children


def _require_state(thing: object, path: str) -> None:
    if not isinstance(thing, (private.Trackable, *keras_objects.UNTRACKABLE, *_PLAIN)):
        raise UsageError(
            f"{path} is a plain {type(thing).__name__}, which cannot be restored in place. Put Python values in a "
            "shardpoint.State, and arrays in a tf.Variable"
        )


def _add_slots(live: ObjectGraph) -> None:
    """Adds the slots of the older optimizers, which keep theirs by weight and name."""
    things = list(live.objects)
    for number, optimizer in enumerate(things):
        for name in optimizer.get_slot_names() if hasattr(type(optimizer), "get_slot_names") else ():
            for owner, weight in enumerate(things):
                try:
                    slot = optimizer.get_slot(weight, name)
                except (AttributeError, KeyError):
                    continue
                if slot is not None:
                    path = f"{live.key_paths[owner]}/.OPTIMIZER_SLOT/{live.key_paths[number]}/{escape(name)}"
                    live.graph.nodes[number].slots[owner, name] = live.add(slot, path)


def _add_tf_keras_owners(live: ObjectGraph) -> None:
    for number, node in list(enumerate(live.graph.nodes)):
        if node.is_optimizer and OWNERS not in node.children:
            optimizer = private.unwrapped(live.objects[number])
            owners = keras_objects.tf_keras_owners(optimizer, (live.objects[weight] for weight in live.resources))
            node.extra.add(OWNERS)
            node.children[OWNERS] = listed = live.add(owners, "")
            live.graph.nodes[listed].children = {
                str(place): live.numbers[id(weight)] for place, weight in owners.items()
            }


def _assign_placements(live: ObjectGraph) -> None:
    """What a variable is for shows in what holds it."""
    graph, variables = live.graph, live.variables()
    optimizers = [number for number, node in enumerate(graph.nodes) if node.is_optimizer or node.slots]
    for slot in graph.below(optimizers) & variables.keys():
        if variables[slot].placement == MEAN:
            variables[slot].placement = REPLICATED
    for node in graph.updated_by_optimizers() & variables.keys():  # a GAN freezes some between their updates
        variables[node].learns = True
    for number in optimizers:
        for position, owner in graph.owners(number).items():
            table = variables.get(owner)
            if table and isinstance(table.placement, Sharded):
                for slot in (
                    live.numbers[id(slot)] for slot in keras_objects.slots_of(live.objects[number], int(position))
                ):
                    live.resources[slot] = variables[slot].as_box(table.placement, table.parts[0].slice)
    for node in graph.below(n for n, thing in enumerate(live.objects) if keras_preprocessing.is_cache(thing)):
        if isinstance(cache := live.resources.get(node), Hooked):
            cache.is_portable = True
    for thing in live.objects:
        if isinstance(thing, keras.random.SeedGenerator):
            variables[live.numbers[id(thing.state)]].placement = PerReplica(Reduction.SEED)
        elif isinstance(thing, tf.random.Generator):
            variables[live.numbers[id(private.generator_state(thing))]].placement = PerReplica(Reduction.GENERATOR)
