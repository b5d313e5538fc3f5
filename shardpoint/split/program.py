"""A traced function as a flat list of ops, with nested calls written out and unused ops left out."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from shardpoint.adapters import graphs
from shardpoint.format.dtypes import Array
from shardpoint.split.lengths import Length, Number

LOOPS = ("While", "StatelessWhile")
BRANCHES = ("If", "StatelessIf")
PYTHON = ("PyFunc", "PyFuncStateless", "EagerPyFunc")
READS = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape", "LookupTableFindV2")
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_ALIASES = ("Identity", "IdentityN", "StopGradient", "PreventGradient", "Snapshot")
_INNER = {**dict.fromkeys(LOOPS, ("cond", "body")), **dict.fromkeys(BRANCHES, ("then_branch", "else_branch"))}


class NotKnownError(Exception):
    """A shape or an argument of an op is not known before the step runs."""


@dataclass(eq=False)
class Value:
    """Holds what is known of one tensor. For a list of tensors, `sizes` and `numbers` hold for each of its elements."""

    dtype: tf.DType
    static: tf.TensorShape
    node: "Node | None" = None
    sizes: tuple[Number, ...] | None = None
    numbers: Array | None = None  # the elements of a small tensor of integers, such as a shape
    summed_axes: tuple[bool | None, ...] | None = None  # if it lists axes: whether each axis is among them
    is_blank: bool = False  # it is a list that has no element yet
    is_data: bool = False  # it depends on the batch or on random numbers
    is_shared: bool = False  # it is the handle of something that the replicas of one worker have in common

    @property
    def is_list(self) -> bool:
        return bool(self.dtype == tf.variant)

    @property
    def is_number(self) -> bool:
        return bool(self.dtype.is_floating or self.dtype.is_integer or self.dtype.is_complex or self.dtype.is_bool)

    @property
    def shape(self) -> tuple[Length, ...]:
        if self.sizes is None or None in self.sizes:
            raise NotKnownError
        return tuple(size for size in self.sizes if size is not None)

    @property
    def rank(self) -> int:
        return len(self.shape)

    def elements(self) -> Array:
        if self.numbers is not None:
            return self.numbers
        if self.sizes is None or not all(isinstance(size, int) and size <= 64 for size in self.sizes) or self.rank > 2:
            raise NotKnownError
        return np.full([size for size in self.sizes if isinstance(size, int)], None, object)

    def integers(self) -> list[int]:
        found = list(self.elements().flat)
        if not all(isinstance(number, int) for number in found):
            raise NotKnownError
        return found


@dataclass(eq=False)
class Node:
    op: tf.Operation
    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list)
    inner: list["Program"] = field(default_factory=list)  # a loop's condition and body, or the two branches
    special: Any = None  # what replaces the op. See `tracing.Deferred`
    rule: Any = None  # how it can be split. See `layouts.Rule`
    flags: dict[str, bool] = field(default_factory=dict)  # the attributes that differ from the op's

    def __post_init__(self) -> None:
        self.type: str = self.op.type
        self.is_ordered: bool = graphs.is_stateful(self.op) or bool(self.special)

    def attr(self, name: str) -> Any:
        value = self.flags[name] if name in self.flags else self.op.get_attr(name)
        return value.decode() if isinstance(value, bytes) else value

    def with_inner(self) -> list["Node"]:
        return [self, *(one for program in self.inner for node in program.nodes for one in node.with_inner())]


@dataclass
class Program:
    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]

    def fingerprint(self) -> int:
        """Gives a number that depends on the inputs' shapes, the ops, the numeric constants and the seeds."""
        digest = hashlib.sha256(str([value.static for value in self.inputs if value.is_data]).encode())
        for node in (one for outer in self.nodes for one in outer.with_inner()):
            attrs = node.op.node_def.attr
            names = ["value"] if node.type == "Const" and node.outputs[0].is_number else ["seed", "seed2"]
            digest.update(node.type.encode())
            for name in (name for name in names if name in attrs and not node.special):
                digest.update(attrs[name].SerializeToString())
        return int.from_bytes(digest.digest()[:7])


def read(graph: tf.Graph, specials: Mapping[tf.Operation, object]) -> Program:
    inputs = [Value(one.dtype, one.shape) for one in graph.inputs]
    nodes: list[Node] = []
    outputs = _write_out(graph, inputs, specials, nodes)
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        has_effect = not node.outputs if node.special else node.is_ordered and node.type not in READS
        if has_effect or not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    _keep_summed_axes(kept, outputs)
    return Program(inputs, kept[::-1], outputs)


def _keep_summed_axes(nodes: Sequence[Node], outputs: Sequence[Value]) -> None:
    """A gradient sums over the axes that were broadcast, and reshapes the result. Keeping them makes its rank known."""
    others = {*outputs, *(value for node in nodes for value in node.inputs[node.type == "Reshape" :])}
    for node in (node for node in nodes if node.type == "Sum" and node.outputs[0] not in others):
        if (source := node.inputs[1].node) and source.type == "BroadcastGradientArgs":
            node.flags["keep_dims"], node.outputs[0].static = True, tf.TensorShape(None)


def _write_out(
    graph: tf.Graph, arguments: Sequence[Value], specials: Mapping[tf.Operation, object], nodes: list[Node]
) -> list[Value]:
    """Adds a function's ops to `nodes`, and gives its results."""
    made = {one.op: [value] for one, value in zip(graph.inputs, arguments, strict=True)}

    def value_of(tensor: tf.Tensor) -> Value:
        return outputs_of(tensor.op)[int(tensor.value_index)]

    def outputs_of(op: tf.Operation) -> list[Value]:  # taking a loop's gradient gives it inputs that are made later
        if op not in made:
            made[op] = add(op, list(map(value_of, op.inputs)))
        return made[op]

    def add(op: tf.Operation, inputs: list[Value]) -> list[Value]:
        if op.type in _CALLS and (called := graphs.functions_of(op, ["f"])):
            return _write_out(called[0], inputs, specials, nodes)
        if op.type in _ALIASES and op not in specials:
            for value, tensor in zip(inputs, op.outputs, strict=True):
                if value.node and value.static.is_compatible_with(tensor.shape):
                    value.static = value.static.merge_with(tensor.shape)
            return inputs
        inner = [read(one, {}) for one in graphs.functions_of(op, _INNER.get(op.type, ()))]
        nodes.append(node := Node(op, inputs, inner=inner, special=specials.get(op)))
        node.outputs = [Value(one.dtype, one.shape, node) for one in op.outputs if op.type not in _ALIASES]
        return node.outputs

    for op in graph.get_operations():
        if op.type != "NoOp":
            outputs_of(op)
    return list(map(value_of, graph.outputs))
