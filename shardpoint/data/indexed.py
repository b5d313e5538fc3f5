"""The source for examples that have an index: one number says where in them a run is."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from shardpoint.data import files
from shardpoint.data.examples import Examples
from shardpoint.data.mapping import Mapper
from shardpoint.data.prints import are_of_other_rows
from shardpoint.data.shuffle import Blocks, example_indices, example_seeds, lanes_for
from shardpoint.data.source import (
    Batch,
    Consumer,
    Epochs,
    Identity,
    Spot,
    Transform,
    at_next_pass,
    by_epoch,
    is_within_pass,
    prefetched,
    replica_ranges,
    tensors,
)
from shardpoint.data.stacking import Stacker
from shardpoint.errors import DivergedError
from shardpoint.format.dtypes import Array
from shardpoint.format.manifest import Earlier, Progress

_AS_STORED = "as stored"
_COMPARED = 16  # columns, between the workers
_WELL_MIXED_LANES = 16
_NAMED_EXAMPLES = 4096
_GROUP_EXAMPLES, _GROUP_BYTES = 4096, 8 << 20


class _Plan(NamedTuple):
    span: range  # the positions of the global batch
    shares: list[Array]  # of each replica
    sizes: list[int]


class Indexed:
    """Each batch has `batch_size` examples, and may span two epochs. In run.fit it ends with its epoch."""

    state = None
    starts_anew = False

    def __init__(
        self, examples: Examples, batch_size: int, transform: Transform | None, shuffle: Any, consumer: Consumer
    ) -> None:
        self._transform, self._consumer, self.batch_size, self.length = transform, consumer, batch_size, examples.length
        self.steps: int | None = -(-examples.length // batch_size)
        self.runs_python = transform is not None or examples.runs_python
        self._order = None if shuffle else _AS_STORED
        self._blocks: Blocks | None = None
        self._earlier: Earlier | None = None
        self._earlier_blocks: Blocks | None = None
        self._group = 1  # how many batches are fetched together
        if examples.files and (shuffle is not True or not all(one.has_random_access for one in examples.files)):
            chunked, examples = examples.files[0], examples.in_chunks()
            fitting = min(_GROUP_EXAMPLES, _GROUP_BYTES * len(chunked) // int(chunked.sizes.sum()))
            self._group = max(fitting // batch_size, 1)
            if shuffle:
                starts = np.unique(np.clip(chunked.starts - examples.first, 0, examples.length))
                self._use_blocks(starts, chunked.sizes)
        self._examples, self._mapper = examples, transform and Mapper(transform, consumer.cores)

    @functools.cached_property
    def _stacker(self) -> Stacker:
        return self._examples.stacker(self._transform)

    @functools.cached_property
    def _prints(self) -> list[int]:
        return self._examples.prints(self.length)

    @functools.cached_property
    def _listing(self) -> str | None:
        listed = [file for one in self._examples.files for file in one.files]
        return files.listing(listed) if listed else None

    def _use_blocks(self, starts: Array, sizes: Array) -> None:
        lanes = lanes_for(sizes)
        self._blocks, self._order = Blocks(self._consumer.seed, starts, lanes), f"blocks in {lanes} lanes"
        if lanes < _WELL_MIXED_LANES:
            self._consumer.warn(
                "the files are read in pieces of up to %d MB, so a batch mixes only %d of them. That is enough if the "
                "files are shuffled already. If not, write them with smaller row groups", sizes.max() >> 20, lanes,
            )  # fmt: skip

    def first(self) -> Batch:
        plan = self._plan(range(self._next_stop(0)))
        return self._batch(plan, self._examples, [np.arange(len(share)) % self.length for share in plan.shares])

    def adopt(self, progress: Progress, is_reseeded: bool) -> Progress:
        consumer, before = self._consumer, progress.examples
        reason = self._why_position_is_void(progress, is_reseeded)
        if self._agreed(bool(reason)):
            self.starts_anew = is_within_pass(progress)
            progress = at_next_pass(progress, self.length, consumer, reason)
        elif before and before < self.length:
            progress = self._grown(progress, before)
        if self._listing and progress.files and (changes := files.changes(progress.files, self._listing)):
            consumer.say("The files are not those that the checkpoint was trained on: %s", changes)
        if progress.batch_size not in (None, self.batch_size):
            consumer.say("The batch size was %d and is now %d", progress.batch_size, self.batch_size)
        earlier = progress.earlier
        self._earlier = earlier if earlier and progress.position // self.length == earlier.epoch else None
        self._earlier_blocks = self._blocks.of_first(self._earlier.examples) if self._earlier and self._blocks else None
        now = {"examples": self.length, "batch_size": self.batch_size, "files": self._listing, "prints": self._prints}
        return progress.model_copy(update={**now, "order": self._order, "earlier": self._earlier})

    def _why_position_is_void(self, progress: Progress, is_reseeded: bool) -> str:
        """Gives empty text if the examples are the same, or are known to begin with the stored ones."""
        before = progress.examples
        if before is None:
            return "The data is of another kind" * (progress.passes is not None)
        if progress.order != self._order or (is_reseeded and self._order != _AS_STORED):
            return "The examples come in another order"
        if before > self.length:
            return f"There were {before:,} examples, and are now {self.length:,}"
        prints = self._prints if before == self.length else self._examples.prints(before)
        if self._listing and progress.files:
            is_prefix = self._listing.startswith(f"{progress.files}\n")
            holds = files.names(self._listing) == files.names(progress.files) if before == self.length else is_prefix
        elif before == self.length:
            holds = not are_of_other_rows(prints, progress.prints)
        else:
            holds = prints == progress.prints and any(one & 1 for one in prints)
        return "" if holds else f"The {self.length:,} examples are not known to begin with the {before:,} earlier ones"

    def _agreed(self, is_void: bool) -> bool:
        """Goes by worker 0, whose files a checkpoint lists. It raises if the workers' examples differ."""
        prints = [*self._prints, *[0] * _COMPARED][:_COMPARED]
        first, *others = self._consumer.group.gather([is_void, self.length, *prints]).tolist()
        for rank, notes in enumerate(others, 1):
            if notes[1] != first[1] or are_of_other_rows(notes[2:], first[2:]):
                raise DivergedError(
                    f"workers 0 and {rank} have different examples, or have them in another order. Every worker must "
                    "load all examples, and Shardpoint shares them out. Give each split and shuffle a seed"
                )
        return bool(first[0])

    def _grown(self, progress: Progress, before: int) -> Progress:
        """The rest of the epoch under way takes the last positions of an epoch of the new length."""
        epoch, within = divmod(progress.position, before)
        if not within:
            return progress.model_copy(update={"position": epoch * self.length, "earlier": None})
        self._consumer.say("There are now %d examples. The epoch under way ends on the earlier %d", self.length, before)
        is_shortened = progress.earlier and progress.earlier.epoch == epoch
        earlier = progress.earlier if is_shortened else Earlier(epoch=epoch, examples=before)
        return progress.model_copy(
            update={"position": (epoch + 1) * self.length - (before - within), "earlier": earlier}
        )

    def identity(self) -> Identity:
        return Identity(self.length, self._listing, self._prints)

    def skip(self, passes: int) -> None:
        pass

    def variables(self) -> list[tf.Variable]:
        return []

    def read(self, progress: Progress, most: int, epochs: Epochs | None = None) -> Iterator[Batch]:
        def spans(start: int) -> Iterator[range]:
            for _ in range(most):
                yield (span := range(start, self._next_stop(start)))
                start = span.stop

        planned = spans(progress.position)
        groups = by_epoch(planned, epochs, lambda span: not span.stop % self.length) if epochs else [planned]
        return (batch for group in groups for batch in prefetched(self._batches(group)))

    def one_pass(self, most: int | None = None) -> Iterator[Batch]:
        starts = range(0, self.length, self.batch_size)[:most]
        return prefetched(self._batches(range(start, min(start + self.batch_size, self.length)) for start in starts))

    def _next_stop(self, start: int) -> int:
        stop = start + self.batch_size
        return min(stop, (start // self.length + 1) * self.length) if self._consumer.is_fit else stop

    def _plan(self, span: range) -> _Plan:
        positions = np.arange(span.start, span.stop, dtype=np.int64)
        positions = self._blocks.arranged(positions) if self._blocks else positions
        ranges = replica_ranges(len(span), self._consumer.rank)
        shares = [positions[start:stop] if stop > start else positions[-1:] for start, stop in ranges]
        return _Plan(span, shares, [stop - start for start, stop in ranges])

    def _indices(self, positions: Array) -> Array:
        if self._earlier is None:
            return self._in_order(positions, self.length, self._blocks)
        epochs, length = self._earlier.epoch + 1, self._earlier.examples
        is_earlier, indices = positions < epochs * self.length, np.empty(len(positions), np.int64)
        moved = positions[is_earlier] - epochs * (self.length - length)
        indices[is_earlier] = self._in_order(moved, length, self._earlier_blocks)
        indices[~is_earlier] = self._in_order(positions[~is_earlier], self.length, self._blocks)
        return indices

    def _in_order(self, positions: Array, length: int, blocks: Blocks | None) -> Array:
        if blocks and len(positions):
            return blocks.indices(positions)
        return positions % length if self._order else example_indices(self._consumer.seed, length, positions)

    def _groups(self, spans: Iterator[range]) -> Iterator[tuple[list[_Plan], Array]]:
        while plans := list(map(self._plan, itertools.islice(spans, self._group))):
            indices = self._indices(np.concatenate([share for plan in plans for share in plan.shares]))
            self._examples.expect(indices)
            yield plans, indices

    def _batches(self, spans: Iterator[range]) -> Iterator[Batch]:
        """The chunks of one group of batches are on their way while the group before it is used."""
        for group, _ in itertools.pairwise(itertools.chain(self._groups(spans), [None])):
            assert group is not None
            (plans, indices), examples, done = group, self._examples, 0
            if len(plans) > 1:
                examples, indices = examples.fetched(indices), np.arange(len(indices))
            for plan in plans:
                own = [indices[done : (done := done + len(share))] for share in plan.shares]
                yield self._batch(plan, examples, own)

    def _batch(self, plan: _Plan, examples: Examples, indices: list[Array]) -> Batch:
        consumer, mapper, span = self._consumer, self._mapper, plan.span
        shares = [
            examples.batch(
                own, self._stacker, mapper, example_seeds(consumer.seed, positions).tolist() if mapper else ()
            )
            for own, positions in zip(indices, plan.shares, strict=True)
        ]
        ends_pass = span.stop // self.length > span.start // self.length
        prepared = consumer.deliver(list(map(tensors, shares)), Spot(*divmod(span.start, self.length)))
        return Batch(prepared, plan.sizes, len(span), ends_pass, {"position": span.stop}, lambda: self._describe(span))

    def _describe(self, span: range) -> str:
        indices = np.sort(self._indices(np.arange(span.start, span.stop, dtype=np.int64))) + self._examples.first
        more = f" and {len(span) - _NAMED_EXAMPLES:,} more" * (len(span) > _NAMED_EXAMPLES)
        return f"the examples with the indices {', '.join(map(str, indices[:_NAMED_EXAMPLES]))}{more}"
