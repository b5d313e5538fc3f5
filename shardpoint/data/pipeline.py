"""Opening a tf.data.Dataset at any batch of any pass.

A pass is one iterator. A shuffle gives each new iterator the next of its seeds, so a resume makes one for each pass
that is over. Within a pass it reads up to the position again, from the start or from a bookmark: the iterator's state,
saved now and then. Saving it at each snapshot would cost too much, as it holds the shuffle buffer.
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

from shardpoint.adapters import datasets, private
from shardpoint.data.prints import column_print, files_print
from shardpoint.data.shuffle import example_seeds
from shardpoint.data.source import Consumer
from shardpoint.format.dtypes import Nest
from shardpoint.objects.randomness import python_seeded
from shardpoint.objects.resources import Dispensable, Portable, Primary

logger = logging.getLogger("shardpoint")

BOOKMARK_SECONDS = 30.0
_BOOKMARK_SHARE = 0.01  # of the time
_BOOKMARK_BYTES = 256 << 20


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
    def __init__(self, dataset: tf.data.Dataset, consumer: Consumer, bookmark: Bookmark) -> None:
        self._dataset, self._consumer, self.state = dataset, consumer, bookmark
        cardinality = int(dataset.cardinality())
        self.steps = cardinality if cardinality >= 0 else None
        ops = datasets.ops_in_functions(dataset)
        self._ops, self._needs_clean_up = datasets.with_state(ops), datasets.needs_clean_up(dataset, ops)
        self.may_vary, self._calls_generator = bool(self._ops), "GeneratorDataset" in self._ops
        self._begun = 0
        self._peeked: tuple[Any, list[Any]] | None = None  # the first pass's iterator, and what was taken from it
        self._can_mark = True

    def _begin(self) -> tuple[Any, list[Any]]:
        """Gives a new iterator, and what was taken from it. A generator gets a seed, as it may shuffle."""
        iterator = datasets.Reading(self._dataset, self._needs_clean_up)
        self._begun += 1
        if self._begun == 1:
            try:
                iterator.state()  # it holds nothing yet
            except tf.errors.OpError:
                self._can_mark = False
        if not self._calls_generator:
            return iterator, []
        with python_seeded(int(example_seeds(self._consumer.seed, np.array([self._begun]))[0])):
            return iterator, list(itertools.islice(iterator, 1))

    def first(self) -> Nest:
        if self._peeked is None:
            iterator, taken = self._begin()
            self._peeked = iterator, taken or list(itertools.islice(iterator, 1))
        return next(iter(self._peeked[1]), None)

    def prints(self) -> list[int]:
        found = [one if one.shape.rank else one[None] for one in datasets.constants(self._dataset)]
        of_files = [files_print(one) for one in found if one.dtype == tf.string]
        return [*(column_print(one, 0, len(one)) for one in found), *of_files]

    def explain(self) -> None:
        if not self._can_mark and not self._consumer.rank.number:
            logger.info(
                "TensorFlow cannot save an iterator of this tf.data pipeline, as it calls Python or draws random "
                "numbers. So each resume reads it up to its position again, which takes up to one pass over it"
            )
        if self.steps and any(op.startswith(("Random", "TruncatedNormal", "Sample")) for op in self._ops):
            self._consumer.warn(
                "this tf.data pipeline draws the same tf.random numbers in each pass, as TensorFlow does once it has a "
                "seed. For new ones, use Keras's random layers, or end it with repeat() and give steps_per_epoch"
            )

    def skip(self, passes: int) -> None:
        """Skips passes that this process will not train on, doing only what is quick."""
        while self._begun < passes and (self._calls_generator or datasets.reshuffles(self._dataset)):
            self._begin()
        self._begun = max(self._begun, passes)

    def open(self, passes: int, start: int) -> Iterator[tuple[Nest, Mark | None]]:
        """Gives the elements from `start` on, each perhaps with a new bookmark for the place after it."""
        mark = self.state.mark
        mark = mark if mark and mark.passes == passes and mark.read <= start else None
        if datasets.reshuffles_within_a_pass(self._dataset) and self._begun < passes + bool(self._peeked) and not mark:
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
        with contextlib.suppress(tf.errors.OpError):
            state = iterator.state()
            if int(tf.strings.length(state)) <= _BOOKMARK_BYTES:
                return Mark(passes, read, state)
        self._can_mark = False
        logger.info(
            "The state of this tf.data pipeline is too large to save, or cannot be saved. So each resume reads it up "
            "to its position again, which takes up to one pass over it"
        )
        return None
