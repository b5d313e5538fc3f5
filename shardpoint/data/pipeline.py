"""Opening a tf.data.Dataset at any batch of any pass.

A pass is one iterator. A shuffle, or a stage that draws, gives each new iterator the next of its seeds, so a resume
makes one for each pass that is over. Within a pass it reads up to the position again, from the start or from a
bookmark: the iterator's state, saved now and then. Saving it at each snapshot would cost too much, as it holds the
shuffle buffer.
"""

import collections
import contextlib
import itertools
import logging
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from shardpoint.adapters import datasets, graphs, private
from shardpoint.adapters.dataset_ops import has_state, seeds_in
from shardpoint.data.prints import pipeline_prints
from shardpoint.data.shuffle import example_seeds
from shardpoint.data.source import Consumer
from shardpoint.data.tfdata.stages import Copier
from shardpoint.format.dtypes import Nest
from shardpoint.objects.randomness import python_seeded
from shardpoint.objects.resources import Dispensable, Portable, Primary

logger = logging.getLogger("shardpoint")

BOOKMARK_SECONDS = 30.0
_BOOKMARK_SHARE = 0.01  # of the time


class Mark(NamedTuple):
    passes: int
    read: int  # elements of that pass
    state: tf.Tensor


class Bookmark(private.Trackable, Portable, Dispensable):  # type: ignore[misc]
    def __init__(self) -> None:
        self.mark: Mark | None = None

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        passes, read, state = self.mark or (-1, 0, tf.constant(b""))
        return {"place": tf.constant([passes, read], tf.int64), "state": state}

    def _restore_from_tensors(self, tensors: dict[str, tf.Tensor]) -> None:
        passes, read = tensors["place"].numpy().tolist()
        self.mark = Mark(passes, read, tensors["state"]) if passes >= 0 else None


class CommonBookmark(Bookmark, Primary):
    """Where all workers read the same, worker 0 makes it for all."""


class Pipeline:
    has_index = False

    def __init__(self, dataset: tf.data.Dataset, consumer: Consumer, bookmark: Bookmark) -> None:
        """Every worker must make it. With a CommonBookmark they all read the same."""
        self._given, self._consumer, self.state = dataset, consumer, bookmark
        self._copier = copier = Copier(dataset, consumer.group, consumer.seed, isinstance(bookmark, Primary))
        self._dataset, self.is_sharded = copier.lasting(), copier.is_sharded
        cardinality = int(dataset.cardinality())
        self.steps = cardinality if cardinality >= 0 else None
        ops = datasets.ops_in_functions(dataset)
        self.may_vary, self.keeps_order = any(map(has_state, ops)), "GeneratorDataset" not in ops
        if self.may_vary and consumer.has_epoch_hooks:
            options = tf.data.Options()
            options.experimental_optimization.inject_prefetch = False  # it would read on past the end of an epoch
            self._dataset = self._dataset.with_options(options)
        self._reshuffles = copier.has_keys or datasets.reshuffles(dataset)
        self._reshuffles_late = copier.has_late_keys or datasets.reshuffles_within_a_pass(dataset)
        self._needs_clean_up = self._reshuffles_late or datasets.needs_clean_up(dataset, ops)
        self._begun = 0
        self._peeked: tuple[Any, list[Any]] | None = None  # the first pass's iterator, and what was taken from it
        self._can_mark = not copier.has_cache_files  # its state would name one worker's unfinished files
        if not self.keeps_order:
            consumer.group.ties.prevent("a generator of the data may have state that cannot be put back")
        if copier.has_cache_files or copier.has_own_order:
            consumer.group.ties.prevent("a tf.data pipeline caches in files or after a random stage")

    def _begin(self) -> tuple[Any, list[Any]]:
        """Gives a new iterator, and what was taken from it. A generator gets a seed, as it may shuffle."""
        iterator = datasets.Reading(self._dataset, self._needs_clean_up)
        self._begun += 1
        if self._begun == 1 and self._can_mark:
            self._can_mark = iterator.state() is not None  # it holds nothing yet
        if self.keeps_order:
            return iterator, []
        with python_seeded(int(example_seeds(self._consumer.seed, np.array([self._begun]))[0])):
            return iterator, list(itertools.islice(iterator, 1))

    def first(self) -> Nest:
        """Where a callback could yet change what the pipeline yields, training must not get this batch."""
        is_rehearsal = self._consumer.group.is_rehearsing and self.keeps_order  # a generator would notice one
        if is_rehearsal or (self.may_vary and self._consumer.has_epoch_hooks):
            with python_seeded(self._consumer.seed):
                return self.sample()
        if self._peeked is None:
            iterator, taken = self._begin()
            self._peeked = iterator, taken or list(itertools.islice(iterator, 1))
        return next(iter(self._peeked[1]), None)

    def sample(self) -> Nest:
        return next(datasets.Reading(self._copier.trial(), self._needs_clean_up), None)

    def variables(self) -> list[tf.Variable]:
        return [one for function in datasets.functions(self._given) for one in graphs.replicas_used(function)]

    def prints(self) -> list[int]:
        return pipeline_prints(self._given)

    def explain(self) -> None:
        if not self._can_mark:
            self._consumer.say(
                "TensorFlow cannot save an iterator of this tf.data pipeline, as with one that calls Python or "
                "caches in files. So each resume reads it up to its position again, which takes up to one pass over it"
            )

    def skip(self, passes: int) -> None:
        """Skips passes that this process will not train on, doing only what is quick."""
        while self._begun < passes and (self._reshuffles or not self.keeps_order):
            self._begin()
        self._begun = max(self._begun, passes)

    def open(self, passes: int, start: int) -> Iterator[tuple[Nest, Mark | None]]:
        """Gives the elements from `start` on, each perhaps with a new bookmark for the place after it."""
        mark = self.state.mark
        mark = mark if mark and mark.passes == passes and mark.read <= start else None
        if self._reshuffles_late and self._begun < passes + bool(self._peeked) and not mark:
            if self._peeked and passes:
                collections.deque(self._peeked[0], maxlen=0)
            while self._begun < passes:
                collections.deque(self._begin()[0], maxlen=0)
        self.skip(passes)
        iterator, taken = self._peeked if self._peeked and not passes else self._begin()
        self._peeked, read = None, 0
        if mark:
            with contextlib.suppress(tf.errors.OpError):  # the pipeline has been edited, and is read from its start
                iterator.set_state(mark.state)
                taken, read = [], mark.read
        elements = itertools.chain(taken, iterator)
        collections.deque(itertools.islice(elements, start - read), maxlen=0)
        return self._marked(elements, iterator, passes, start)

    def _marked(
        self, elements: Iterator[Nest], iterator: datasets.Reading, passes: int, read: int
    ) -> Iterator[tuple[Nest, Mark | None]]:
        is_mine = not (self._consumer.rank.number and isinstance(self.state, Primary))
        due = time.monotonic() + BOOKMARK_SECONDS
        for count, element in enumerate(elements, read + 1):
            mark, began = None, time.monotonic()
            if is_mine and self._can_mark and began >= due:
                mark = self._mark(iterator, passes, count)
                due = time.monotonic() + max(BOOKMARK_SECONDS, (time.monotonic() - began) / _BOOKMARK_SHARE)
            yield element, mark

    def _mark(self, iterator: datasets.Reading, passes: int, read: int) -> Mark | None:
        if (state := iterator.state()) is not None:
            return Mark(passes, read, state) if seeds_in(state) >= self._copier.reseeded else None
        self._can_mark = False
        logger.info(
            "The state of this tf.data pipeline is too large to save, or cannot be saved. So each resume reads it up "
            "to its position again, which takes up to one pass over it"
        )
        return None
