"""Between TensorFlow's tensors and host memory."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from crc32c import crc32c

from shardpoint.adapters import private
from shardpoint.adapters.handles import own_memory
from shardpoint.adapters.private import is_host
from shardpoint.format import protos
from shardpoint.format.coding import varint
from shardpoint.format.dtypes import DTYPES, Array, Shape, raw_bytes
from shardpoint.format.slices import Slice
from shardpoint.format.values import Value, of_bytes, split_strings
from shardpoint.objects import pages

_VARIANTS = 16  # are converted at a time, since a message over 2 GB crashes TensorFlow
_ZEROED_BYTES = 64 << 10  # up to here, a copy of zeros is quicker than the ops that make an empty tensor
_IN_PLACE_BYTES = 256 << 10
_ADOPTABLE = {"float32", "float64", "float16", "bfloat16", "int32", "int64", "uint8", "int8", "int16", "bool"}
_PIECES = 32  # of a tensor on an accelerator, since working on one takes several times its memory
_PIECE_ELEMENTS = 1 << 18, 1 << 22  # the least and the most


def is_on_host(tensor: tf.Tensor) -> bool:
    return is_host(tensor.backing_device)


def _pieces(tensor: tf.Tensor, part: Slice) -> Iterator[tuple[Slice, tf.Tensor]]:
    least, most = _PIECE_ELEMENTS
    for piece in part.cut(min(max(part.size // _PIECES, least), most)):
        start, shape = (private.eager_copy(np.array(one, np.int64), tf.int64) for one in piece)
        with tf.device(tensor.device):
            sliced = tensor if piece.shape == private.shape_of(tensor) else tf.slice(tensor, start, shape)
        yield piece, sliced


def copy_slice(tensor: tf.Tensor, part: Slice, out: Array) -> None:
    """Copies part of a tensor into an array of that shape. From an accelerator only that part is fetched."""
    if is_on_host(tensor):
        out[...] = private.host_view(tensor)[part.index_in(Slice.whole(part.shape))].view(out.dtype)
        return
    for piece, sliced in _pieces(tensor, part):
        out[piece.index_in(part)] = private.host_view(sliced).view(out.dtype)


def to_value(tensor: tf.Tensor) -> Value:
    dtype, shape = tensor.dtype.base_dtype.name, tuple(tensor.shape)
    if dtype == "variant":
        flat, items = tf.reshape(tensor, [-1]), list[bytes]()
        for piece in (flat[first : first + _VARIANTS] for first in range(0, len(flat), _VARIANTS)):
            content = protos.Tensor.FromString(tf.io.serialize_tensor(piece).numpy()).tensor_content
            items += split_strings(content, len(piece), gap=0)
        return Value(dtype, of_bytes(items, shape))
    if dtype == "string":
        return Value(dtype, of_bytes(tf.reshape(tensor, [-1]).numpy().tolist(), shape))
    return Value(dtype, private.host_view(tensor))


def _variants(items: list[bytes]) -> tf.Tensor:
    message = protos.Tensor(
        dtype=DTYPES["variant"].number,
        tensor_shape={"dim": [{"size": len(items)}]},
        tensor_content=b"".join([*(varint(len(item)) for item in items), *items]),
    )
    return tf.io.parse_tensor(message.SerializeToString(), tf.variant)


def to_tensor(value: Value) -> tf.Tensor:
    """Copies the value, since no variable may share memory with an array."""
    if value.dtype == "variant":
        items = list(value.array.flat)
        places = np.split(np.arange(len(items), dtype=np.int32), range(_VARIANTS, len(items), _VARIANTS))
        pieces = [_variants([items[place] for place in some]) for some in places]
        return tf.reshape(tf.dynamic_stitch(places, pieces), value.array.shape)  # concat takes no variants
    dtype = tf.as_dtype(DTYPES[value.dtype].number)
    if dtype.is_quantized:
        return tf.bitcast(tf.constant(value.array), dtype)
    return private.eager_copy(value.array, dtype)


class RestoreBuffer(NamedTuple):
    """Holds memory on the host to read a tensor into. If it can, a variable then adopts that memory."""

    dtype: str
    array: Array
    tensor: tf.Tensor

    @classmethod
    def allocate(cls, dtype: str, shape: Shape) -> "RestoreBuffer":
        numpy = DTYPES[dtype].numpy
        if dtype not in _ADOPTABLE or math.prod(shape) <= 1:
            return cls(dtype, np.empty(shape, numpy), None)
        is_small = math.prod(shape) * numpy.itemsize < _ZEROED_BYTES
        tensor = private.eager_copy(np.zeros(shape, numpy), DTYPES[dtype].number) if is_small else _empty(dtype, shape)
        array = private.writable_view(tensor)
        pages.ask_for_huge_pages(array)
        return cls(dtype, array, tensor)

    @classmethod
    def over(cls, replica: tf.Variable, dtype: str, shape: Shape) -> "RestoreBuffer":
        """Gives the variable's own memory where that can be had, as fresh pages cost more than reading into them."""
        is_large = math.prod(shape) * DTYPES[dtype].itemsize >= _IN_PLACE_BYTES
        if not (is_large and dtype in _ADOPTABLE and is_host(replica.handle.device) and replica.shape == shape):
            return cls.allocate(dtype, shape)
        tensor = own_memory(replica)
        return cls(dtype, private.writable_view(tensor), tensor)

    def finished(self) -> tf.Tensor:
        return to_tensor(Value(self.dtype, self.array)) if self.tensor is None else self.tensor


def _empty(dtype: str, shape: Shape) -> tf.Tensor:
    """Empty has kernels for few dtypes and takes 32-bit sizes; a bitcast shares its memory."""
    twin = {1: tf.uint8, 2: tf.float16, 4: tf.float32, 8: tf.float64}[DTYPES[dtype].itemsize]
    with tf.device(private.HOST):
        if dtype == "bool" or max(shape) >= 1 << 31:
            return tf.fill(private.eager_copy(np.array(shape, np.int64), tf.int64), tf.zeros((), dtype))
        empty = tf.raw_ops.Empty(shape=private.eager_copy(np.array(shape, np.int32), tf.int32), dtype=twin)
        return empty if twin.name == dtype else tf.bitcast(empty, dtype)


def fingerprint(tensor: tf.Tensor) -> int:
    return crc32c(raw_bytes(private.host_view(tensor)).data) if is_on_host(tensor) else device_fingerprint(tensor)


def device_fingerprint(tensor: tf.Tensor) -> int:
    total, start = 0, 0
    for _, piece in _pieces(tensor, Slice.whole(private.shape_of(tensor))):
        with tf.device(tensor.device):
            if piece.dtype.is_complex:  # which not every device can take apart by a bitcast
                piece = tf.stack([tf.math.real(piece), tf.math.imag(piece)], -1)
            flat = tf.reshape(tf.cast(piece, tf.int8) if piece.dtype == tf.bool else piece, [-1])
            # Never as int32, which TensorFlow keeps in the host's memory.
            words = tf.cast(tf.bitcast(flat, {1: tf.int8, 2: tf.int16}.get(flat.dtype.size, tf.uint32)), tf.int64)
            count = words.shape.num_elements()
            weights = tf.range(1, 2 * count + 1, 2, dtype=tf.int64) + 2 * start
            total, start = total + tf.reduce_sum(tf.reshape(words, [-1]) * weights), start + count
    return int(total)
