"""From what each replica has read of a batch to the arguments of a step that sees all of it."""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from shardpoint.adapters import private, tpu
from shardpoint.data.source import Batch
from shardpoint.fit.shapes import spec_of
from shardpoint.format.dtypes import Nest
from shardpoint.group.workers import Group
from shardpoint.split.function import Input


class Arguments(NamedTuple):
    spec: Nest  # of the whole batch
    inputs: tuple[Input, ...]
    tensors: list[list[tf.Tensor]]  # for each of this worker's replicas
    totals: list[int]  # the rows of each group of inputs


def arguments(batch: Batch, group: Group) -> Arguments:
    """Dense numbers stay as the replicas' shares. Text, ragged tensors and batches that are too small become whole."""
    replicas, structure = group.rank.layout.replicas, batch.shares[0]

    def can_split(rows: int) -> bool:
        return 1 < replicas <= rows and not (tpu.is_tpu(group.strategy) and rows % replicas)

    by_part = list(zip(*map(tf.nest.flatten, batch.shares), strict=True))
    stays = [batch.is_cut and can_split(batch.total) and _is_dense(shares[0]) for shares in by_part]
    wholes = iter(whole_parts(batch, group, [place for place, stay in enumerate(stays) if not stay]))
    specs, inputs, tensors, totals = list[object](), list[Input](), list[Sequence[tf.Tensor]](), list[int]()
    for shares, is_share in zip(by_part, stays, strict=True):
        part = shares[0] if is_share else next(wholes)
        rows = batch.total if is_share else part.shape[0] if isinstance(part, tf.Tensor) and part.shape.rank else 0
        totals += [rows] * (can_split(rows) and rows not in totals)
        if is_share:
            specs.append(tf.TensorSpec([rows, *part.shape[1:]], part.dtype))
        else:
            specs.append(spec_of(part))
        for tensor in [] if part is None else tf.nest.flatten(part, expand_composites=True):
            inputs.append(Input(totals.index(rows) if rows in totals else None, is_share))
            tensors.append(shares if is_share else [tensor] * len(shares))
    by_replica = [list(own) for own in zip(*tensors, strict=True)]
    return Arguments(tf.nest.pack_sequence_as(structure, specs), tuple(inputs), by_replica, totals)


def _is_dense(part: Nest) -> bool:
    return isinstance(part, tf.Tensor) and part.dtype != tf.string


def whole(batch: Batch, group: Group) -> Nest:
    if group.rank.layout.replicas == 1:
        return batch.shares[0]
    places = range(len(tf.nest.flatten(batch.shares[0])))
    return tf.nest.pack_sequence_as(batch.shares[0], whole_parts(batch, group, places))


def whole_parts(batch: Batch, group: Group, places: Sequence[int]) -> list[Nest]:
    """Gives these parts of the global batch. Every worker must call it, and gets the same."""
    like = [tf.nest.flatten(batch.shares[0])[place] for place in places]
    if group.rank.layout.replicas == 1 or all(part is None for part in like):
        return like
    with tf.device(private.HOST):
        if batch.whole:
            parts = tf.nest.flatten(batch.whole())
            return [parts[place] for place in places]
        own = (tf.nest.flatten(share) for share, size in zip(batch.shares, batch.sizes, strict=True) if size)
        shares = _of_all_workers([[parts[place] for place in places] for parts in own], like, group)
        return [_joined(pieces) for pieces in zip(*shares, strict=True)]


def _of_all_workers(shares: list[list[Nest]], like: list[Nest], group: Group) -> list[list[Nest]]:
    if group.rank.layout.workers == 1:
        return shares

    def tensors(parts: list[Nest]) -> list[tf.Tensor]:
        return tf.nest.flatten([part for part in parts if part is not None], expand_composites=True)  # type: ignore[no-any-return]

    def parsed(texts: tf.Tensor) -> list[Nest]:
        flat = [tf.io.parse_tensor(text, one.dtype) for text, one in zip(texts, tensors(like), strict=True)]
        kinds = [_with_any_rows(one) for one in like if one is not None]
        parts = iter(tf.nest.pack_sequence_as(kinds, flat, expand_composites=True))
        return [None if part is None else next(parts) for part in like]

    own = tf.constant([[tf.io.serialize_tensor(one).numpy() for one in tensors(share)] for share in shares], tf.string)
    received = group.gather_bytes(tf.io.serialize_tensor(own).numpy())
    return [parsed(texts) for data in received for texts in tf.io.parse_tensor(data, tf.string)]


def _with_any_rows(part: Nest) -> tf.TypeSpec:
    """Another worker's share may have a row more or fewer."""
    if isinstance(part, tf.RaggedTensor):
        shape = [None] * (part.ragged_rank + 1) + part.flat_values.shape[1:].as_list()
        return tf.RaggedTensorSpec(shape, part.dtype, part.ragged_rank, part.row_splits.dtype)
    is_sparse = isinstance(part, tf.SparseTensor)
    return (tf.SparseTensorSpec if is_sparse else tf.TensorSpec)([None] * part.shape.rank, part.dtype)


def _joined(pieces: Sequence[Nest]) -> Nest:
    if len(pieces) == 1 or pieces[0] is None:
        return pieces[0]
    if isinstance(pieces[0], tf.SparseTensor):
        return tf.sparse.concat(0, list(pieces), expand_nonconcat_dims=True)
    return tf.concat(list(pieces), 0)
