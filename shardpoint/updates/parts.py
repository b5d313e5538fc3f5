"""Reading a sharded variable whole on one worker, while the others do something else.

The reader asks each other worker for its part. A worker answers only once it has caught up with the reader, and cannot
train on without it. So all parts are of the same moment.
"""

import time

import keras
import numpy as np
import tensorflow as tf

from shardpoint.adapters import keras_objects, private
from shardpoint.adapters.handles import read_replica
from shardpoint.adapters.patches import Function, Patch, Scope
from shardpoint.errors import UsageError
from shardpoint.format.dtypes import DTYPES, Array
from shardpoint.format.slices import Slice
from shardpoint.group.workers import Group
from shardpoint.objects.resources import Shard, named_parts, shard_of
from shardpoint.objects.tensors import RestoreBuffer, copy_slice
from shardpoint.protocol.messages import PartWanted
from shardpoint.protocol.worker import PartAnswer, Peers

_PIECE_ELEMENTS = 8 << 20
_POLL_SECONDS = 0.02


def spread_shard(variable: keras.Variable) -> Shard | None:
    """Gives the shard of a table, a sharded variable or one of their slots, if other workers hold a part too."""
    shard = shard_of(variable)
    return shard if shard and shard.name and shard.placement.workers > 1 else None


class Parts:
    """Holds one worker's end of those requests, as a reader and as a holder."""

    def __init__(self, group: Group) -> None:
        self._group, self._strategy = group, group.strategy
        self._peers: Peers | None = None  # which a standby lacks
        self._is_reading = False
        # By name: the number of meetings before its last direct write, and the writes since the last of those.
        self._writes: dict[str, tuple[int, int]] = {}

    def installed(self) -> Scope:
        return Patch.DIRECT_WRITE.around(self._write, on=self._strategy.extended)

    def attach(self, peers: Peers) -> None:
        self._peers, self._writes = peers, {}
        peers.answer_with(self._answer)

    def _meetings(self) -> int:
        """Counts the collectives and the requests to the coordinator that this worker has begun. Each waits for all."""
        return private.collectives_begun(self._strategy) + (self._peers.asked if self._peers else 0)

    def _writes_since(self, name: str, meetings: int) -> int:
        before, count = self._writes.get(name, (-1, 0))
        return count if before == meetings else 0

    def _write(self, stock: Function, variable: tf.Variable, *args: object, **kwargs: object) -> object:
        """Counts the writes to a sharded variable that are made outside a tf.function."""
        if tf.executing_eagerly() and (shard := spread_shard(variable)):
            meetings = self._meetings()
            self._writes[shard.name] = meetings, self._writes_since(shard.name, meetings) + 1
        return stock(variable, *args, **kwargs)

    def read(self, variable: keras.Variable) -> tf.Tensor:
        """Gives the whole value of a Keras variable, as a tensor on the host."""
        shard, replica = spread_shard(variable), private.components(keras_objects.backend_variable(variable))[0]
        assert shard is not None
        self._group.ties.meet()
        whole, meetings = RestoreBuffer.allocate(replica.dtype.name, shard.placement.shape), self._meetings()
        self._is_reading = True
        try:
            for rank, box in enumerate(map(shard.placement.box, range(shard.placement.workers))):
                for piece in box.cut(_PIECE_ELEMENTS) if box.size else ():
                    wanted = PartWanted(shard.name, piece, meetings, self._writes_since(shard.name, meetings))
                    whole.array[piece.index_in(Slice.whole(whole.array.shape))] = self._fetch(rank, wanted, variable)
        finally:
            self._is_reading = False
        return whole.finished()

    def _fetch(self, rank: int, wanted: PartWanted, variable: keras.Variable) -> Array:
        assert self._peers is not None
        is_own = rank == self._peers.rank
        while (found := self._answer(wanted) if is_own else self._peers.fetch(rank, wanted)) is None:
            time.sleep(_POLL_SECONDS)
        if isinstance(found, str):
            raise UsageError(
                f"{variable.path} cannot be read whole here, as worker {rank} {found}. Make this call on every worker, "
                "or call run.evaluate or run.export instead"
            )
        return found

    def _answer(self, wanted: PartWanted) -> PartAnswer:
        """Answers another worker's request, on any thread."""
        meetings = self._meetings()
        is_beside = self._is_reading and self._writes_since(wanted.name, meetings) >= wanted.writes
        if not (meetings > wanted.meetings or (meetings == wanted.meetings and is_beside)):
            return None
        variable = named_parts.get(wanted.name)
        if variable is None or (shard := shard_of(variable)) is None:
            return "has not made it yet"
        tensor = read_replica(private.components(variable)[0])
        if self._writes_since(wanted.name, wanted.meetings) > wanted.writes:
            return "has gone on and assigned its part"
        values = np.empty(wanted.piece.shape, DTYPES[tensor.dtype.name].numpy)
        with tf.device(private.HOST):
            copy_slice(tensor, wanted.piece.relative_to(shard.box), values)
        return values
