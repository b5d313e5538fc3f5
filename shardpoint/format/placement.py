"""Where a tensor lives among the workers. Saves, restores, snapshots and updates all go by this."""

import enum
from dataclasses import dataclass

from shardpoint.format.dtypes import Shape
from shardpoint.format.slices import Slice


@dataclass(frozen=True)
class Replicated:
    """Every replica holds all of it, and they must be equal."""


@dataclass(frozen=True)
class Sharded:
    """Each worker holds one box of it, on each of its replicas."""

    shape: Shape  # of the whole
    axis: int
    workers: int

    def box(self, rank: int) -> Slice:
        own = part(self.shape[self.axis], rank, self.workers)
        return Slice.whole(self.shape).along(self.axis, own.start, own.stop - own.start)


class Reduction(enum.Enum):
    """Says how values that differ by replica become one."""

    MEAN = enum.auto()
    SUM = enum.auto()
    FIRST = enum.auto()
    SEED = enum.auto()  # Keras's [seed, counter]: each replica draws a stream of its own
    GENERATOR = enum.auto()  # tf.random.Generator's [counter..., key]


@dataclass(frozen=True)
class PerReplica:
    reduction: Reduction


@dataclass(frozen=True)
class PerWorker:
    """Each worker has its own, which is read and written whole: a lookup table, an iterator or Python state."""


Placement = Replicated | Sharded | PerReplica | PerWorker

REPLICATED = Replicated()
MEAN = PerReplica(Reduction.MEAN)


def part(length: int, rank: int, workers: int) -> slice:
    """Gives one worker's part of a range. The last workers may have less, or nothing."""
    each = -(-length // workers)
    return slice(min(rank * each, length), min((rank + 1) * each, length))
