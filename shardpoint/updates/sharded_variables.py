"""Variables of which each worker holds one box: making them, and making them whole for an export."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from shardpoint.adapters import keras_objects, private
from shardpoint.adapters.handles import read_replica
from shardpoint.errors import UsageError
from shardpoint.format.dtypes import DTYPES, ENCODED
from shardpoint.format.placement import Sharded, part
from shardpoint.group.collectives import outside_scope
from shardpoint.group.workers import Group
from shardpoint.objects.resources import Shard, mark, shard_of
from shardpoint.objects.tensors import RestoreBuffer
from shardpoint.objects.walk import ObjectGraph
from shardpoint.updates import first_values


class ShardedVariables:
    def __init__(self, group: Group, seed: int) -> None:
        self._group, self._strategy, self._seed = group, group.strategy, seed
        self._numbers = itertools.count()
        self._is_whole = False

    def part(self, length: int) -> slice:
        (length,) = _lengths([length], "run.part takes a length")
        return (
            slice(0, length)
            if self._is_whole
            else part(length, self._group.rank.number, self._group.rank.layout.workers)
        )

    def make(
        self, shape: Sequence[int], axis: int, initializer: str | keras.Initializer, dtype: str, trainable: bool
    ) -> keras.Variable:
        whole, dtype = _lengths(shape, "a sharded variable needs a shape"), keras.backend.standardize_dtype(dtype)
        if not isinstance(axis, int | np.integer) or not -len(whole) <= axis < len(whole):
            raise UsageError(f"a variable of shape {list(whole)} has no axis {axis!r} to be sharded along")
        if dtype not in DTYPES or dtype in ENCODED:
            raise UsageError(f"a sharded variable holds numbers, and not {dtype}")
        placement = Sharded(whole, int(axis) % len(whole), self._group.rank.layout.workers)
        box, number = placement.box(self._group.rank.number), next(self._numbers)
        try:
            initializer = keras.initializers.get(initializer)
        except ValueError as error:
            raise UsageError(f"a sharded variable cannot start from that initializer: {error}") from None
        with keras_objects.born_at_once():
            buffer = RestoreBuffer.allocate(dtype, box.shape)
            first_values.fill(buffer.array, box, whole, initializer, [self._seed, 1 << 32, number])
            first = buffer.finished()
            scope = contextlib.nullcontext() if tf.distribute.has_strategy() else self._strategy.scope()
            with scope, private.without_broadcast(self._strategy):
                variable = keras.Variable(lambda *_, **__: first, box.shape, dtype, trainable, name=f"sharded_{number}")
        mark(variable, Shard(placement, box, name=f"variable {number}"))
        return variable

    @contextlib.contextmanager
    def as_whole(self, live: ObjectGraph) -> Iterator[None]:
        """Meanwhile worker 0 holds each in a plain variable, and its part is everything. All workers must call this."""
        in_optimizers = live.graph.below_optimizers()
        with contextlib.ExitStack() as stack:
            for node, variable in enumerate(live.objects):
                if isinstance(variable, keras.Variable) and node not in in_optimizers and (shard := shard_of(variable)):
                    own = read_replica(private.components(keras_objects.backend_variable(variable))[0])
                    whole = self._group.gather_on_first(own, shard.placement)
                    if whole is not None or shard.is_table:  # any rows will do for a table's graph that is thrown away
                        value = own[:1] if whole is None else whole
                        plain = outside_scope(
                            functools.partial(tf.Variable, value, variable.trainable, name=variable.name)
                        )
                        stack.enter_context(keras_objects.holding(variable, plain))
            self._is_whole = not self._group.rank.number
            try:
                yield
            finally:
                self._is_whole = False


def of_users(things: Sequence[object]) -> list[keras.Variable]:
    shards = ((one, shard_of(one)) for one in things if isinstance(one, keras.Variable))
    return [one for one, shard in shards if shard and not shard.is_table and shard.placement.workers > 1]


def _lengths(given: Any, need: str) -> tuple[int, ...]:
    with contextlib.suppress(TypeError):
        if min(lengths := tuple(map(operator.index, given)), default=0) >= 0:
            return lengths
    raise UsageError(f"{need} of whole numbers, and not {given!r}")
