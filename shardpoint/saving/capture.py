"""Fixing the values of one worker's share at a step boundary. This is all that training waits for."""

import functools
import itertools
import logging
import math
import threading
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf
from crc32c import crc32c

from shardpoint.adapters import private
from shardpoint.adapters.handles import Reader
from shardpoint.errors import UsageError
from shardpoint.format.dtypes import DTYPES
from shardpoint.format.graph import ATTRIBUTES, SAVE_COUNTER, VARIABLE_VALUE, Graph, Node, escape, write_graph
from shardpoint.format.placement import PerReplica, Sharded
from shardpoint.format.values import Value
from shardpoint.group.rank import Rank
from shardpoint.objects import collector
from shardpoint.objects.resources import Hooked, Opaque, Variable
from shardpoint.objects.walk import ObjectGraph
from shardpoint.plan.arrangement import arrange
from shardpoint.plan.changes import LEAST_BYTES, ItemId
from shardpoint.plan.logs import Sums
from shardpoint.plan.reports import Outline
from shardpoint.plan.writes import Spec, plan_files

logger = logging.getLogger("shardpoint")

_COUNTER_KEY = f"{SAVE_COUNTER}{ATTRIBUTES}{VARIABLE_VALUE}"


@dataclass
class Capture:
    plan: "Plan"
    reads: dict[str, list[tf.Tensor]]  # by key: each part's tensor
    per_replica: dict[str, list[tf.Tensor]]
    own: dict[str, Value]
    compared: dict[str, list[tf.Tensor]]  # by key: of each part in turn, each replica's tensor
    logs: Callable[[], Sums]
    must_be_finite: Container[str] = ()  # keys
    has_let_go: threading.Event = field(default_factory=threading.Event)  # of its tensors

    def tensors(self) -> Iterator[tf.Tensor]:
        """Gives each read of a replica once. Where a key is compared, its primaries are among those reads."""
        return itertools.chain(*{**self.reads, **self.compared}.values(), *self.per_replica.values())


class Plan:
    """Holds what one worker stores of a set of objects. It holds for as long as they keep their structure."""

    @collector.paused()
    def __init__(self, live: ObjectGraph, rank: Rank) -> None:
        _refuse_by_kind(live)
        self.rank = rank
        self.variables: dict[str, Variable] = {}
        self._opaque: list[tuple[str, Opaque]] = []
        self._just_read: dict[str, Value] | None = {}  # serves the first capture, which follows at once
        names, details, updated = {}, {}, live.graph.updated_by_optimizers()
        self.frozen: set[str] = set()
        for number, resource in live.resources.items():
            node, prefix = live.graph.nodes[number], live.key_paths[number] + ATTRIBUTES
            if isinstance(resource, Variable):
                node.values, node.full_name = {VARIABLE_VALUE: prefix + VARIABLE_VALUE}, resource.name
                self.variables[prefix + VARIABLE_VALUE] = resource
                names[prefix + VARIABLE_VALUE] = live.label(number)
                if number not in updated and math.prod(resource.shape) * DTYPES[resource.dtype].itemsize > LEAST_BYTES:
                    self.frozen.add(prefix + VARIABLE_VALUE)
            else:
                endings = _read_opaque(live, number, resource)
                self._just_read.update({prefix + end: value for end, value in endings.items()})
                attributes = resource.attributes if isinstance(resource, Hooked) else endings
                node.values = {name: prefix + (name if name in endings else escape(name)) for name in attributes}
                names.update({prefix + end: live.label(number) + f" ({end})" * (len(endings) > 1) for end in endings})
                details.update({prefix + end: end for end in endings if len(endings) > 1})
                self._opaque.append((prefix, resource))
            if keras_name := live.keras_name(number):
                details[prefix + VARIABLE_VALUE] = keras_name
        self._adds_counter = SAVE_COUNTER not in live.graph.nodes[0].children
        names.update({_COUNTER_KEY: SAVE_COUNTER} if self._adds_counter else {})
        per_replica = {
            key: one.parts[0].replicas
            for key, one in self.variables.items()
            if isinstance(one.placement, PerReplica) and rank.layout.replicas > 1
        }
        self._specs = [
            Spec(key, one.dtype, one.shape, one.placement, key in self.frozen)
            for key, one in self.variables.items()
            if key not in per_replica
        ]
        sharded = [spec.key for spec in self._specs if isinstance(spec.placement, Sharded)]
        self.is_sharded = bool(sharded)
        self.ranks = (rank.number,) if rank.covers is None or sharded else (rank.number, rank.covers)
        files = {one: plan_files(self._specs, one, rank.layout.workers) for one in self.ranks}
        self.arrangement = functools.lru_cache(1)(functools.partial(arrange, files))  # for a set of steady items
        items = [item for planned in files.values() for file in planned for item in file]
        # Those that may be steady, with whether each is frozen.
        self.candidates = [
            (ItemId.of(item), item.key in self.frozen)
            for item in items
            if item.piece.size > LEAST_BYTES or (item.piece.size and item.key in self.frozen)
        ]
        self.learned = {item.key for item in items if self.variables[item.key].learns}
        self._primaries = Reader({item.key: [p.replicas[0] for p in self.variables[item.key].parts] for item in items})
        self._per_replica = Reader(per_replica)
        self.structure = crc32c(repr((self._specs, list(per_replica), list(names))).encode())
        graph = _with_counter(live.graph) if self._adds_counter else live.graph
        self.outline = None if rank.number else Outline(*write_graph(graph), names, sharded, details)

    @collector.paused()
    def capture(self, compare: bool, logs: Callable[[], Sums] = dict) -> Capture:
        """Reads local components only, so it runs no collective."""
        own, self._just_read = self._just_read, None
        if own is None:
            own = {prefix + end: value for prefix, resource in self._opaque for end, value in resource.read().items()}
        if self._adds_counter:
            own[_COUNTER_KEY] = Value("int64", np.array(1, np.int64))
        compared = self._alike.read() if compare and self.rank.layout.replicas > 1 else {}
        return Capture(self, self._primaries.read(), self._per_replica.read(), own, compared, logs)

    @functools.cached_property
    def _alike(self) -> Reader:
        keys = (spec.key for spec in self._specs if not isinstance(spec.placement, Sharded))
        return Reader({key: [one for part in self.variables[key].parts for one in part.replicas] for key in keys})


def _with_counter(graph: Graph) -> Graph:
    """Stock restore wants a save_counter. It becomes the last of TensorFlow's nodes, and the rest move up by one."""

    def moved(node: Node) -> Node:
        children = {name: child + (child >= graph.native) for name, child in node.children.items()}
        return Node(children, node.extra, node.values, node.slots, node.full_name)

    nodes = [moved(node) if node.children else node for node in graph.nodes]
    nodes[0] = moved(graph.nodes[0])
    nodes[0].children[SAVE_COUNTER] = graph.native
    nodes.insert(graph.native, Node(values={VARIABLE_VALUE: _COUNTER_KEY}, full_name=SAVE_COUNTER))
    return Graph(nodes, graph.native + 1)


def check_savable(live: ObjectGraph, rank: Rank) -> None:
    """Refuses now what a save would refuse after hours of training."""
    _refuse_by_kind(live)
    for number, resource in live.resources.items():
        if not isinstance(resource, Variable):
            _read_opaque(live, number, resource)
        elif isinstance(resource.placement, Sharded) and not DTYPES[resource.dtype].sliceable and not rank.number:
            logger.warning(
                "stock TensorFlow cannot read %s, as it reads no slices of %s", live.label(number), resource.dtype
            )


def _refuse_by_kind(live: ObjectGraph) -> None:
    for number, thing in enumerate(live.objects):
        if isinstance(thing, private.Trackable) and private.has_registered_saver(thing):
            raise UsageError(
                f"{live.label(number)} has a registered saver, which writes files of its own. Give it "
                "_serialize_to_tensors and _restore_from_tensors instead"
            )
    for number, variable in live.variables().items():
        if variable.dtype not in DTYPES:
            raise UsageError(f"{live.label(number)} has dtype {variable.dtype}, which no checkpoint can hold")
        if not variable.parts:
            raise UsageError(f"{live.label(number)} has no value, as Keras has not finished building it")


def _read_opaque(live: ObjectGraph, number: int, resource: Opaque) -> dict[str, Value]:
    try:
        return resource.read()
    except (tf.errors.OpError, TypeError, ValueError, NotImplementedError) as error:
        reason = getattr(error, "message", str(error)).rpartition("}} ")[2]
        raise UsageError(f"{live.label(number)} cannot be saved: {reason}") from error
