"""How a tensor of the whole batch's step lies on the replicas, and the ways in which one op can run on them."""

import enum
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from shardpoint.split import lengths
from shardpoint.split.lengths import Length, Number
from shardpoint.split.program import Node


class Kind(enum.Enum):
    WHOLE = enum.auto()  # each replica has all of it
    PARTIAL = enum.auto()  # it is the sum of what the replicas have
    PRIVATE = enum.auto()  # it means something only to the replica that made it, as cuDNN's scratch memory does
    ANY = enum.auto()  # an op that reads only the shape takes it as it is


WHOLE, PARTIAL, PRIVATE, ANY = Kind


@dataclass(frozen=True)
class Split:
    """Each replica has its own examples along one axis.

    The axis runs through `count` examples, `repeats` times over. Each example takes the same number of places.
    """

    axis: int
    count: Length
    repeats: int = 1

    def fits(self, length: Number) -> bool:
        return bool(lengths.over(length, lengths.times(self.count, self.repeats)))


Layout = Kind | Split
Make = Callable[[Any, Node, list[tf.Tensor]], Sequence[tf.Tensor]]  # takes an `emit.Replica` first


class Way(NamedTuple):
    """Says that an op gives its outputs in these layouts, if each replica runs it on inputs in those."""

    inputs: Sequence[Layout]
    outputs: Sequence[Layout]
    shapes: Mapping[int, Split] = {}  # the inputs that are shapes, of which one length becomes the replica's own
    make: Make | None = None  # what a replica runs, if not the op itself
    needs_peers: bool = False


def whole_way(node: Node) -> Way:
    return Way([WHOLE] * len(node.inputs), [WHOLE] * len(node.outputs))


class Rule(Protocol):
    def sizes(self) -> Sequence[Sequence[Number] | None]:
        """Gives the shape of each output."""

    def from_input(self, place: int, split: Split) -> Way | None:
        """Gives the way that takes one of the inputs split so."""

    def from_output(self, place: int, split: Split) -> Way | None:
        """Gives the way that makes one of the outputs split so."""


Axes = Sequence[Hashable]  # a label for each axis, or None


@dataclass
class Labels:
    """Describes an op as an einsum does: axes with the same label run through the same things.

    The op can be split along any label that is not fixed. An output that lacks the label is a sum over it.
    """

    node: Node
    inputs: Mapping[int, Axes]
    outputs: Sequence[Axes | Kind]
    fixed: Collection[Hashable] = ()
    shapes: Mapping[int, Axes] = field(default_factory=dict)
    known: Sequence[Number] = ()  # the first output's shape, where the labels do not give it
    adapt: Callable[[Way, Split], Way | None] = lambda way, _: way

    def sizes(self) -> list[list[Number] | None]:
        found: dict[Hashable, Number] = {}
        values = self.node.inputs
        given = [(axes, values[place].sizes or ()) for place, axes in self.inputs.items()]
        given += [
            (axes, tuple(told.flat)) for n, axes in self.shapes.items() if (told := values[n].numbers) is not None
        ]
        for label, size in (pair for axes, sizes in given for pair in zip(axes, sizes, strict=False)):
            if label is not None and size != -1 and (found.get(label) is None or lengths.grows_with_batch(size)):
                found[label] = size
        shapes = [None if isinstance(axes, Kind) else list(map(found.get, axes)) for axes in self.outputs]
        if self.known and shapes[0]:
            shapes[0] = [size if told is None else told for told, size in zip(self.known, shapes[0], strict=True)]
        return shapes

    def from_input(self, place: int, split: Split) -> Way | None:
        return self._way(self.inputs.get(place, ()), split)

    def from_output(self, place: int, split: Split) -> Way | None:
        axes = self.outputs[place]
        return None if isinstance(axes, Kind) else self._way(axes, split)

    def _way(self, axes: Axes, split: Split) -> Way | None:
        label = axes[split.axis] if split.axis < len(axes) else None
        if label is None or label in self.fixed:
            return None

        def layout(axes: Axes | Kind, otherwise: Layout) -> Layout:
            if isinstance(axes, Kind):
                return axes
            return replace(split, axis=axes.index(label)) if label in axes else otherwise

        inputs = [layout(self.inputs.get(place, ()), WHOLE) for place in range(len(self.node.inputs))]
        shapes = {place: found for place, one in self.shapes.items() if isinstance(found := layout(one, WHOLE), Split)}
        return self.adapt(Way(inputs, [layout(axes, PARTIAL) for axes in self.outputs], shapes), split)


@dataclass
class Rearrangement:
    """Describes an op that moves the elements of its first input, so that the examples lie along another axis."""

    node: Node
    shape: Sequence[Number]
    forward: Callable[[Split], Split | None]
    backward: Callable[[Split], Split | None]
    takes_shape: bool = False  # whether its second input is the output's shape

    def sizes(self) -> list[Sequence[Number]]:
        return [self.shape]

    def from_input(self, place: int, split: Split) -> Way | None:
        return None if place else self._way(split, self.forward(split))

    def from_output(self, place: int, split: Split) -> Way | None:
        return self._way(self.backward(split), split)

    def _way(self, before: Split | None, after: Split | None) -> Way | None:
        if before is None or after is None:
            return None
        return Way([before, *[WHOLE] * (len(self.node.inputs) - 1)], [after], {1: after} if self.takes_shape else {})
