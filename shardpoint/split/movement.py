"""The rules for ops that move, pick or repeat elements."""

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from shardpoint.split import lengths, numbers
from shardpoint.split.arithmetic import Rules, axis_of, each
from shardpoint.split.layouts import Labels, Rearrangement, Rule, Split
from shardpoint.split.lengths import Length, Number
from shardpoint.split.program import Node, NotKnownError


def _reshaped(split: Split, before: Sequence[Number], after: Sequence[Number]) -> Split | None:
    """In memory the examples come so many times over, and so they must in the new shape."""
    runs = lengths.times(lengths.product(before[: split.axis]), split.repeats)
    for axis, size in enumerate(after):
        repeats = lengths.over(runs, lengths.product(after[:axis]))
        if isinstance(repeats, int) and (found := Split(axis, split.count, repeats)).fits(size):
            return found
    return None


def _reshape(node: Node) -> Rule:
    before, static = node.inputs[0].shape, node.outputs[0].static
    after: list[Number] = list(node.inputs[1].elements().flat)
    after = [static[at] if size is None and static.rank else size for at, size in enumerate(after)]
    if -1 in after:
        rest = lengths.over(lengths.product(before), lengths.product(size for size in after if size != -1))
        after[after.index(-1)] = static[after.index(-1)] if rest is None and static.rank else rest
    forward = functools.partial(_reshaped, before=before, after=after)
    return Rearrangement(node, after, forward, functools.partial(_reshaped, before=after, after=before), True)


def _blocks(node: Node) -> Rule:
    """A dilated convolution puts the batch on the first axis once for each block of the image."""
    shape, blocks = node.inputs[0].shape, math.prod(node.inputs[1].integers())

    def spread(split: Split) -> Split | None:
        return None if split.axis else replace(split, repeats=split.repeats * blocks)

    def joined(split: Split) -> Split | None:
        return None if split.axis or split.repeats % blocks else replace(split, repeats=split.repeats // blocks)

    if node.type == "SpaceToBatchND":
        return Rearrangement(node, [lengths.times(shape[0], blocks), *[None] * len(shape[1:])], spread, joined)
    return Rearrangement(node, [lengths.over(shape[0], blocks), *[None] * len(shape[1:])], joined, spread)


def _inserted(axes: Sequence[Any], at: int, new: object) -> list[Any]:
    at %= len(axes) + 1
    return [*axes[:at], new, *axes[at:]]


def _expand(node: Node) -> Rule:
    axes, (at,) = range(node.inputs[0].rank), node.inputs[1].integers()
    return Labels(node, {0: axes}, [_inserted(axes, at, None)], known=_inserted([None] * len(axes), at, 1))


def _squeeze(node: Node) -> Rule:
    shape = node.inputs[0].shape
    dropped = [axis % len(shape) for axis in node.attr("squeeze_dims")]
    if not dropped and not all(size == 1 or lengths.is_never_one(size) for size in shape):
        raise NotKnownError
    kept = [axis for axis, size in enumerate(shape) if (axis not in dropped if dropped else size != 1)]

    def adapt(way: Any, _: Split) -> Any:  # a replica's own axis may have the length 1, and must stay
        gone = [axis for axis in range(len(shape)) if axis not in kept]
        return way._replace(make=lambda replica, node, inputs: [tf.squeeze(inputs[0], gone)] if gone else inputs)

    return Labels(node, {0: range(len(shape))}, [kept], set(range(len(shape))) - set(kept), adapt=adapt)


def _pack(node: Node) -> Rule:
    axes = range(node.inputs[0].rank)
    known = _inserted([None] * len(axes), node.attr("axis"), len(node.inputs))
    labels = _inserted(axes, node.attr("axis"), None)
    return Labels(node, dict.fromkeys(range(len(node.inputs)), axes), [labels], known=known)


def _unpack(node: Node) -> Rule:
    axes = range(node.inputs[0].rank)
    along = node.attr("axis") % len(axes)
    return Labels(node, {0: axes}, [[axis for axis in axes if axis != along]] * len(node.outputs), [along])


def _but(rank: int, along: int) -> list[Hashable]:
    return [None if axis == along else axis for axis in range(rank)]


def _concat(node: Node) -> Rule:
    *parts, _ = node.inputs
    along = axis_of(node, -1, parts[0].rank)
    sizes: list[Number] = [part.shape[along] for part in parts]
    axes, total = _but(parts[0].rank, along), functools.reduce(lengths.plus, sizes)
    known = [total if label is None else None for label in axes]
    return Labels(node, dict.fromkeys(range(len(parts)), axes), [axes], known=known)


class _Pieces(Labels):
    def sizes(self) -> list[list[Number] | None]:
        node, shapes = self.node, super().sizes()
        (source,), along = self.inputs, list(self.outputs[0]).index(None)  # type: ignore[arg-type]
        equal = [lengths.over(node.inputs[source].shape[along], len(shapes))] * len(shapes)
        for shape, size in zip(shapes, equal if source else node.inputs[1].elements(), strict=True):
            assert shape is not None
            shape[along] = None if size == -1 else size
        return shapes


def _pieces(node: Node) -> Rule:
    source, axis = (1, 0) if node.type == "Split" else (0, 2)
    axes = _but(node.inputs[source].rank, axis_of(node, axis, node.inputs[source].rank))
    return _Pieces(node, {source: axes}, [axes] * len(node.outputs))


def _slice(node: Node) -> Rule:
    source, begin, size = node.inputs
    asked = list(zip(source.shape, begin.elements(), size.elements(), strict=True))
    axes = [axis if start == 0 and n in (-1, whole) else None for axis, (whole, start, n) in enumerate(asked)]
    known = [lengths.minus(whole, start) if n == -1 else n for whole, start, n in asked]
    return Labels(node, {0: axes}, [axes], shapes={2: axes}, known=known)


def _sliced_length(whole: Length, part: slice) -> Number:
    if all(isinstance(number, int | None) for number in (whole, part.start, part.stop, part.step)):
        return len(range(whole)[part])  # type: ignore[arg-type]
    start, stop = part.start or 0, whole if part.stop is None else part.stop
    is_within = all(bound == 0 or _is_at_most(bound, whole) for bound in (start, stop))
    is_forward = part.step == 1 and (start == 0 or _is_at_most(start, stop))
    return lengths.minus(stop, start) if is_within and is_forward else None


def _is_at_most(a: Length, b: Length) -> bool:
    alike = isinstance(a, lengths.Symbolic) and isinstance(b, lengths.Symbolic) and a.names == b.names
    return alike and 0 < a.factor <= b.factor  # type: ignore[union-attr]


def _strided(node: Node, shape: Sequence[Length]) -> tuple[list[Hashable], list[Hashable], list[Number]]:
    """Gives the labels of a tensor and of its slice, and the slice's shape. Only axes that stay whole have labels."""
    index = numbers.slicing(node, *node.inputs[1:4])
    named = sum(part is not None and part is not ... for part in index)
    at = index.index(...) if ... in index else len(index)
    index[at : at + 1] = [slice(None, None, 1)] * (len(shape) - named)
    before, after, sizes = list[Hashable](), list[Hashable](), list[Number]()
    for part in index:
        axis = len(before)
        is_whole = isinstance(part, slice) and part.step == 1 and not part.start and part.stop in (None, shape[axis])
        before += [] if part is None else [axis if is_whole else None]
        if part is None or isinstance(part, slice):
            after.append(axis if is_whole else None)
            sizes.append(_sliced_length(shape[axis], part) if part else 1)
    return before, after, sizes


def _strided_slice(node: Node) -> Rule:
    before, after, sizes = _strided(node, node.inputs[0].shape)
    return Labels(node, {0: before}, [after], known=sizes)


def _strided_slice_gradient(node: Node) -> Rule:
    shape = [lengths.unknown() if size is None else size for size in node.inputs[0].elements()]
    before, after, _ = _strided(node, shape)
    return Labels(node, {4: after}, [before], shapes={0: before}, known=shape)


def _pad(node: Node) -> Rule:
    axes = [axis if list(pair) == [0, 0] else None for axis, pair in enumerate(node.inputs[1].elements())]
    return Labels(node, {0: axes}, [axes])


def _tile(node: Node) -> Rule:
    pairs = list(zip(node.inputs[0].shape, node.inputs[1].elements(), strict=True))
    kept = [axis if times == 1 else None for axis, (_, times) in enumerate(pairs)]
    made = [axis if size == 1 and times != 1 else None for axis, (size, times) in enumerate(pairs)]
    axes = [made[axis] if label is None else label for axis, label in enumerate(kept)]
    return Labels(node, {0: kept}, [axes], shapes={1: made}, known=[lengths.times(*pair) for pair in pairs])


def _broadcast_to(node: Node) -> Rule:
    shape, known = node.inputs[0].shape, list(node.inputs[1].elements())
    axes = range(-len(known), 0)
    own = [None if size == 1 else axis for axis, size in enumerate(shape, -len(shape))]
    unsure = [at for at in own if at and shape[at] != known[at] and not lengths.is_never_one(shape[at])]
    return Labels(node, {0: own}, [axes], unsure, {1: axes}, known)


def _fill(node: Node) -> Rule:
    axes = range(len(node.inputs[0].elements()))
    return Labels(node, {}, [axes], shapes={0: axes})


def _range(node: Node) -> Rule:
    start, limit, delta = (value.elements().item() for value in node.inputs)
    is_length = node.outputs[0].dtype.is_integer and (start, delta) == (0, 1) and lengths.grows_with_batch(limit)
    return Labels(node, {}, [[None]], known=[limit if is_length and limit.factor > 0 else None])


def _gather(node: Node) -> Rule:
    source, places = node.inputs[:2]
    shared = node.attr("batch_dims")
    shared += places.rank * (shared < 0)
    axes, along = range(source.rank), axis_of(node, 2, source.rank)
    picked = [*axes[:shared], *(f"place {n}" for n in range(shared, places.rank))]
    return Labels(node, {0: axes, 1: picked}, [[*axes[:along], *picked[shared:], *axes[along + 1 :]]], [along])


def _look_up(node: Node) -> Rule:
    """The replicas of a worker would not see its one variable at the same moment."""
    axes, rank = range(node.inputs[1].rank), node.outputs[0].static.rank
    is_gather = node.type == "ResourceGather"
    if rank is None or (node.attr("batch_dims") if is_gather else node.inputs[2].rank or rank != len(axes)):
        raise NotKnownError
    fixed = axes if is_gather and node.inputs[0].is_shared else ()
    return Labels(node, {1: axes}, [[*axes, *[None] * (rank - len(axes))]], fixed)


def _gather_nd(node: Node) -> Rule:
    source, places = node.inputs
    depth, leading = places.shape[-1], range(places.rank - 1)
    if not isinstance(depth, int):
        raise NotKnownError
    known = [*[None] * len(leading), *source.shape[depth:]]
    return Labels(node, {1: leading}, [[*leading, *[None] * (source.rank - depth)]], known=known)


def _padded_rows(node: Node) -> Rule:
    """Text that a layer has split into words gets its number of rows back here."""
    asked, rank = node.inputs[0].elements().flat[0], node.outputs[0].static.rank
    if asked != -1 or not rank or node.attr("row_partition_types")[0] != b"FIRST_DIM_SIZE":
        raise NotKnownError
    return Labels(node, {}, [[None] * rank], known=[node.inputs[3].elements().item(), *[None] * (rank - 1)])


def _one_hot(node: Node) -> Rule:
    axes, at = range(node.inputs[0].rank), node.attr("axis")
    known = _inserted([None] * len(axes), at, node.inputs[1].elements().item())
    return Labels(node, {0: axes}, [_inserted(axes, at, None)], known=known)


RULES: Rules = {
    "Reshape": _reshape,
    **each("SpaceToBatchND BatchToSpaceND", _blocks),
    "Transpose": lambda node: Labels(
        node, {0: range(node.inputs[0].rank)}, [[axis % node.inputs[0].rank for axis in node.inputs[1].integers()]]
    ),
    "ExpandDims": _expand,
    "Squeeze": _squeeze,
    "Pack": _pack,
    "Unpack": _unpack,
    "ConcatV2": _concat,
    **each("Split SplitV", _pieces),
    "Slice": _slice,
    "StridedSlice": _strided_slice,
    "StridedSliceGrad": _strided_slice_gradient,
    **each("Pad PadV2 MirrorPad MirrorPadGrad", _pad),
    "Tile": _tile,
    "BroadcastTo": _broadcast_to,
    "Fill": _fill,
    "Range": _range,
    "GatherV2": _gather,
    **each("ResourceGather LookupTableFindV2", _look_up),
    "GatherNd": _gather_nd,
    "OneHot": _one_hot,
    "RaggedTensorToTensor": _padded_rows,
}
