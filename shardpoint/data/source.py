"""What the loop needs of any kind of data, and what the kinds share."""

import contextvars
import itertools
import logging
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import tensorflow as tf
from crc32c import crc32c

from shardpoint.adapters import private
from shardpoint.data.files import changes
from shardpoint.errors import UsageError
from shardpoint.format.dtypes import Nest
from shardpoint.format.manifest import Progress
from shardpoint.group.rank import Rank
from shardpoint.group.workers import Group
from shardpoint.protocol.worker import Feed

logger = logging.getLogger("shardpoint")

T = TypeVar("T")
Transform = Callable[[Nest, int], Nest]

_AHEAD = 2
_ON_DEVICES = (tf.int64, tf.uint8, tf.bool)  # beside floats
_END: Any = object()

# Inside a run: what is being read ahead for its loop. A reading may outlast the iterator that asked for it.
readings: contextvars.ContextVar[weakref.WeakSet[Future[Any]] | None] = contextvars.ContextVar("readings", default=None)


class Spot(NamedTuple):
    """Says which batch of the data one is, in the same way on every worker and after a resume."""

    passes: int = 0  # that came before
    position: int = 0

    def __str__(self) -> str:
        return f"batch {self.position + 1} of pass {self.passes + 1}"


@dataclass(frozen=True)
class Consumer:
    group: Group
    seed: int
    afresh: Sequence[str] = ()  # recovery.afresh_on_resize
    may_resize: bool = False
    cores: int = 1  # that this worker may use
    feed: Feed | None = None
    # The last thing done to a share, ahead of the loop. It is also given the numbers that its draws must follow from.
    prepare: Callable[[Nest, tuple[int, ...]], Nest] = lambda share, key: share
    takes_unequal_parts: bool = False
    is_fit: bool = False  # then a pass ends with a short batch, and the loop calls a PyDataset's hooks
    has_epoch_hooks: bool = False  # whether a callback runs before an epoch, and so may change the data
    made: dict[object, Any] | None = None  # by the program's functions, for a loop that may begin again in place

    @property
    def rank(self) -> Rank:
        return self.group.rank

    def deliver(self, shares: Sequence[Nest], spot: Spot) -> list[Nest]:
        """Prepares the share of each of this worker's replicas, and copies it to that replica's device."""
        devices = self.group.strategy.extended.worker_devices
        numbered = enumerate(zip(shares, devices, strict=False), self.rank.number * len(devices))
        return [_on_device(self.prepare(share, (*spot, replica)), device) for replica, (share, device) in numbered]

    def say(self, message: str, *values: object) -> None:
        if self.rank.number == 0:
            logger.info(message, *values)

    def warn(self, message: str, *values: object) -> None:
        if self.rank.number == 0:
            logger.warning(message, *values)


def _on_device(share: Nest, device: str) -> Nest:
    """Strings, int32 and ragged or sparse tensors stay on the host, where TensorFlow's kernels expect them."""

    def copied(part: tf.Tensor) -> tf.Tensor:
        is_dense = isinstance(part, tf.Tensor) and (part.dtype.is_floating or part.dtype in _ON_DEVICES)
        return tf.identity(part) if is_dense else part

    if private.is_host(device):
        return share
    with tf.device(device):
        return each(copied, share)


class Batch(NamedTuple):
    """Holds this worker's part of one global batch."""

    shares: list[Nest]  # for each of its replicas. An empty share holds a stand-in, to take part in collectives
    sizes: list[int]
    total: int  # examples, on all workers
    ends_pass: bool
    after: dict[str, Any]  # the fields of Progress that change once it has been trained on
    describe: Callable[[], str] = str  # says which batch it is, for people
    whole: Callable[[], Nest] | None = None  # gives the global batch, if every worker has read the same
    is_cut: bool = True  # A batch whose parts differ in length is not cut: all of it is the first replica's share.


class Epochs(NamedTuple):
    """Says where the epochs of run.fit end. Hooks run between two, so none is read before the loop asks for it."""

    done: int  # steps of the one under way
    steps: int | None  # after which one ends, unless the pass does first


class Identity(NamedTuple):
    examples: int | None
    files: str | None
    prints: list[int]

    @classmethod
    def of(cls, progress: Progress) -> "Identity":
        return cls(progress.examples, progress.files, progress.prints)

    @property
    def checksum(self) -> int:
        return crc32c(repr(tuple(self)).encode())

    def change_since(self, before: "Identity") -> str:
        """Gives empty text if nothing is known to have changed."""
        if self.files and before.files and (found := changes(before.files, self.files)):
            return found
        if self.examples and before.examples and self.examples != before.examples:
            return f"there were {before.examples:,} examples, and are now {self.examples:,}"
        return "the examples or their files differ" * bool(before.prints and self.prints != before.prints)


class Source(Protocol):
    """Batches for all workers, pass after pass. Every worker makes the same calls."""

    steps: int | None  # in a pass, if that is known
    state: Any  # to be saved with the run, if Progress is not enough
    runs_python: bool  # whether its batches may depend on the program's Python values
    starts_anew: bool  # whether it has given up the pass that was under way, as its data or its order is another

    def first(self) -> Batch:
        """Gives a batch to build a model with. It does not count as read."""

    def adopt(self, progress: Progress, is_reseeded: bool) -> Progress:
        """Takes over the stored position, in such a way that each later pass is whole."""

    def identity(self) -> Identity:
        """Describes the data as a checkpoint does. Only worker 0's counts."""

    def variables(self) -> list[tf.Variable]:
        """Gives the variables that its batches depend on."""

    def read(self, progress: Progress, most: int, epochs: Epochs | None = None) -> Iterator[Batch]:
        """Gives the batches from that position on. It has found the position by the time it returns."""

    def skip(self, passes: int) -> None:
        """Behaves from now on as if so many passes had been begun."""

    def one_pass(self, most: int | None = None) -> Iterator[Batch]:
        """Gives each example once, for an evaluation."""


def each(function: Callable[[Nest], Nest], structure: Nest) -> Nest:
    """Lists are columns here, not structure. None stays as it is."""
    if isinstance(structure, Mapping):
        return {key: each(function, value) for key, value in structure.items()}
    if isinstance(structure, tuple):
        values = [each(function, value) for value in structure]
        return type(structure)(*values) if hasattr(structure, "_fields") else tuple(values)
    return None if structure is None else function(structure)


def leaves(structure: Nest) -> list[tf.Tensor]:
    found: list[tf.Tensor] = []
    each(found.append, structure)
    return found


def tensors(share: Nest) -> Nest:
    def convert(part: tf.Tensor) -> tf.Tensor:
        try:
            return part if tf.is_tensor(part) else tf.convert_to_tensor(part)
        except (TypeError, ValueError) as error:
            raise UsageError(f"a batch holds what no tensor can. Convert it in map=: {error}") from error

    return each(convert, share)


def rows(batch: Nest, start: int, stop: int) -> Nest:
    def cut(part: tf.Tensor) -> tf.Tensor:
        if isinstance(part, tf.SparseTensor):
            rest = part.dense_shape[1:].numpy().tolist()
            return tf.sparse.slice(part, [start, *[0] * len(rest)], [stop - start, *rest])
        return part[start:stop]

    return each(cut, batch)


def replica_ranges(size: int, rank: Rank) -> list[tuple[int, int]]:
    """Gives each of this worker's replicas its range of a global batch. The first ones take the remainder."""
    least, more = divmod(size, rank.layout.replicas)
    first = rank.number * rank.layout.devices
    return list(itertools.pairwise(r * least + min(r, more) for r in range(first, first + rank.layout.devices + 1)))


def distribute(strategy: tf.distribute.Strategy, shares: list[Nest]) -> Nest:
    if len(shares) == 1:
        return shares[0]
    return strategy.experimental_distribute_values_from_function(
        lambda context: shares[context.replica_id_in_sync_group % len(shares)]
    )


def prefetched(items: Iterator[T]) -> Iterator[T]:
    """A thread makes them, a few ahead of the caller."""

    def make() -> T:
        with tf.device(private.HOST):
            return next(items, _END)

    def ask() -> Future[T]:
        reading = pool.submit(make)
        if (noted := readings.get()) is not None:
            noted.add(reading)
        return reading

    pool = ThreadPoolExecutor(1, "shardpoint-input")
    try:
        ahead = deque(ask() for _ in range(_AHEAD))
        while (item := ahead.popleft().result()) is not _END:
            ahead.append(ask())
            yield item
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def by_epoch(plans: Iterator[T], epochs: Epochs, ends_pass: Callable[[T], bool]) -> Iterator[Iterator[T]]:
    """Takes a plan for each batch, and gives those of one epoch after another. It never looks past an epoch's end."""

    def rest(first: T, done: int) -> Iterator[T]:
        for count, plan in enumerate(itertools.chain([first], plans), done + 1):
            yield plan
            if ends_pass(plan) or (epochs.steps and count >= epochs.steps):
                return

    return map(rest, plans, itertools.chain([epochs.done], itertools.repeat(0)))


def is_within_pass(progress: Progress) -> bool:
    return bool(progress.position % progress.examples if progress.examples else progress.position)


def at_next_pass(progress: Progress, examples: int | None, consumer: Consumer, reason: str) -> Progress:
    """Gives up the pass under way, if any. Without `examples`, the position then counts batches."""
    if is_within := is_within_pass(progress):
        consumer.say("%s, so the pass over the data that was under way begins again", reason)
    done = progress.epochs_done + is_within
    place = {"position": done * (examples or 0), "passes": None if examples else done, "examples": examples}
    return progress.model_copy(update={**place, "earlier": None, "last_batch": []})
