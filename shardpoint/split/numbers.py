"""Working out small tensors of integers, such as shapes and lists of axes, before the step runs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from shardpoint.format.dtypes import Array
from shardpoint.split import lengths
from shardpoint.split.lengths import Length, Number
from shardpoint.split.program import Node, NotKnownError, Value

_MOST = 64  # elements


def _of_integers(function: Callable[[int, int], int]) -> Callable[[Number, Number], Number]:
    return lambda a, b: function(a, b) if isinstance(a, int) and isinstance(b, int) and b else None


def _larger(a: Number, b: Number) -> Number:
    if isinstance(a, int) and isinstance(b, int):
        return max(a, b)
    return a if a == b or (b in (0, 1) and a is not None and _is_whole_batches(a)) else None


def _is_whole_batches(length: Length) -> bool:
    return isinstance(length, lengths.Symbolic) and length.factor > 0 and max(length.names) < 0


def _quotient(a: Number, b: Number) -> Number:
    exact = lengths.over(a, b)
    return _of_integers(lambda x, y: x // y)(a, b) if exact is None else exact


_ARITHMETIC: dict[str, Callable[[Number, Number], Number]] = {
    "Add": lengths.plus,
    "AddV2": lengths.plus,
    "Sub": lengths.minus,
    "Mul": lengths.times,
    "FloorDiv": _quotient,
    "FloorMod": _of_integers(lambda a, b: a % b),
    "Maximum": _larger,
}


def broadcast(sizes: Sequence[Length]) -> Number:
    """Gives the length that axes of these lengths are broadcast to."""
    others = [size for size in sizes if size != 1]
    certain = sorted(filter(lengths.is_never_one, others), key=lengths.grows_with_batch)
    return certain[-1] if certain else 1 if not others else others[0] if len(set(others)) == 1 else None


def slicing(node: Node, begin: Value, end: Value, strides: Value) -> list[Any]:
    """Gives the index of a StridedSlice in Python's terms. A bound that is not known is a new unknown length."""
    masks = [node.attr(f"{name}_mask") for name in ("ellipsis", "new_axis", "shrink_axis", "begin", "end")]
    index: list[Any] = []
    for place, bounds in enumerate(zip(begin.elements(), end.elements(), strides.elements(), strict=True)):
        start, stop, stride = (lengths.unknown() if bound is None else bound for bound in bounds)
        is_ellipsis, is_new, shrinks, from_start, to_end = (mask >> place & 1 for mask in masks)
        whole = slice(None if from_start else start, None if to_end else stop, stride)
        index.append(... if is_ellipsis else None if is_new else start if shrinks else whole)
    return index


def _strided_slice(node: Node) -> object:
    for bounds in node.inputs[1:]:
        bounds.integers()
    return node.inputs[0].elements()[tuple(slicing(node, *node.inputs[1:]))]


def _slice(node: Node) -> object:
    source, begin, size = node.inputs
    bounds = zip(begin.integers(), size.integers(), strict=True)
    return source.elements()[tuple(slice(start, None if n < 0 else start + n) for start, n in bounds)]


def _stitch(node: Node) -> object:
    half, found = len(node.inputs) // 2, dict[int, Number]()
    for places, data in zip(node.inputs[:half], node.inputs[half:], strict=True):
        found |= zip(places.integers(), data.elements().flat, strict=True)
    return [found[place] for place in range(len(found))]


def _offsets(node: Node) -> list[object]:
    (axis,), offsets = node.inputs[0].integers(), list[object]()
    offset = np.full(len(node.inputs[1].elements()), 0, object)
    for shape in node.inputs[1:]:
        offsets.append(offset.copy())
        offset[axis] = lengths.plus(offset[axis], shape.elements()[axis])
    return offsets


def _columns(node: Node) -> list[list[Length]]:
    """Gives the lengths of each axis in two shapes that are broadcast against each other."""
    shapes = [[lengths.unknown() if n is None else n for n in value.elements()] for value in node.inputs]
    rank = max(map(len, shapes))
    return [list(column) for column in zip(*([1] * (rank - len(shape)) + shape for shape in shapes), strict=True)]


def _is_summed(own: Length, other: Length) -> bool | None:
    return True if own == 1 else False if own == other or other == 1 or lengths.is_never_one(own) else None


def _small_constant(node: Node) -> object:
    if node.outputs[0].static.num_elements() > _MOST:
        raise NotKnownError
    return np.asarray(tf.make_ndarray(node.attr("value"))).tolist()


def _gather(node: Node) -> object:
    source, places, axis = node.inputs
    if source.rank != 1 or axis.integers() not in ([0], [-1]):
        raise NotKnownError
    return source.elements()[np.reshape(places.integers(), places.elements().shape).astype(int)]


def _product(node: Node) -> object:
    source, axes = node.inputs
    if source.rank != 1 or len(axes.integers()) != 1:
        raise NotKnownError
    total = lengths.product(source.elements())
    return [total] if node.attr("keep_dims") else total


def _filled(node: Node) -> object:
    shape = node.inputs[0].integers()
    if np.prod(shape) > _MOST:
        raise NotKnownError
    return np.full(shape, node.inputs[1].elements().item(), object)


def _range(node: Node) -> object:
    numbers = range(*(value.integers()[0] for value in node.inputs))
    if len(numbers) > _MOST:
        raise NotKnownError
    return list(numbers)


def _elements(values: Sequence[Value]) -> list[Array]:
    return [value.elements() for value in values]


_ONE: dict[str, Callable[[Node], object]] = {
    "Const": _small_constant,
    "Shape": lambda node: list(node.inputs[0].shape),
    "Size": lambda node: lengths.product(node.inputs[0].shape),
    "Rank": lambda node: node.inputs[0].rank,
    "Cast": lambda node: node.inputs[0].elements(),
    "Fill": _filled,
    "Range": _range,
    "Prod": _product,
    "GatherV2": _gather,
    "StridedSlice": _strided_slice,
    "Slice": _slice,
    "DynamicStitch": _stitch,
    "Pack": lambda node: np.stack(_elements(node.inputs), node.attr("axis")),
    "ConcatV2": lambda node: np.concatenate(_elements(node.inputs[:-1]), node.inputs[-1].integers()[0]),
    "Reshape": lambda node: node.inputs[0].elements().reshape(node.inputs[1].integers()),
    "ExpandDims": lambda node: np.expand_dims(node.inputs[0].elements(), node.inputs[1].integers()[0]),
    "Transpose": lambda node: node.inputs[0].elements().transpose(node.inputs[1].integers()),
    "InvertPermutation": lambda node: np.argsort(node.inputs[0].integers()).tolist(),
    "BroadcastArgs": lambda node: list(map(broadcast, _columns(node))),
}
_SEVERAL: dict[str, Callable[[Node], list[object]]] = {
    "ShapeN": lambda node: [list(value.shape) for value in node.inputs],
    "Unpack": lambda node: list(np.moveaxis(node.inputs[0].elements(), node.attr("axis"), 0)),
    "ConcatOffset": _offsets,
    "StringSplitV2": lambda node: [None, None, [*node.inputs[0].shape, None]],
}


def work_out(node: Node) -> None:
    """Fills in the `numbers` of an op's outputs, as far as they follow from what is known of its inputs."""
    if not node.outputs or node.outputs[0].dtype not in (tf.int32, tf.int64):
        return
    results: list[object] = []
    if node.type == "BroadcastGradientArgs":
        for own, value in enumerate(node.outputs):
            value.summed_axes = tuple(_is_summed(pair[own], pair[1 - own]) for pair in _columns(node))
    elif node.type in _ARITHMETIC:
        results = [np.frompyfunc(_ARITHMETIC[node.type], 2, 1)(*_elements(node.inputs))]
    elif node.type in _ONE:
        results = [_ONE[node.type](node)]
    elif node.type in _SEVERAL:
        results = _SEVERAL[node.type](node)
    for value, numbers in zip(node.outputs, results, strict=False):
        value.numbers = None if numbers is None and node.type in _SEVERAL and value.rank else np.array(numbers, object)
