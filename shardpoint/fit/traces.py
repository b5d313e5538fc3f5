"""The traces of a step for the whole batch. A worker keeps them from one attempt to the next, where they still hold."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import keras
import tensorflow as tf
from crc32c import crc32c

from shardpoint.adapters import graphs
from shardpoint.fit.shapes import Shapes
from shardpoint.format.dtypes import Nest
from shardpoint.format.values import encode
from shardpoint.objects.tensors import to_value
from shardpoint.split.function import SplitFunction
from shardpoint.split.tracing import Deferred


@dataclass
class Trace:
    function: tf.types.experimental.ConcreteFunction
    deferred: dict[tf.Operation, Deferred]
    is_earlier: bool = False  # it was made before this attempt, when Python's values may have been other ones
    # By the layout of its inputs: the replicas' copy, and a checksum of the values that its fingerprint leaves out.
    splits: dict[Hashable, tuple[SplitFunction, int]] = field(default_factory=dict)

    def has_seeds(self, streams: Sequence[tf.Variable]) -> bool:
        """Tells whether it draws from a stream that is not saved, and that each attempt seeds anew."""
        used = set(map(id, graphs.replicas_used(self.function)))
        return graphs.draws(self.function.graph) or not used.isdisjoint(map(id, streams))

    def checksum(self, optimizers: Sequence[keras.Optimizer]) -> int:
        """Covers its large constants, and the optimizers' settings, which only the replicas' copy has."""
        captured = (one for one in self.function.graph.external_captures if one.dtype not in (tf.resource, tf.variant))
        holders = (holder for one in optimizers for holder in (one, vars(one).get("_learning_rate")))
        settings = [
            sorted(item for item in vars(holder).items() if isinstance(item[1], int | float) and item[0][0] != "_")
            for holder in holders
            if hasattr(holder, "get_config")
        ]
        return crc32c(repr(([encode(to_value(one)).crc for one in captured], settings)).encode())


class Traces(Shapes):
    """All workers must choose alike.

    So the choice follows from the run's batches, and not from the traces that a worker happens to have, as
    tf.function's does.
    """

    def __init__(self, make: Callable[[Nest], Trace], relaxes: bool) -> None:
        super().__init__(relaxes)
        self._make, self._made = make, dict[str, Trace]()

    def of(self, spec: Nest, afresh: bool = False) -> Trace:
        chosen = self.choose(spec)
        if afresh or repr(chosen) not in self._made:
            self._made[repr(chosen)] = self._make(chosen)
        return self._made[repr(chosen)]

    def begin_attempt(self, holds: Callable[[Trace], bool], keeps_splits: bool) -> None:
        self.chosen, self._made = [], {key: trace for key, trace in self._made.items() if holds(trace)}
        for trace in self._made.values():
            trace.is_earlier, trace.splits = True, trace.splits if keeps_splits else {}
