"""Making, in one replica's trace, the ops that a plan gives it."""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from shardpoint.adapters import graphs, private
from shardpoint.group.collectives import all_gather, all_sum, from_carried, to_carried
from shardpoint.split.layouts import ANY, PARTIAL, WHOLE, Layout, Split, Way
from shardpoint.split.lengths import Length
from shardpoint.split.planning import Plan, remaking
from shardpoint.split.program import Node, Value

Integer: TypeAlias = int | tf.Tensor

_SMALL = 1 << 14  # elements, up to which tensors are summed as one


class Rows(NamedTuple):
    """Says which of a batch's examples are one replica's."""

    start: Integer
    own: Integer
    total: Integer


def rows_of(total: Integer) -> Rows:
    """The first replicas take the remainder, as they do when the data is read."""
    replicas, number = tf.distribute.get_replica_context().num_replicas_in_sync, replica_number()
    least, more = total // replicas, total % replicas
    if isinstance(more, int) and (not more or isinstance(number, int)):
        return Rows(number * least + (more and min(number, more)), least + bool(more and number < more), total)
    return Rows(number * least + tf.minimum(number, more), least + tf.cast(number < more, tf.int32), total)


def replica_number() -> Integer:
    """On a TPU all replicas run one trace, so there it is a tensor."""
    number = tf.distribute.get_replica_context().replica_id_in_sync_group
    known = tf.get_static_value(number)
    return number if known is None else int(known)


def as_partial(whole: tf.Tensor) -> tf.Tensor:
    """Gives terms whose sum over the replicas is the first replica's tensor, to the last bit."""
    number = replica_number()
    if isinstance(number, int):
        return tf.zeros_like(whole) if number else whole
    return tf.where(number == 0, whole, tf.zeros_like(whole))


def _shape(tensor: tf.Tensor) -> list[Integer]:
    if tensor.shape.is_fully_defined():
        return list(tensor.shape)
    measured = tf.unstack(tf.shape(tensor), tensor.shape.rank)
    return [measured[axis] if size is None else size for axis, size in enumerate(tensor.shape)]


class Replica:
    as_partial = staticmethod(as_partial)

    def __init__(
        self,
        totals: Mapping[Length, Integer],
        done_once: dict[Node, tuple[list[tf.Tensor], list[tf.Tensor]]],
        compiles: bool,
    ) -> None:
        """`totals` has the value of each count that is not a number. The replicas of a worker share `done_once`."""
        self._rows = {count: rows_of(total) for count, total in totals.items()}
        self.done_once, self._compiles = done_once, compiles

    def rows(self, count: Length) -> Rows:
        return rows_of(count) if isinstance(count, int) else self._rows[count]

    def dtype_of_variable(self, handle: tf.Tensor) -> tf.DType:
        return graphs.dtype_behind(handle)

    def copy(self, node: Node, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        is_compiled = self._compiles and not node.is_ordered
        with tf.xla.experimental.jit_scope() if is_compiled else contextlib.nullcontext():
            return graphs.copy(node.op, inputs, node.flags)

    def stacked(self, tensor: tf.Tensor) -> tf.Tensor:
        """Gives all replicas' tensors along a new first axis."""
        return self._gathered(tensor[None], Split(0, tf.distribute.get_replica_context().num_replicas_in_sync))

    def run(self, plan: Plan, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        made: dict[tuple[Value, Layout], tf.Tensor] = {}

        def keep(value: Value, layout: Layout, tensor: tf.Tensor) -> None:
            if value.is_number and value.sizes is not None:
                tensor.set_shape(self._own_shape(value, layout))
            made[value, layout] = tensor

        def get(value: Value, wanted: Layout) -> tf.Tensor:
            has = plan.layouts[value]
            if (value, wanted := has if wanted is ANY else wanted) in made:
                pass
            elif value.is_list:
                node, way = remaking(value, wanted)
                keep(value, wanted, make(node, way)[node.outputs.index(value)])
            elif wanted is not WHOLE:
                whole = get(value, WHOLE)
                keep(value, wanted, self._cut(whole, wanted) if isinstance(wanted, Split) else as_partial(whole))
            else:
                own = made[value, has]
                keep(value, WHOLE, self._gathered(own, has) if isinstance(has, Split) else _summed([own])[0])
            return made[value, wanted]

        def make(node: Node, way: Way) -> Sequence[tf.Tensor]:
            given = list(map(get, node.inputs, way.inputs))
            for place, split in way.shapes.items():
                rows = self.rows(split.count)
                given[place] = _rescaled(given[place], node.inputs[place].numbers, split.axis, rows.total, rows.own)
            if ANY in way.inputs:
                return self._measured(node, given, [plan.layouts[value] for value in node.inputs])
            return way.make(self, node, given) if way.make else self.copy(node, given)

        for value, tensor in zip(plan.program.inputs, inputs, strict=True):
            keep(value, plan.layouts[value], tensor)
        for nodes, partials in _rounds(plan):
            for node in nodes:
                for value, tensor in zip(node.outputs, make(node, plan.ways[node]), strict=True):
                    keep(value, plan.layouts[value], tensor)
            for value, total in zip(partials, _summed([made[value, PARTIAL] for value in partials]), strict=True):
                keep(value, WHOLE, total)
        return list(map(get, plan.program.outputs, plan.results))

    def _own_shape(self, value: Value, layout: Layout) -> list[int | None]:
        shape = [size if isinstance(size, int) else None for size in value.shape]
        if isinstance(layout, Split):
            whole = shape[layout.axis]
            own = self.rows(layout.count).own if isinstance(layout.count, int) else None
            is_known = isinstance(whole, int) and isinstance(own, int)
            shape[layout.axis] = whole // layout.count * own if is_known else None  # type: ignore[operator]
        return shape

    def _by_example(
        self, tensor: tf.Tensor, split: Split, now: Integer, then: Integer
    ) -> tuple[tf.Tensor, list[Integer]]:
        """Gives a tensor with its `now` examples on the second of three axes, and its shape if it had `then`."""
        shape = _shape(tensor)
        each = shape[split.axis] // now
        before, after = math.prod(shape[: split.axis]), math.prod(shape[split.axis + 1 :])
        shape[split.axis] = each * then
        return tf.reshape(tensor, [before * split.repeats, now, each // split.repeats * after]), shape

    def _cut(self, whole: tf.Tensor, split: Split) -> tf.Tensor:
        rows = self.rows(split.count)
        arranged, shape = self._by_example(whole, split, rows.total, rows.own)
        before, _, after = _shape(arranged)
        return tf.reshape(tf.slice(arranged, [0, rows.start, 0], [before, rows.own, after]), shape)

    def _gathered(self, own: tf.Tensor, split: Split) -> tf.Tensor:
        rows = self.rows(split.count)
        arranged, shape = self._by_example(own, split, rows.own, rows.total)
        if not private.is_compiled():
            return tf.reshape(all_gather(arranged, axis=1), shape)
        padded = tf.pad(
            to_carried(arranged), [[0, 0], [0, rows.total - rows.own], [0, 0]] + [[0, 0]] * own.dtype.is_complex
        )
        (whole,) = all_sum([tf.roll(padded, rows.start, 1)])  # XLA has no collective but the sum
        return tf.reshape(from_carried(whole, own.dtype), shape)

    def _measured(self, node: Node, given: list[tf.Tensor], layouts: list[Layout]) -> list[tf.Tensor]:
        """Runs an op that reads a shape, so that it gives the whole tensor's."""
        outputs = self.copy(node, given)
        for place, layout in enumerate(layouts):
            if isinstance(layout, Split) and node.type in ("Shape", "ShapeN", "TensorListElementShape", "Size"):
                rows = self.rows(layout.count)
                axis = None if node.type == "Size" else layout.axis
                outputs[place] = _rescaled(outputs[place], None, axis, rows.own, rows.total)
        return outputs


def _rescaled(shape: tf.Tensor, known: np.ndarray | None, axis: int | None, now: Integer, then: Integer) -> tf.Tensor:
    """Changes one length of a shape, or a number of elements, from that for `now` examples to that for `then`."""
    if known is not None and known.ndim and all(isinstance(number, int) for number in (*known, now, then)):
        return tf.constant([n // now * then if at == axis and n > 0 else n for at, n in enumerate(known)], shape.dtype)
    scaled = shape // tf.cast(now, shape.dtype) * tf.cast(then, shape.dtype)
    if axis is None:
        return scaled
    is_changed = (shape > 0) & tf.equal(tf.reshape(tf.range(tf.size(shape)), tf.shape(shape)), axis)
    return tf.where(is_changed, scaled, shape)


def _summed(partials: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Small tensors of one dtype travel as one."""
    groups: dict[object, list[int]] = defaultdict(list)
    for place, tensor in enumerate(partials):
        groups[tensor.dtype if 0 < (tensor.shape.num_elements() or 0) <= _SMALL else str(place)].append(place)
    joined = [
        tf.concat([tf.reshape(partials[place], [-1]) for place in places], 0) if places[1:] else partials[places[0]]
        for places in groups.values()
    ]
    sums = list(partials)
    for places, total in zip(groups.values(), all_sum(joined) if joined else (), strict=True):
        pieces = tf.split(total, [partials[n].shape.num_elements() for n in places]) if places[1:] else [total]
        for place, piece in zip(places, pieces, strict=True):
            sums[place] = tf.reshape(piece, partials[place].shape) if places[1:] else piece
    return sums


def _rounds(plan: Plan) -> list[tuple[list[Node], list[Value]]]:
    """Orders the ops so that the replicas meet seldom: each round ends with one sum of all that it left partial.

    Ops that read or write state keep their order.
    """
    summed = {value: None for _, value, _ in plan.changes() if plan.layouts[value] is PARTIAL}
    made_in, nodes, last = dict.fromkeys(plan.program.inputs, 0), defaultdict(list), 0
    for node in plan.program.nodes:
        needs = zip(node.inputs, plan.ways[node].inputs, strict=True)
        ready = (made_in[value] + (value in summed and wanted not in (PARTIAL, ANY)) for value, wanted in needs)
        number = max(ready, default=0)
        if node.is_ordered:
            number = last = max(number, last)
        nodes[number].append(node)
        made_in.update(dict.fromkeys(node.outputs, number))
    partials = defaultdict(list)
    for value in summed:
        partials[made_in[value]].append(value)
    return [(nodes[number], partials[number]) for number in range(max(itertools.chain(nodes, [0])) + 1)]
