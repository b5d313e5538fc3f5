"""The source for data that yields batches: every worker reads all of them, and keeps its share of each."""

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
    Identity,
    at_next_pass,
    is_within_pass,
    leaves,
    prefetched,
    replica_ranges,
    rows,
    tensors,
)
from shardpoint.errors import DivergedError, UsageError
from shardpoint.format.dtypes import Nest
from shardpoint.format.manifest import Progress

_PARTS = 16  # fingerprints that are compared
_UNPROVEN_BATCHES = 20


class Passes(Protocol):
    """Is data that yields whole batches, pass after pass."""

    steps: int | None  # in a pass, if that is known
    state: Any  # to be saved with the run, or None
    may_vary: bool  # whether two workers may get other values for the same examples, as from an augmentation

    def first(self) -> Nest:
        """Gives None if there is nothing."""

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


def _lengths(batch: Nest) -> list[int | None]:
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
    lengths = _lengths(batch)
    if not (size := next(filter(None, lengths), 0)) or (len(set(lengths)) > 1 and not may_differ):
        shapes = ", ".join(str(tuple(part.shape)) for part in leaves(batch))
        raise UsageError(
            f"the data must yield batches, whose parts have one row for each example. It yields the shapes {shapes}. "
            "For a tf.data.Dataset, add .batch(n)"
        )
    return batch, size


def fingerprints(batch: Nest) -> list[int]:
    prints = [0] * _PARTS
    for number, part in enumerate(leaves(batch)):
        values = part.flat_values if isinstance(part, tf.RaggedTensor) else getattr(part, "values", part)
        by_row = tf.fingerprint(values if values.shape.rank else values[None]).numpy()
        differ = bool((by_row != by_row[:1]).any())
        prints[number % _PARTS] = crc32c(by_row.tobytes(), prints[number % _PARTS] >> 1) << 1 | differ
    return prints[: len(leaves(batch))]


class Stream(abc.ABC):
    """Before each step the workers compare notes, so that they all see the end of a pass at once."""

    _per_step = 1  # elements that a worker reads
    starts_anew = False

    def __init__(self, passes: Passes, consumer: Consumer, order: str) -> None:
        self._passes, self._consumer, self._order = passes, consumer, order
        self._gather = consumer.group.gather
        self.steps, self.state = passes.steps, passes.state
        self._evaluations = 0
        self._has_changed = False

    @functools.cached_property
    def _prints(self) -> list[int]:
        return [] if self._consumer.rank.number else [(self.steps or 0) << 1, *self._passes.prints()]

    @abc.abstractmethod
    def _items(self, elements: Iterator[tuple[Nest, Mark | None]]) -> Iterator[Item]: ...

    @abc.abstractmethod
    def _agree(self, item: Item | None, is_last: bool, place: str) -> tuple[Item, int, bool] | None:
        """Gives this worker's item, the global batch's size and whether it ends the pass, or None if that is over."""

    def first(self) -> Batch:
        element = self._passes.first()
        item = None if element is None else next(self._items(itertools.repeat((element, None))))
        agreed = self._agree(item, False, "the first batch")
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

    def one_pass(self, most: int | None = None) -> Iterator[Batch]:
        self._evaluations += 1
        passes = self._evaluations - 1
        return itertools.islice(self._one(prefetched(self._items(self._passes.open(passes, 0))), passes, 0), most)

    def read(self, progress: Progress, most: int) -> Iterator[Batch]:
        passes, start = progress.passes or 0, progress.position
        mark = self.state and self.state.mark
        again = bool(start and progress.last_batch) and not (mark and mark.read >= start * self._per_step)
        items = self._items(self._passes.open(passes, (start - again) * self._per_step))
        is_out_of_place = again and self._is_out_of_place(next(items, None), progress)
        if start and self._gather([is_out_of_place])[0, 0]:
            self.starts_anew, progress = True, at_next_pass(progress, None, self._consumer, "The data has changed")
            del items  # an iterator that is dropped midway may have to be gone before the next is made
            passes, start, items = passes + 1, 0, self._items(self._passes.open(passes + 1, 0))
        self._passes.explain()

        def endless(items: Iterator[Item], passes: int, start: int) -> Iterator[Batch]:
            while True:
                yield from self._one(prefetched(items), passes, start)
                passes, start = passes + 1, 0
                if self.state:
                    self.state.mark = None
                items = self._items(self._passes.open(passes, 0))

        return endless(items, passes, start)

    def _is_out_of_place(self, item: Item | None, progress: Progress) -> bool:
        """The batch before the position should be the one that the run last trained on."""
        pairs = list(zip(item.prints, progress.last_batch, strict=False)) if item else []
        telling = [now == before for now, before in pairs if now != before or now & 1]
        if pairs and (any(telling) or not telling if self._passes.may_vary else all(telling)):
            return False
        if pairs and self._passes.may_vary and not self._has_changed:
            self._consumer.warn(
                "no part of batch %d of pass %d is what it was before the resume. That is harmless if all parts are "
                "random augmentations. If the order of the examples is random, give it a seed",
                progress.position, (progress.passes or 0) + 1,
            )  # fmt: skip
            return False
        return True

    def _one(self, items: Iterator[Item], passes: int, start: int) -> Iterator[Batch]:
        following = next(items, None)
        for position in itertools.count(start + 1):
            item, following = following, next(items, None)
            place = f"batch {position} of pass {passes + 1}"
            agreed = self._agree(item, following is None, place)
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
            describe = f"{place} over the data, which has {total} examples".__str__
            yield Batch(item.shares, item.sizes, total, is_last, after, describe, item.whole, item.is_cut)
            if is_last:
                return


class GlobalBatches(Stream):
    def __init__(self, passes: Passes, consumer: Consumer) -> None:
        super().__init__(passes, consumer, "its own batches")
        self._unproven: int | None = 0  # batches that may or may not have been the same, until one was for certain

    def _items(self, elements: Iterator[tuple[Nest, Mark | None]]) -> Iterator[Item]:
        for element, mark in elements:
            consumer = self._consumer
            batch, size = as_batch(element, consumer.takes_unequal_parts)
            ranges, is_cut = replica_ranges(size, consumer.rank), len(set(_lengths(batch))) == 1
            if not is_cut:
                ranges = [(0, 0 if consumer.rank.number or device else size) for device in range(len(ranges))]
            cuts = ((a, b) if b > a else (0, 1) for a, b in ranges)
            shares = consumer.deliver([rows(batch, a, b) if is_cut and b - a < size else batch for a, b in cuts])
            sizes, whole = [stop - start for start, stop in ranges], functools.partial(consumer.prepare, batch)
            yield Item(shares, sizes, size, fingerprints(batch), mark, whole, is_cut)

    def _agree(self, item: Item | None, is_last: bool, place: str) -> tuple[Item, int, bool] | None:
        prints = item.prints if item else []
        notes = self._gather([item.size if item else 0, is_last, *prints, *[0] * (_PARTS - len(prints))])
        same = (notes == notes[0]).all(axis=0)
        parts, first = same[2 : 2 + len(prints)], notes[0, 2 : 2 + len(prints)]
        if not same.all() and not (self._passes.may_vary and same[:2].all() and parts.any()):
            other = int(np.flatnonzero((notes != notes[0]).any(axis=1))[0])
            raise DivergedError(
                f"workers 0 and {other} read different data at {place}. Every worker must read the same global "
                "batches, and Shardpoint shares them out. So do not shard the data, give each shuffle and random draw "
                "one seed, and leave deterministic on. For a pipeline of each worker's own, pass a function"
            )
        if not same.all() and self._unproven is not None:
            self._unproven = None if (parts & (first & 1 == 1)).any() else self._unproven + 1
            if self._unproven == _UNPROVEN_BATCHES:
                self._consumer.warn(
                    "the workers' batches differ in all but parts that are constant, so they may hold different "
                    "examples. Make sure that only an augmentation differs, and not the order"
                )
        return item and (item if same.all() else item._replace(whole=None), item.size, is_last)
