"""What all sources of whole batches share: their passes, and their position in one."""

import abc
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf
from crc32c import crc32c

from shardpoint.data.pipeline import Mark
from shardpoint.data.source import (
    Batch,
    Consumer,
    Epochs,
    Identity,
    Spot,
    at_next_pass,
    is_within_pass,
    leaves,
    prefetched,
    tensors,
)
from shardpoint.errors import UsageError
from shardpoint.format.dtypes import Nest
from shardpoint.format.manifest import Progress
from shardpoint.objects.randomness import python_held

PARTS = 16  # fingerprints that are compared
_SAMPLES = 8  # that may all be alike although Python draws at random


class Passes(Protocol):
    """Is data that yields whole batches, pass after pass."""

    steps: int | None  # in a pass, if that is known
    state: Any  # to be saved with the run, or None
    may_vary: bool  # whether two workers may get other values for the same examples, as from Python's randomness
    keeps_order: bool  # whether the same examples come at each place even so
    has_index: bool  # whether it opens at any batch at once
    is_sharded: bool  # whether the workers are known to read different parts of it

    def first(self) -> Nest:
        """Gives None if there is nothing."""

    def sample(self) -> Nest:
        """Makes the first batch anew, with no effect on the passes."""

    def variables(self) -> list[tf.Variable]: ...

    def prints(self) -> list[int]:
        """Gives fingerprints of what it is made from, as far as that can be seen."""

    def explain(self) -> None:
        """Says what a user should know before training on it."""

    def skip(self, passes: int) -> None:
        """Behaves from now on as if so many passes had been begun."""

    def open(self, passes: int, start: int) -> Iterator[tuple[Nest, Mark | None]]:
        """Gives the batches of the pass that follows so many, from `start` on. A mark lets a resume skip ahead."""


class Item(NamedTuple):
    shares: list[Nest]
    sizes: list[int]
    size: int  # of all that it read
    prints: list[int]  # by part: a fingerprint, whose lowest bit says whether the rows differ from each other
    mark: Mark | None
    whole: Callable[[], Nest] | None = None
    is_cut: bool = True
    read: Nest = None  # the global batch, before it was prepared


def lengths_of(batch: Nest) -> list[int | None]:
    return [part.shape[0] if part.shape.rank else None for part in leaves(batch)]


def as_batch(element: Nest, may_differ: bool = False) -> tuple[Nest, int]:
    """Gives an element as tensors, with its number of examples. A list of arrays is several inputs, as in Keras."""

    def nested(part: Nest) -> Nest:
        if isinstance(part, dict):
            return {key: nested(value) for key, value in part.items()}
        if isinstance(part, list) and not all(np.isscalar(one) or isinstance(one, list) for one in part):
            return tuple(map(nested, part))
        if isinstance(part, tuple):
            return type(part)(*map(nested, part)) if hasattr(part, "_fields") else tuple(map(nested, part))
        return part

    batch = tensors(nested(element))
    lengths = lengths_of(batch)
    if not (size := next(filter(None, lengths), 0)) or (len(set(lengths)) > 1 and not may_differ):
        shapes = ", ".join(str(tuple(part.shape)) for part in leaves(batch))
        raise UsageError(
            f"the data must yield batches, whose parts have one row for each example. It yields the shapes {shapes}. "
            "For a tf.data.Dataset, add .batch(n)"
        )
    return batch, size


def fingerprints(batch: Nest) -> list[int]:
    prints = [0] * PARTS
    for number, part in enumerate(leaves(batch)):
        values = part.flat_values if isinstance(part, tf.RaggedTensor) else getattr(part, "values", part)
        by_row = tf.fingerprint(values if values.shape.rank else values[None]).numpy()
        differ = bool((by_row != by_row[:1]).any())
        prints[number % PARTS] = crc32c(by_row.tobytes(), prints[number % PARTS] >> 1) << 1 | differ
    return prints[: len(leaves(batch))]


class Stream(abc.ABC):
    """Before each step the workers compare notes, so that they all see the end of a pass at once."""

    _per_step = 1  # elements that a worker reads
    _reads_all = False  # whether each worker reads the global batch
    starts_anew = False

    def __init__(self, passes: Passes, consumer: Consumer, order: str) -> None:
        self._passes, self._consumer, self._order = passes, consumer, order
        self._gather = consumer.group.gather
        self.steps, self.state = passes.steps, passes.state
        self.runs_python = passes.may_vary
        self._evaluations = 0
        self._has_changed = False

    @functools.cached_property
    def _prints(self) -> list[int]:
        return [] if self._consumer.rank.number else [(self.steps or 0) << 1, *self._passes.prints()]

    @abc.abstractmethod
    def _items(self, elements: Iterator[tuple[Nest, Mark | None]], spots: Iterator[Spot]) -> Iterator[Item]: ...

    @abc.abstractmethod
    def _agree(self, item: Item | None, is_last: bool, spot: Spot) -> tuple[Item, int, bool] | None:
        """Gives this worker's item, the global batch's size and whether it ends the pass, or None if that is over."""

    def first(self) -> Batch:
        element = self._passes.first()
        item = None if element is None else next(self._items(itertools.repeat((element, None)), iter([Spot()])))
        is_own = self._consumer.group.is_rehearsing and self._reads_all  # which proves nothing about the others
        agreed = (item, item.size, False) if item and is_own else self._agree(item, False, Spot())
        if agreed is None:
            raise UsageError("the data yields no batch")
        item, total, _ = agreed
        return Batch(item.shares, item.sizes, total, False, {}, str, item.whole, item.is_cut)

    def adopt(self, progress: Progress, is_reseeded: bool) -> Progress:
        if progress.passes is None or progress.order != self._order:
            self.starts_anew = is_within_pass(progress)
            progress = at_next_pass(progress, None, self._consumer, "The data is of another kind")
        is_other = is_reseeded or bool(progress.prints and progress.prints != self._prints)
        self._has_changed = bool(self._gather([is_other])[0, 0])
        if self.state and self._has_changed:  # an iterator's state would not show that it is of other data
            self.state.mark = None
        now = {"order": self._order, "prints": self._prints, "batch_size": None, "files": None}
        return progress.model_copy(update=now)

    def identity(self) -> Identity:
        return Identity(None, None, self._prints)

    def skip(self, passes: int) -> None:
        self._passes.skip(passes)
        self._evaluations = passes

    def variables(self) -> list[tf.Variable]:
        return self._passes.variables()

    def one_pass(self, most: int | None = None) -> Iterator[Batch]:
        self._evaluations += 1
        passes = self._evaluations - 1
        return self._some(self._open(passes, 0), passes, 0, most)

    def _open(self, passes: int, start: int) -> Iterator[Item]:
        spots = (Spot(passes, position) for position in itertools.count(start))
        return self._items(self._passes.open(passes, start * self._per_step), spots)

    def read(self, progress: Progress, most: int, epochs: Epochs | None = None) -> Iterator[Batch]:
        passes, start, items = progress.passes or 0, progress.position, None
        if start:
            mark = self.state and self.state.mark
            again = bool(progress.last_batch) and not (mark and mark.read >= start * self._per_step)
            items = self._open(passes, start - again)
            if self._gather([again and self._is_out_of_place(next(items, None), progress)])[0, 0]:
                self._consumer.say("The data has changed, so the pass over the data that was under way begins again")
                self.starts_anew, passes, start, items = True, passes + 1, 0, None
        return self._endless(items, passes, start, *(epochs or (0, None)))

    def _endless(
        self, items: Iterator[Item] | None, passes: int, start: int, done: int, steps: int | None
    ) -> Iterator[Batch]:
        for turn in itertools.count():
            items, batch = items or self._open(passes, start), None
            if not turn:
                self._passes.explain()
            room = steps and max(steps - done, 1)
            for batch in self._some(items, passes, start, room):
                yield batch
                start, done = start + 1, done + 1
            is_full = steps is not None and done >= steps
            done *= not (is_full or (batch and batch.ends_pass))
            if not is_full or (batch and batch.ends_pass):
                passes, start, items = passes + 1, 0, None  # an iterator may have to be gone before the next is made
                if self.state:
                    self.state.mark = None
            elif self._passes.has_index:
                items = None  # which drops what its own threads have fetched ahead

    def _is_out_of_place(self, item: Item | None, progress: Progress) -> bool:
        """The batch before the position should be the one that the run last trained on."""
        pairs = list(zip(item.prints, progress.last_batch, strict=False)) if item else []
        telling = [now == before for now, before in pairs if now != before or now & 1]
        if not pairs or not self._passes.may_vary:
            return not (pairs and all(telling))
        if any(telling) or not telling or self._consumer.rank.number:
            return False
        return self._has_changed or not (self._passes.keeps_order and self._is_random())

    def _is_random(self) -> bool:
        """Tells whether this worker gets other values when it makes the same batch again."""
        with python_held():
            samples = (self._passes.sample() for _ in range(_SAMPLES))
            prints = (one is None or fingerprints(as_batch(one, may_differ=True)[0]) for one in samples)
            return any(before != after for before, after in itertools.pairwise(prints))

    def _length(self) -> int | None:
        return self._passes.steps

    def _some(self, items: Iterator[Item], passes: int, start: int, most: int | None) -> Iterator[Batch]:
        """Gives the rest of a pass, or so many batches of it. It reads no further than that."""
        most = None if most and start + most == self._length() else most  # a cache is whole only once it sees the end
        items = prefetched(itertools.islice(items, most))
        following = next(items, None)
        for position in itertools.islice(itertools.count(start + 1), most):
            item, following = following, next(items, None)
            spot = Spot(passes, position - 1)
            agreed = self._agree(item, following is None and position - start != most, spot)
            if agreed is None:
                if not start:
                    raise UsageError(
                        f"the data yields no batch in pass {passes + 1}. A generator must start anew at each call"
                    )
                return
            item, total, is_last = agreed
            if self.state and item.mark:
                self.state.mark = item.mark
            after = {"passes": passes + is_last, "position": 0 if is_last else position, "last_batch": item.prints}
            describe = f"{spot} over the data, which has {total} examples".__str__
            yield Batch(item.shares, item.sizes, total, is_last, after, describe, item.whole, item.is_cut)
            if is_last:
                return
