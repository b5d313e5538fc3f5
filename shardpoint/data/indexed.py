"""The source for examples that have an index: one number says where in them a run is."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from shardpoint.data import files
from shardpoint.data.examples import Examples
from shardpoint.data.shuffle import Blocks, example_indices, example_seeds, lanes_for
from shardpoint.data.source import Batch, Consumer, Transform, in_order_of, prefetched, replica_ranges, tensors
from shardpoint.format.dtypes import Array
from shardpoint.format.manifest import Progress

_WELL_MIXED_LANES = 16
_NAMED_EXAMPLES = 4096
_GROUP_EXAMPLES, _GROUP_BYTES = 4096, 8 << 20


class _Plan(NamedTuple):
    span: range  # the positions of the global batch
    shares: list[Array]  # of each replica
    sizes: list[int]


class Indexed:
    """Each batch has `batch_size` examples, and may span two epochs."""

    state = None

    def __init__(
        self, examples: Examples, batch_size: int, transform: Transform | None, shuffle: Any, consumer: Consumer
    ) -> None:
        self._transform, self._consumer, self.batch_size, self.length = transform, consumer, batch_size, examples.length
        self.steps: int | None = -(-examples.length // batch_size)
        self._order = None if shuffle else "as stored"
        self._blocks: Blocks | None = None
        self._group = 1  # how many batches are fetched together
        if examples.files and (shuffle is not True or not all(one.has_random_access for one in examples.files)):
            chunked, examples = examples.files[0], examples.in_chunks()
            fitting = min(_GROUP_EXAMPLES, _GROUP_BYTES * len(chunked) // int(chunked.sizes.sum()))
            self._group = max(fitting // batch_size, 1)
            if shuffle:
                starts = np.unique(np.clip(chunked.starts - examples.first, 0, examples.length))
                self._use_blocks(starts, chunked.sizes)
        self._examples = examples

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

    def adopt(self, progress: Progress) -> Progress:
        progress = in_order_of(progress, self._order, False, self._consumer)
        sizes = (
            ("batch size", progress.batch_size, self.batch_size),
            ("number of examples", progress.examples, self.length),
        )
        for name, before, now in sizes:
            if before not in (None, now):
                self._consumer.warn(
                    "the %s was %d and is now %d. The new one wins, from example %d on; go back to %d to see the "
                    "batches of an uninterrupted run", name, before, now, progress.position, before,
                )  # fmt: skip
        listed = [file for one in self._examples.files for file in one.files]
        listing = files.listing(listed) if listed and not self._consumer.rank.number else None  # worker 0's is stored
        if listing and progress.files and (changes := files.changes(progress.files, listing)):
            self._consumer.warn("the files are not those that the checkpoint was trained on: %s", changes)
        return progress.model_copy(update={"examples": self.length, "batch_size": self.batch_size, "files": listing})

    def skip(self, passes: int) -> None:
        pass

    def read(self, progress: Progress, most: int) -> Iterator[Batch]:
        def spans(start: int) -> Iterator[range]:
            for _ in range(most):
                yield (span := range(start, self._next_stop(start)))
                start = span.stop

        return prefetched(self._batches(spans(progress.position)))

    def one_pass(self, most: int | None = None) -> Iterator[Batch]:
        starts = range(0, self.length, self.batch_size)[:most]
        return prefetched(self._batches(range(start, min(start + self.batch_size, self.length)) for start in starts))

    def _next_stop(self, start: int) -> int:
        return start + self.batch_size

    def _plan(self, span: range) -> _Plan:
        positions = np.arange(span.start, span.stop, dtype=np.int64)
        positions = self._blocks.arranged(positions) if self._blocks else positions
        ranges = replica_ranges(len(span), self._consumer.rank)
        shares = [positions[start:stop] if stop > start else positions[-1:] for start, stop in ranges]
        return _Plan(span, shares, [stop - start for start, stop in ranges])

    def _indices(self, positions: Array) -> Array:
        if self._blocks:
            return self._blocks.indices(positions)
        return positions % self.length if self._order else example_indices(self._consumer.seed, self.length, positions)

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
        consumer, transform, span = self._consumer, self._transform, plan.span
        shares = [
            examples.batch(own, transform, example_seeds(consumer.seed, positions) if transform else ())
            for own, positions in zip(indices, plan.shares, strict=True)
        ]
        ends_pass = span.stop // self.length > span.start // self.length
        prepared = consumer.deliver(list(map(tensors, shares)))
        return Batch(prepared, plan.sizes, len(span), ends_pass, {"position": span.stop}, lambda: self._describe(span))

    def _describe(self, span: range) -> str:
        indices = np.sort(self._indices(np.arange(span.start, span.stop, dtype=np.int64))) + self._examples.first
        more = f" and {len(span) - _NAMED_EXAMPLES:,} more" * (len(span) > _NAMED_EXAMPLES)
        return f"the examples with the indices {', '.join(map(str, indices[:_NAMED_EXAMPLES]))}{more}"


class IndexedEpochs(Indexed):
    """As in Keras, the last batch of each epoch is short."""

    def _next_stop(self, start: int) -> int:
        return min(start + self.batch_size, (start // self.length + 1) * self.length)
