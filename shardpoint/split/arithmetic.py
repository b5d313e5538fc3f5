"""The rules for ops that compute: element by element, along some axes, or as a product of tensors."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

from shardpoint.split import lengths, numbers
from shardpoint.split.layouts import PARTIAL, PRIVATE, WHOLE, Axes, Labels, Rule, Split, Way
from shardpoint.split.lengths import Length
from shardpoint.split.program import Node, NotKnownError

Rules = dict[str, Callable[[Node], Rule]]


def each(names: str, rule: Callable[[Node], Rule]) -> Rules:
    return dict.fromkeys(names.split(), rule)


def axis_of(node: Node, place: int, rank: int) -> int:
    return node.inputs[place].integers()[0] % rank


def _broadcast(shapes: Sequence[Sequence[Length]]) -> tuple[list[list[Hashable]], list[Hashable], set[Hashable]]:
    """Gives the labels of each shape and of the result, and those along which it is unsure what is broadcast."""
    labels = list(range(-max(map(len, shapes)), 0))
    unsure = set[Hashable]()
    for label in labels:
        sizes = [shape[label] for shape in shapes if len(shape) >= -label and shape[label] != 1]
        if len(set(sizes)) > 1 and not all(map(lengths.is_never_one, sizes)):
            unsure.add(label)
    own: list[list[Hashable]] = [[None if n == 1 else at for at, n in enumerate(one, -len(one))] for one in shapes]
    return own, list(labels), unsure


def _broadcast_sizes(shapes: Sequence[Sequence[Length]]) -> list[lengths.Number]:
    places = range(-max(map(len, shapes)), 0)
    sizes = (numbers.broadcast([shape[at] for shape in shapes if len(shape) >= -at]) for at in places)
    return [lengths.unknown() if size is None else size for size in sizes]


def _elementwise(node: Node) -> Rule:
    shapes = [value.shape for value in node.inputs]
    own, labels, unsure = _broadcast(shapes)
    return Labels(node, dict(enumerate(own)), [labels], unsure, known=_broadcast_sizes(shapes))


def alike(node: Node, places: Sequence[int] | None = None, fixed: Sequence[int] = ()) -> Labels:
    """These inputs, or all, and the outputs have one shape. The op works along the fixed axes alone."""
    places = range(len(node.inputs)) if places is None else places
    axes = range(node.inputs[places[0]].rank)
    return Labels(node, dict.fromkeys(places, axes), [axes] * len(node.outputs), {at % len(axes) for at in fixed})


def _checked_shape(node: Node) -> Rule:
    rule = alike(node)
    rule.adapt = lambda way, _: way._replace(make=lambda replica, node, inputs: inputs)
    return rule


def _bitcast(node: Node) -> Rule:
    if node.inputs[0].dtype.size != node.outputs[0].dtype.size:
        raise NotKnownError
    return alike(node)


def _select(node: Node) -> Rule:
    axes = range(node.inputs[1].rank)
    return Labels(node, {0: axes[: node.inputs[0].rank], 1: axes, 2: axes}, [axes])


def _bias(node: Node) -> Rule:
    axes = range(node.inputs[0].rank)
    channel = 1 if node.attr("data_format") == "NCHW" else axes[-1]
    if node.type == "BiasAddGrad":
        return Labels(node, {0: axes}, [[channel]], [channel])
    return Labels(node, {0: axes, 1: [channel]}, [axes], [channel])


def _by_last_axes(count: int, inputs: Sequence[int] = (0,), kept: int | None = None) -> Callable[[Node], Rule]:
    """The op works on the last `count` axes, and puts `kept` others in their place."""

    def rule(node: Node) -> Rule:
        leading = range(node.inputs[0].rank - count)
        outputs = [[*leading, *[None] * (count if kept is None else kept)]] * len(node.outputs)
        return Labels(node, dict.fromkeys(inputs, leading), outputs)

    return rule


def _cross_entropy(node: Node) -> Rule:
    logits, labels = node.inputs
    if not all(lengths.is_never_one(one.shape[0]) for one in (logits, labels)):
        raise NotKnownError
    return Labels(node, {0: "bc", 1: "b"}, ["b", "bc"], "c")


def _reverse_sequence(node: Node) -> Rule:
    axes, batch = range(node.inputs[0].rank), node.attr("batch_dim")
    return Labels(node, {0: axes, 1: [batch]}, [axes], [node.attr("seq_dim")])


def _arg_extreme(node: Node) -> Rule:
    axes = range(node.inputs[0].rank)
    along = axis_of(node, 1, len(axes))
    return Labels(node, {0: axes}, [[axis for axis in axes if axis != along]], [along])


def _mean_of_share(split: Split, replica: Any, node: Node, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    (mean,), rows = replica.copy(node, inputs), replica.rows(split.count)
    return [mean * tf.cast(rows.own / rows.total, mean.dtype)]


def _reduced_twice(replica: Any, node: Node, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    (own,) = replica.copy(node, inputs)
    return [getattr(tf.raw_ops, node.type)(input=replica.stacked(own), axis=0)]


def _reduction(node: Node) -> Rule:
    source, given = node.inputs
    axes, keeps = range(source.rank), node.attr("keep_dims")
    summed = given.summed_axes
    if summed is not None and keeps:
        summed += (False,) * (len(axes) - len(summed))
    else:
        listed = {axis % len(axes) for axis in given.integers()}
        summed = tuple(axis in listed for axis in axes)

    def adapt(way: Way, split: Split) -> Way | None:
        if way.outputs[0] is not PARTIAL or node.type == "Sum":
            return way
        if node.type == "Mean":
            return way._replace(make=functools.partial(_mean_of_share, split)) if source.dtype.is_floating else None
        return way._replace(outputs=[WHOLE], make=_reduced_twice, needs_peers=True)

    kept = [axis for axis in axes if keeps or not summed[axis]]
    labels = [axis if summed[axis] is False else None for axis in kept]
    known = [1 if summed[axis] else None for axis in kept]
    return Labels(node, {0: axes}, [labels], [axis for axis in axes if summed[axis] is None], known=known, adapt=adapt)


def _matrix_product(node: Node) -> Rule:
    flags = ("transpose_a", "transpose_b") if node.type == "MatMul" else ("adj_x", "adj_y")
    leading = [value.shape[:-2] for value in node.inputs]
    own, labels, unsure = _broadcast(leading)
    last = [pair[::-1] if node.attr(flag) else pair for pair, flag in zip(("ik", "kj"), flags, strict=True)]
    inputs: dict[int, Axes] = {place: [*own[place], *last[place]] for place in range(2)}
    return Labels(node, inputs, [[*labels, "i", "j"]], unsure, known=[*_broadcast_sizes(leading), None, None])


def _einsum(node: Node) -> Rule:
    given, result = node.attr("equation").replace("...", "*").split("->")
    terms = given.split(",")
    leading = [
        value.shape[term.find("*") :][: value.rank - len(term) + 1] if "*" in term else ()
        for term, value in zip(terms, node.inputs, strict=True)
    ]
    own, labels, unsure = _broadcast(leading)

    def written_out(term: str, middle: Sequence[Any]) -> list[Any]:
        return [label for letter in term for label in (middle if letter == "*" else [letter])]

    repeated = {letter for term in (*terms, result) for letter in term if term.count(letter) > 1}
    known = [size for letter in result for size in (_broadcast_sizes(leading) if letter == "*" else [None])]
    inputs = dict(enumerate(map(written_out, terms, own)))
    return Labels(node, inputs, [written_out(result, labels)], unsure | repeated, known=known)


def _by_image(*inputs: int, shape: int | None = None, sums: bool = False) -> Callable[[Node], Rule]:
    """The first axis of these inputs has the examples, and the op treats each by itself."""

    def rule(node: Node) -> Rule:
        rank = node.outputs[0].static.rank or node.inputs[inputs[0]].rank
        if "ksize" in node.op.node_def.attr and (node.attr("ksize")[0], node.attr("strides")[0]) != (1, 1):
            raise NotKnownError
        if shape is not None and len(node.inputs[shape].elements()) != rank:
            raise NotKnownError
        outputs = [[None if sums else "b", *[None] * (rank - 1)]] * len(node.outputs)
        return Labels(node, dict.fromkeys(inputs, "b"), outputs, shapes={} if shape is None else {shape: "b"})

    return rule


def _projection(node: Node) -> Rule:
    images, transforms = (value.shape[0] for value in node.inputs[:2])
    if transforms != 1 and not (transforms == images or lengths.is_never_one(transforms)):
        raise NotKnownError
    return _by_image(*[0] if transforms == 1 else [0, 1])(node)


def _cudnn_rnn(node: Node) -> Rule:
    """A GRU has no cell state, and gets a scalar in its place."""
    has_lengths = node.type.endswith("V3")
    steps = [None, "b", None] if not has_lengths or node.attr("time_major") else ["b", None, None]
    cell: Any = steps if node.attr("rnn_mode") == "lstm" else PRIVATE
    if node.attr("dropout"):
        raise NotKnownError
    inputs: list[Any] = [steps, steps, () if cell is PRIVATE else cell, (), *["b"] * has_lengths]
    outputs = [steps, steps, cell, *[PRIVATE] * (len(node.outputs) - 3)]
    if "Backprop" in node.type:
        inputs += [steps, steps, cell, steps, steps, () if cell is PRIVATE else cell, PRIVATE, PRIVATE]
        outputs = [steps, steps, cell, [None]]
    return Labels(node, dict(enumerate(inputs[: len(node.inputs)])), outputs)


def _segment_sum(node: Node) -> Rule:
    data, ids, count = node.inputs
    axes = range(data.rank)
    known = [count.elements().item(), *[None] * (data.rank - ids.rank)]
    return Labels(node, {0: axes, 1: axes[: ids.rank]}, [[None, *axes[ids.rank :]]], known=known)


def _scatter(node: Node) -> Rule:
    places, _, shape = node.inputs
    leading, known = range(places.rank - 1), list(shape.elements())
    return Labels(node, {0: leading, 1: leading}, [[None] * len(known)], known=known)


def _part_of_draw(split: Split, replica: Any, node: Node, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    """Philox gives four numbers for each value of its counter, so a replica can begin where its rows do."""
    shape, key, counter, algorithm = inputs
    rows, wide = replica.rows(split.count), functools.partial(tf.cast, dtype=tf.int64)
    size = tf.reduce_prod(wide(shape))
    first = size // wide(rows.own) * wide(rows.start)
    low, high = tf.unstack(tf.bitcast(counter[:2], tf.int64), 2)
    moved = low + first // 4
    counter = tf.bitcast(tf.stack([moved, high + wide((low < 0) & (moved >= 0))]), tf.uint64)
    (drawn,) = replica.copy(node, [tf.cast([size + first % 4], shape.dtype), key, counter, algorithm])
    return [tf.reshape(drawn[first % 4 :], shape)]


def _draw(node: Node) -> Rule:
    known = list(node.inputs[0].elements())
    axes = ["b", *[None] * len(known)][: len(known)]

    def adapt(way: Way, split: Split) -> Way | None:
        is_philox = node.inputs[3].numbers in (1, 3) and node.outputs[0].dtype != tf.float64
        return way._replace(make=functools.partial(_part_of_draw, split)) if is_philox and split.repeats == 1 else None

    return Labels(node, {}, [axes], shapes={0: axes}, known=known, adapt=adapt)


def _other_draw(node: Node) -> Rule:
    known = list(node.inputs[0].elements())
    return Labels(node, {}, [[None] * len(known)], known=known)


PHILOX = each("StatelessRandomUniformV2 StatelessRandomNormalV2", _draw)
CONVOLUTIONS: Rules = {
    **each("Conv2D Conv3D Conv DepthwiseConv2dNative", _by_image(0)),
    **each("Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput", _by_image(2, shape=0)),
    **each(
        "Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter", _by_image(0, 2, sums=True)
    ),
}
PRODUCTS: Rules = {**each("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3", _matrix_product), "Einsum": _einsum}
RULES: Rules = {
    **PHILOX,
    **CONVOLUTIONS,
    **PRODUCTS,
    **each(
        "Add AddV2 Sub Mul MulNoNan Div RealDiv DivNoNan FloorDiv FloorMod TruncateDiv TruncateMod Mod Pow Maximum "
        "Minimum SquaredDifference Atan2 Xlogy Xlog1py Xdivy Equal NotEqual Less LessEqual Greater GreaterEqual "
        "LogicalAnd LogicalOr BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift Complex SelectV2 ClipByValue Igamma "
        "Igammac Polygamma Zeta NextAfter",
        _elementwise,
    ),
    **each(
        "Abs Neg Sign Square Sqrt Rsqrt Reciprocal Inv Exp Expm1 Log Log1p Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh "
        "Asinh Acosh Atanh Erf Erfc Erfinv Ndtri Lgamma Digamma Floor Ceil Round Rint Sigmoid Relu Relu6 LeakyRelu Elu "
        "Selu Softplus Softsign IsNan IsInf IsFinite LogicalNot Invert Cast Real Imag Conj Angle ComplexAbs ZerosLike "
        "OnesLike Bucketize CheckNumerics FakeQuantWithMinMaxArgs AddN ReluGrad Relu6Grad LeakyReluGrad EluGrad "
        "SeluGrad SoftplusGrad SoftsignGrad SigmoidGrad TanhGrad SqrtGrad RsqrtGrad ReciprocalGrad "
        "FakeQuantWithMinMaxArgsGradient StringLower StaticRegexReplace StringStrip StringToHashBucketFast AsString",
        alike,
    ),
    "EnsureShape": _checked_shape,
    "Bitcast": _bitcast,
    "Select": _select,
    **each("BiasAdd BiasAddGrad", _bias),
    **each("Softmax LogSoftmax RGBToHSV HSVToRGB AdjustHue AdjustSaturation", lambda node: alike(node, [0], [-1])),
    **each("Cumsum Cumprod CumulativeLogsumexp ReverseV2", lambda node: alike(node, [0], node.inputs[1].integers())),
    **each("MatrixBandPart Cholesky MatrixInverse", lambda node: alike(node, [0], [-2, -1])),
    "AdjustContrastv2": lambda node: alike(node, [0], [-3, -2, -1]),
    "ReverseSequence": _reverse_sequence,
    **each("TopKV2 FFT IFFT RFFT IRFFT", _by_last_axes(1)),
    **each("FFT2D IFFT2D RFFT2D IRFFT2D", _by_last_axes(2)),
    "InTopKV2": _by_last_axes(1, (0, 1), kept=0),
    **each("SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits", _cross_entropy),
    **each("ArgMax ArgMin", _arg_extreme),
    **each("Sum Mean Max Min Prod All Any", _reduction),
    "L2Loss": lambda node: Labels(node, {0: range(node.inputs[0].rank)}, [()]),
    **each(
        "MaxPool MaxPool3D AvgPool AvgPool3D LRN ResizeBilinear ResizeBicubic ResizeArea ResizeNearestNeighbor "
        "ResizeNearestNeighborGrad ExtractImagePatches DepthToSpace SpaceToDepth",
        _by_image(0),
    ),
    **each("ResizeBilinearGrad ResizeBicubicGrad", _by_image(0, 1)),
    **each("MaxPoolGrad MaxPool3DGrad MaxPoolGradGrad MaxPool3DGradGrad LRNGrad", _by_image(0, 1, 2)),
    **each("AvgPoolGrad AvgPool3DGrad", _by_image(1, shape=0)),
    "ImageProjectiveTransformV3": _projection,
    **each("CudnnRNN CudnnRNNV3 CudnnRNNBackprop CudnnRNNBackpropV3", _cudnn_rnn),
    "UnsortedSegmentSum": _segment_sum,
    "ScatterNd": _scatter,
    **each(
        "RandomUniform RandomUniformInt RandomStandardNormal TruncatedNormal StatelessRandomUniformIntV2 "
        "StatelessTruncatedNormalV2 StatelessRandomGammaV3",
        _other_draw,
    ),
}
