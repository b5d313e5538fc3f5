"""Making the replicas' gradients fit together when the replicas have taken different branches.

A replica has no gradient for a weight that its branch did not reach, and a sparse one for a table that it only looked
up. Yet all must pass the same kinds of tensor to the same sums. A weight that none has reached is not updated.
"""

import contextlib
import json
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from shardpoint.adapters import keras_optimizers, private, sparse
from shardpoint.adapters.patches import Function, Patch
from shardpoint.adapters.private import Gradient
from shardpoint.errors import UsageError
from shardpoint.group.collectives import all_sum
from shardpoint.group.workers import Group
from shardpoint.objects.resources import shard_of

UNREACHED = "the losses depend on none of the variables. Compute them inside the tape that you pass"


class Terms(NamedTuple):
    """Holds one replica's terms of the gradients. The lists run in parallel."""

    variables: list[keras.Variable]
    gradients: list[Gradient]
    is_reached: list[tf.Tensor | None]  # by any replica. It is None where this replica knows that it is
    has_dense: list[tf.Tensor | None]  # whether a replica has passed a dense gradient as rows

    def settled(self, place: int, total: Gradient) -> Gradient:
        """Takes a sum over the replicas. A dense term makes it dense, which counts each row once."""
        if self.has_dense[place] is None:
            return total

        def parts(gradient: tf.IndexedSlices) -> list[tf.Tensor]:
            return [gradient.values, gradient.indices]

        found = tf.cond(self.has_dense[place], lambda: parts(sparse.merged(total)), lambda: parts(total))
        return tf.IndexedSlices(*found, total.dense_shape)


class Branches:
    def __init__(self, group: Group) -> None:
        self._group = group
        # For an optimizer, by the ids of its weights: whether each travels as rows in a traced step.
        self._kinds: weakref.WeakKeyDictionary[object, dict[tuple[int, ...], list[bool]]] = weakref.WeakKeyDictionary()
        self._held: dict[int, list[tuple[tf.Variable, tf.Tensor, tf.Tensor]]] = {}  # by replica. See `holding`

    def forget(self) -> None:
        """Has the workers agree again at their next trace, as a newcomer must."""
        self._kinds.clear()

    def terms(self, optimizer: keras.Optimizer, gradients: list[Gradient], given: list[keras.Variable]) -> Terms:
        """Every replica must call it. They may give different variables to an optimizer that is built."""
        found = {id(variable): gradient for variable, gradient in zip(given, gradients, strict=True)}
        variables = list({id(one): one for one in (*keras_optimizers.known_to(optimizer), *given)}.values())
        gradients = [found.get(id(variable)) for variable in variables]
        is_sparse = [isinstance(gradient, tf.IndexedSlices) for gradient in gradients]
        is_dense = [gradient is not None and not rows for gradient, rows in zip(gradients, is_sparse, strict=True)]
        known, key = self._kinds.setdefault(optimizer, {}), tuple(map(id, variables))
        if key not in known:
            with ThreadPoolExecutor(1) as pool:  # in which there is neither a trace nor a replica
                known[key] = pool.submit(self._agree, variables, is_sparse, is_dense).result()
        any_sparse, any_dense = tf.unstack(all_sum([tf.constant([is_sparse, is_dense], tf.float32)])[0] > 0)
        if tf.executing_eagerly():
            return _eager_terms(variables, gradients, any_sparse.numpy(), any_dense.numpy())
        reached = any_sparse | any_dense
        if not any(is_sparse) and not any(is_dense):
            tf.debugging.Assert(tf.reduce_any(reached), [UNREACHED])
        as_rows = [rows and not private.is_compiled() for rows in known[key]]
        return Terms(
            variables,
            list(map(_term, gradients, variables, as_rows)),
            [reached[place] if gradient is None else None for place, gradient in enumerate(gradients)],
            [any_dense[place] if rows else None for place, rows in enumerate(as_rows)],
        )

    def _agree(self, variables: list[keras.Variable], is_sparse: list[bool], is_dense: list[bool]) -> list[bool]:
        """A worker may trace its step again at any time, and alone. So what the first steps show holds from then on."""
        own = [[_whole_shape(variable) for variable in variables], is_sparse, is_dense]
        shapes, of_sparse, of_dense = zip(
            *map(json.loads, self._group.gather_bytes(json.dumps(own).encode())), strict=True
        )
        if any(one != shapes[0] for one in shapes):
            raise UsageError(
                "the workers give run.minimize different variables. Give all of them on every worker, or first call "
                "optimizer.build with all"
            )
        if not np.any([of_sparse, of_dense]) and self._group.rank.layout.devices == 1:
            raise UsageError(UNREACHED)
        found = zip(variables, np.any(of_sparse, 0), np.any(of_dense, 0), strict=True)
        return [not dense and bool(rows or _is_table(variable)) for variable, rows, dense in found]

    @contextlib.contextmanager
    def holding(self, optimizer: keras.Optimizer, terms: Terms) -> Iterator[None]:
        """Takes back what the block does to each weight that no replica has reached, and to its slots."""
        unsure = [pair for pair in zip(terms.variables, terms.is_reached, strict=True) if pair[1] is not None]
        slots = keras_optimizers.slots_by_weight(optimizer, terms.variables) if unsure else {}
        own = [(_replica_of(one), flag) for weight, flag in unsure for one in (weight, *slots.get(id(weight), ()))]
        self._held[private.local_replica()] = [(one, flag, one.read_value()) for one, flag in own]

        def average(stock: Function, *args: object) -> None:
            self._put_back()
            stock(*args)

        inners = keras_optimizers.innermost(optimizer) if isinstance(optimizer, keras.optimizers.Optimizer) else []
        with contextlib.ExitStack() as stack:
            for inner in inners if unsure else ():
                stack.enter_context(Patch.AVERAGE.around(average, on=inner))
            yield
        if not inners or not all(inner.use_ema for inner in inners):  # an average may have replaced the weights since
            self._put_back()
        del self._held[private.local_replica()]

    def _put_back(self) -> None:
        for variable, is_reached, before in self._held[private.local_replica()]:
            private.assign_handle(variable.handle, tf.where(is_reached, variable.read_value(), before))


def _replica_of(variable: keras.Variable) -> tf.Variable:
    return private.own_component(variable.value if isinstance(variable, keras.Variable) else variable)


def _is_table(variable: keras.Variable) -> bool:
    return shard.is_table if (shard := shard_of(variable)) else "embeddings" in variable.name


def _whole_shape(variable: keras.Variable) -> tuple[int, ...]:
    return shard.placement.shape if (shard := shard_of(variable)) else tuple(variable.shape)


def _eager_terms(
    variables: list[keras.Variable], gradients: list[Gradient], any_sparse: Sequence[bool], any_dense: Sequence[bool]
) -> Terms:
    terms = [
        _term(gradient, variable, not dense) if rows or dense else None
        for gradient, variable, rows, dense in zip(gradients, variables, any_sparse, any_dense, strict=True)
    ]
    if all(term is None for term in terms):
        raise UsageError(UNREACHED)
    return Terms(variables, terms, [None] * len(terms), [None] * len(terms))


def _term(gradient: Gradient, variable: keras.Variable, as_rows: bool) -> Gradient:
    shard = shard_of(variable)
    if shard and shard.is_table and gradient is not None and not isinstance(gradient, tf.IndexedSlices):
        return gradient  # which the update refuses
    if not as_rows:
        is_table = gradient is not None and shard and shard.is_table
        dense = tf.zeros(variable.shape, variable.dtype) if gradient is None else tf.convert_to_tensor(gradient)
        return dense if is_table else tf.ensure_shape(dense, variable.shape)
    shape = _whole_shape(variable) if shard and shard.is_table else tuple(variable.shape)
    if gradient is None:
        gradient = tf.zeros((0, *shape[1:]), variable.dtype)
    if not isinstance(gradient, tf.IndexedSlices):
        gradient = tf.IndexedSlices(gradient, tf.range(tf.shape(gradient)[0]))
    return tf.IndexedSlices(gradient.values, tf.cast(gradient.indices, tf.int64), tf.constant(shape, tf.int64))
