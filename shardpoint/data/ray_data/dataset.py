"""The source for a ray.data.Dataset. Worker 0 executes it once for each pass, and sends each worker its rows.

The position is a number of rows in a pass. A resume executes the pass again and drops that many, after checksums have
shown that they are the rows which were trained on.
"""

import functools
import itertools
import pickle
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf
from crc32c import crc32c

from shardpoint.data.examples import Examples
from shardpoint.data.mapping import Mapper
from shardpoint.data.per_worker import NAME
from shardpoint.data.ray_data.batching import Batching, Step, Stretch, describe
from shardpoint.data.ray_data.windows import Execution, Window
from shardpoint.data.shuffle import example_seeds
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
from shardpoint.errors import MismatchError, UsageError
from shardpoint.format.dtypes import Array
from shardpoint.format.manifest import Progress
from shardpoint.group.rank import Rank

_SAMPLED = 32


class _Piece(NamedTuple):
    own: Stretch  # of one worker
    sample: pa.Table | None  # in the first piece: what `Execution.sample` gave
    order: str  # as Progress has it, which only worker 0 knows at first


class _Planned(NamedTuple):
    examples: Examples
    piece: _Piece
    first: int  # of this batch's rows in the piece's order
    step: Step


class RayData:
    state = None
    steps: int | None = None
    starts_anew = False

    def __init__(
        self, dataset: object, batch_size: int, transform: Transform | None, shuffle: bool, consumer: Consumer
    ) -> None:
        assert consumer.feed is not None
        self._dataset, self._size, self._transform, self._shuffle = dataset, batch_size, transform, shuffle
        self._consumer, self._feed, self._is_first = consumer, consumer.feed, not consumer.rank.number
        self._mapper, self.runs_python = transform and Mapper(transform, consumer.cores), transform is not None
        self._name, self._lines = consumer.feed.new_name(), itertools.count()
        self._stacker: Stacker | None = None
        self._window = self._evaluations = 0  # the rows of a window, once that is settled
        self._peeked: Execution | None = None  # of the first pass

    @functools.cached_property
    def _plan(self) -> Any:
        return self._feed.plan_of(self._dataset) if self._is_first else None

    @property
    def _order(self) -> str:
        return f"Ray Data {'shuffled' if self._shuffle else 'as it comes'} in windows of {self._window}"

    def _from_first_worker(self, value: object) -> Any:
        return pickle.loads(self._consumer.group.gather_bytes(pickle.dumps(value) if self._is_first else b"")[0])

    def variables(self) -> list[tf.Variable]:
        return []

    def identity(self) -> Identity:
        return Identity(None, None, [crc32c(repr(self._plan.inputs).encode()) << 1] if self._is_first else [])

    def skip(self, passes: int) -> None:
        self._evaluations = passes

    def first(self) -> Batch:
        return self._first_batch

    @functools.cached_property
    def _first_batch(self) -> Batch:
        if self._is_first:
            self._peeked = self._execution(0)
        sample = self._from_first_worker(self._peeked and self._peeked.sample(max(self._size, _SAMPLED)))
        own = np.concatenate(_shares(self._size, self._consumer.rank))
        piece = _Piece(Stretch(sample, own, own, [Step(self._size, False, 0, 0, [])]), sample, self._order)
        return self._batch(next(self._planned(iter([piece]))))

    def adopt(self, progress: Progress, is_reseeded: bool) -> Progress:
        if unordered := self._from_first_worker(self._plan and self._plan.unordered):
            raise UsageError(
                f"the rows of this Ray dataset come in no fixed order, because of its {unordered}, so a resume could "
                "not tell which were trained on. End it with .sort() by a unique key, or write it to Parquet first"
            )
        self._window = int(found[1]) if (found := re.search(r"windows of (\d+)", progress.order or "")) else 0
        prints = self.identity().prints
        has_changed = self._from_first_worker(is_reseeded or progress.prints != prints)
        if progress.passes is None or progress.order != self._order or has_changed:
            self.starts_anew = is_within_pass(progress)
            progress = at_next_pass(progress, None, self._consumer, "The data or its order has changed")
        return progress.model_copy(update={"order": self._order, "prints": prints, "batch_size": None, "files": None})

    def read(self, progress: Progress, most: int, epochs: Epochs | None = None) -> Iterator[Batch]:
        passes, start = progress.passes or 0, progress.position
        windows = self._after(passes, start, progress.last_batch) if start and self._is_first else None
        if start and self._from_first_worker(windows is None):
            if {NAME, "*"}.isdisjoint(self._consumer.afresh):
                raise MismatchError(
                    f"the Ray dataset does not give the {start:,} rows that pass {passes + 1} has trained on, so going "
                    "on would lose some examples and repeat others. Make its functions keep the order of the rows, and "
                    f"at least one column as it is. To begin the pass again, set recovery.afresh_on_resize: [{NAME}]"
                )
            self._consumer.say("The Ray dataset gives other rows than before, so the pass under way begins again")
            self.starts_anew, passes, start = True, passes + 1, 0
        if epochs is None:
            return prefetched(map(self._batch, self._line(passes, start, windows, most, spans_passes=True)))
        later = (self._line(number, 0, None, most) for number in itertools.count(passes + 1))
        planned = itertools.chain(self._line(passes, start, windows, most), itertools.chain.from_iterable(later))
        groups = by_epoch(planned, epochs, lambda one: one.step.ends_pass)
        return (batch for group in groups for batch in prefetched(map(self._batch, group)))

    def one_pass(self, most: int | None = None) -> Iterator[Batch]:
        self._evaluations += 1
        return prefetched(map(self._batch, self._line(self._evaluations - 1, 0, None, most)))

    def _execution(self, passes: int) -> Execution:
        peeked, self._peeked = self._peeked, None
        execution = (
            peeked if peeked and not passes else Execution(self._feed.blocks(self._dataset, passes), self._feed.joined)
        )
        if execution.beginning is None:
            raise UsageError(f"the Ray dataset has no rows in pass {passes + 1}")
        return execution

    def _windows(self, passes: int) -> Iterator[Window]:
        execution = self._execution(passes)
        self._window, self._sample = self._window or execution.fitting, execution.sample(_SAMPLED)
        return execution.windows(self._window)

    def _after(self, passes: int, start: int, prints: list[int]) -> Iterator[Window] | None:
        """Gives the windows from the one with the last row that was trained on, or None if the rows are other ones."""
        windows = self._windows(passes)
        found = next((one for one in windows if one.start + len(one.rows) >= start), None)
        if found is None or len(found.prints) != len(prints):
            return None
        is_same = found.prints == prints
        if self._plan.calls_python:  # which may change some columns at random
            keys = (name for name in self._plan.sorted_by if name in found.rows.column_names)
            with_ties = {name for name in keys if pc.count_distinct(found.rows[name]).as_py() < len(found.rows)}
            columns = zip(sorted(found.rows.column_names), found.prints, prints, strict=True)
            is_same |= any(now == before and now & 1 and name not in with_ties for name, now, before in columns)
        return itertools.chain([found], windows) if is_same else None

    def _line(
        self, passes: int, start: int, windows: Iterator[Window] | None, most: int | None, spans_passes: bool = False
    ) -> Iterator[_Planned]:
        """Gives the batches of one pass, or of all. Nothing is executed until the first is asked for."""
        later = map(self._windows, itertools.count(passes + bool(windows)))
        batching = Batching(self._size, self._consumer.seed if self._shuffle else None, self._feed.joined)
        stretches = batching.stretches(
            itertools.chain(filter(None, [windows]), later), passes, start, most, spans_passes
        )
        line, rank = (self._name, next(self._lines)), self._consumer.rank.number
        pieces = self._feed.received(line, rank) if rank else self._handing_out(line, stretches)
        return self._planned(prefetched(itertools.takewhile(bool, pieces)))

    def _handing_out(self, line: object, stretches: Iterator[Stretch]) -> Iterator[_Piece]:
        """Gives worker 0's pieces, each once the other workers' are on their way. None ends their line."""
        layout = self._consumer.rank.layout
        others = range(1, layout.workers)
        for count, (rows, order, places, steps) in enumerate(stretches):
            starts = np.cumsum([0, *(step.total for step in steps[:-1])])
            rows = rows.combine_chunks() if others else rows  # which each `take` would otherwise do
            for number in (*others, 0):
                shares = functools.cache(functools.partial(_shares, rank=Rank(number, layout)))
                pairs = zip(starts, steps, strict=True)
                own = np.concatenate([first + share for first, step in pairs for share in shares(step.total)])
                taken, within = (rows.take(order[own]), np.arange(len(own))) if others else (rows, order[own])
                piece = _Piece(Stretch(taken, within, places[own], steps), None if count else self._sample, self._order)
                if number:
                    self._feed.hand_out(line, number, piece)
            yield piece
        for number in others:
            self._feed.hand_out(line, number, None)

    def _planned(self, pieces: Iterator[_Piece]) -> Iterator[_Planned]:
        for piece in pieces:
            if self._stacker is None:
                self._stacker = Examples(piece.sample).stacker(self._transform)
            examples, first = Examples(piece.own.rows, functools.partial(_describe_row, piece.own)), 0
            for step in piece.own.steps:
                yield _Planned(examples, piece, first, step)
                first += sum(max(b - a, 1) for a, b in replica_ranges(step.total, self._consumer.rank))

    def _batch(self, planned: _Planned) -> Batch:
        assert self._stacker is not None
        consumer, (examples, piece, first, step), shares = self._consumer, planned, []
        sizes = [stop - start for start, stop in replica_ranges(step.total, consumer.rank)]
        for size in sizes:
            own = np.arange(first, first := first + max(size, 1))
            seeds = example_seeds(consumer.seed, piece.own.places[own]).tolist() if self._mapper else ()
            shares.append(tensors(examples.batch(piece.own.order[own], self._stacker, self._mapper, seeds)))
        after = {"passes": step.passes, "position": step.position, "last_batch": step.prints, "order": piece.order}
        text = f"the {step.total} examples from {describe(piece.own.places[planned.first])} on"
        prepared = consumer.deliver(shares, Spot(step.passes, step.position))
        return Batch(prepared, sizes, step.total, step.ends_pass, after, text.__str__)


def _shares(total: int, rank: Rank) -> list[Array]:
    """A replica that gets no row has the last as a stand-in."""
    return [np.arange(a, b) if b > a else np.array([total - 1]) for a, b in replica_ranges(total, rank)]


def _describe_row(stretch: Stretch, row: int) -> str:
    return describe(stretch.places[np.argmax(stretch.order == row)])
