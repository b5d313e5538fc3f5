"""One worker's end of the collectives that run between the workers, outside the replicas."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from shardpoint.adapters import private
from shardpoint.format.dtypes import DTYPES, Array
from shardpoint.format.placement import Sharded
from shardpoint.format.slices import Slice
from shardpoint.group.collectives import from_carried, to_carried
from shardpoint.group.gathering import gather_by_sum
from shardpoint.group.rank import Rank
from shardpoint.group.ties import Ties
from shardpoint.objects.tensors import copy_slice

_GATHER_ELEMENTS = 8 << 20


@dataclass(eq=False)
class Group:
    """All workers must call the same methods in the same order, from their training threads.

    A process has one, whose rank may change from one attempt to the next.
    """

    strategy: tf.distribute.Strategy
    rank: Rank
    ties: Ties = field(default_factory=Ties)
    is_apart: bool = False  # Its workers did not start together, and have yet to finish a step.
    is_rehearsing: bool = False  # It needs no peers, and gathers as if every worker had what it has.

    @contextlib.contextmanager
    def rehearsing(self) -> Iterator[None]:
        self.is_rehearsing = True
        try:
            yield
        finally:
            self.is_rehearsing = False

    def add_up(self, array: Array) -> Array:
        """Sums an array over the workers."""
        if self.rank.layout.workers == 1:
            return array

        def share(context: tf.distribute.experimental.ValueContext) -> tf.Tensor:
            is_first = not context.replica_id_in_sync_group % self.rank.layout.devices
            return to_carried(tf.constant(array) if is_first else tf.zeros(array.shape, array.dtype))

        shares = self.strategy.experimental_distribute_values_from_function(share)
        total = self.strategy.reduce(tf.distribute.ReduceOp.SUM, shares, axis=None)
        return private.host_view(from_carried(total, tf.as_dtype(array.dtype)))

    def gather(self, numbers: Sequence[int]) -> Array:
        """Takes a few whole numbers from each worker, and gives all of them, with one row for each worker."""
        rows = np.zeros((self.rank.layout.workers, len(numbers)), np.int64)
        rows[slice(None) if self.is_rehearsing else self.rank.number] = numbers
        return rows if self.is_rehearsing else self.add_up(rows)

    def gather_bytes(self, data: bytes) -> list[bytes]:
        """Gives what each worker has passed."""
        if self.is_rehearsing:
            return [data] * self.rank.layout.workers
        return gather_by_sum(data, self.rank.number, self.gather([len(data)])[:, 0], self.add_up)

    def totals(self, arrays: Sequence[ArrayLike]) -> list[Array]:
        """Sums each array over the workers, in float64 and with one collective."""
        flat = np.concatenate([np.zeros(0), *(np.asarray(array, np.float64).ravel() for array in arrays)])
        flat = self.add_up(flat) if flat.size else flat
        parts = np.split(flat, np.cumsum([np.size(array) for array in arrays], dtype=np.int64))
        return [part.reshape(np.shape(array)) for part, array in zip(parts, arrays, strict=False)]

    def gather_on_first(self, tensor: tf.Tensor, placement: Sharded) -> Array | None:
        """Gives worker 0 the whole of a sharded tensor, a piece at a time. The others get None."""
        box, dtype = placement.box(self.rank.number), DTYPES[tensor.dtype.name].numpy
        everything = Slice.whole(placement.shape)
        whole = None if self.rank.number else np.empty(placement.shape, dtype)
        for piece in everything.cut(_GATHER_ELEMENTS):
            values = np.zeros(piece.shape, dtype)
            if common := piece.overlap(box):
                copy_slice(tensor, common.relative_to(box), values[common.index_in(piece)])
            values = self.add_up(values)
            if whole is not None:
                whole[piece.index_in(everything)] = values
        return whole
