"""The object graph as plain data, and its two stored halves: TensorFlow's message and our extension of it."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from google.protobuf.message import DecodeError

from shardpoint.errors import DamagedError
from shardpoint.format import protos
from shardpoint.format.manifest import Extension
from shardpoint.format.names import unique

ATTRIBUTES = "/.ATTRIBUTES/"
VARIABLE_VALUE = "VARIABLE_VALUE"
SAVE_COUNTER = "save_counter"
OWNERS = "_trainable_variables"  # a Keras optimizer's list of the weights that its slots belong to
ALL_SLOTS = "_variables"  # a Keras optimizer's list of all its own variables
OWN_STATE = "_shardpoint"  # the root's edge to what a run keeps beside the program's objects
OWN_TABLE, KERAS_TABLE = "table", "_embeddings"  # the weight of a ShardedEmbedding, and of Keras's Embedding
UNBUILT = ".unbuilt"  # an edge that marks a Keras object which had not made its variables yet


@dataclass(slots=True)
class Node:
    children: dict[str, int] = field(default_factory=dict)
    extra: set[str] = field(default_factory=set)  # the children that TensorFlow does not see
    values: dict[str, str] = field(default_factory=dict)  # attribute to key
    slots: dict[tuple[int, str], int] = field(default_factory=dict)  # of an older optimizer, by owner and name
    full_name: str = ""

    @property
    def is_optimizer(self) -> bool:
        """Tells whether it is one of Keras's, whose slots go by position."""
        return "_iterations" in self.children and ALL_SLOTS in self.children

    @property
    def is_metric(self) -> bool:
        """Tells whether it is one of Keras 3's."""
        return self.children.keys() == {"variables", "metrics"}

    def links(self) -> Iterator[tuple[str, int]]:
        optimizer = self.is_optimizer
        return (link for link in self.children.items() if not (optimizer and link[0] == OWNERS))


@dataclass
class Graph:
    nodes: list[Node]
    native: int  # the first so many nodes are the ones that TensorFlow sees

    def owners(self, node: int) -> dict[str, int]:
        listed = self.nodes[node].children.get(OWNERS) if self.nodes[node].is_optimizer else None
        return {} if listed is None else self.nodes[listed].children

    def below(self, roots: Iterable[int]) -> set[int]:
        """Gives these nodes and all that they hold."""
        found = set(roots)
        queue = deque(found)
        while queue:
            node = self.nodes[queue.popleft()]
            fresh = {*(child for _, child in node.links()), *node.slots.values()} - found
            found |= fresh
            queue.extend(fresh)
        return found

    def below_optimizers(self) -> set[int]:
        return self.below(number for number, node in enumerate(self.nodes) if node.is_optimizer)

    def updated_by_optimizers(self) -> set[int]:
        """Gives the weights that optimizers of any age have, and their slots."""
        optimizers = [number for number, node in enumerate(self.nodes) if node.is_optimizer or node.slots]
        owners = [owner for number in optimizers for owner, _ in self.nodes[number].slots]
        return self.below(
            [*optimizers, *owners, *(one for number in optimizers for one in self.owners(number).values())]
        )

    def own_state(self) -> set[int]:
        """Gives the nodes that only the run holds, and none of the program's objects."""
        children = self.nodes[0].children
        if OWN_STATE not in children:
            return set()
        return self.below([children[OWN_STATE]]) - self.below(c for name, c in children.items() if name != OWN_STATE)

    def seen_by_tensorflow(self) -> set[int]:
        """Gives the nodes that it reaches other than through an optimizer's list of weights."""
        native = [
            Node({n: c for n, c in node.children.items() if n not in node.extra}, slots=node.slots)
            for node in self.nodes
        ]
        return Graph(native, self.native).below([0])

    def paths(self) -> dict[int, str]:
        """Gives the path that people know each node by: the shortest, and through a model before an optimizer.

        No two nodes get the same one, even where a dict's key has a slash in it.
        """
        paths = {0: ""}
        queue: deque[int] = deque([0])
        optimizers: deque[int] = deque()
        lists: deque[int] = deque()
        while source := queue or optimizers or lists:
            number = source.popleft()
            node = self.nodes[number]
            for name, child in sorted(node.children.items(), key=lambda link: link[0].startswith("_")):
                if child not in paths:
                    paths[child] = f"{paths[number]}/{name}" if number else name
                    if name == OWN_STATE or (node.is_optimizer and name in (OWNERS, ALL_SLOTS)):
                        lists.append(child)  # last, so that a slot is called _momentums/0
                    else:
                        (optimizers if self.nodes[child].is_optimizer else queue).append(child)
        for number, node in enumerate(self.nodes):
            for (owner, name), slot in node.slots.items():
                paths.setdefault(slot, f"{paths.get(number)}/{name}/{paths.get(owner)}")
        return unique(paths)


def escape(name: str) -> str:
    return name.replace(".", "..").replace("/", ".S")


def write_graph(graph: Graph) -> tuple[bytes, Extension]:
    message = protos.ObjectGraph()
    edges, values = [], []
    for number, node in enumerate(graph.nodes):
        if number >= graph.native:
            edges += [(number, name, child) for name, child in node.children.items()]
            values += [(number, name, key) for name, key in node.values.items()]
            continue
        stored = message.nodes.add()
        for name, child in node.children.items():
            if name in node.extra:
                edges.append((number, name, child))
            else:
                stored.children.add(node_id=child, local_name=name)
        for name, key in node.values.items():
            stored.attributes.add(name=name, full_name=node.full_name, checkpoint_key=key)
        for (owner, name), slot in node.slots.items():
            stored.slot_variables.add(original=owner, name=name, node_id=slot)
    return message.SerializeToString(), Extension(edges=edges, values=values)


def read_graph(data: bytes, extension: Extension) -> Graph:
    try:
        message = protos.ObjectGraph.FromString(data)
    except DecodeError as error:
        raise DamagedError("its object graph is malformed") from error
    nodes = [
        Node(
            children={child.local_name: child.node_id for child in stored.children},
            values={attribute.name: attribute.checkpoint_key for attribute in stored.attributes},
            slots={(slot.original, slot.name): slot.node_id for slot in stored.slot_variables},
            full_name=stored.attributes[0].full_name if stored.attributes else "",
        )
        for stored in message.nodes
    ]
    native = len(nodes)
    nodes += [Node() for _ in {child for _, _, child in extension.edges if child >= native}]
    named = [
        *(n for parent, _, child in extension.edges for n in (parent, child)),
        *(n for n, _, _ in extension.values),
    ]
    for node in nodes:
        named += [*node.children.values(), *node.slots.values(), *(owner for owner, _ in node.slots)]
    if not nodes or not all(0 <= number < len(nodes) for number in named):
        raise DamagedError("its object graph refers to nodes that it does not have")
    for parent, name, child in extension.edges:
        nodes[parent].children[name] = child
        nodes[parent].extra.add(name)
    for number, name, key in extension.values:
        nodes[number].values[name] = key
    return Graph(nodes, native)
