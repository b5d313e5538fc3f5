"""The source for data that yields global batches: every worker reads all of them, and keeps its share of each."""

import functools
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from shardpoint.adapters import private
from shardpoint.data.pipeline import Mark
from shardpoint.data.prints import are_of_other_rows
from shardpoint.data.source import Consumer, Spot, replica_ranges, rows
from shardpoint.data.streams import PARTS, Item, Passes, Stream, as_batch, fingerprints, lengths_of
from shardpoint.errors import DivergedError
from shardpoint.format.dtypes import Array, Nest

_UNPROVEN_BATCHES = 20  # in which only constant parts are the same on all workers


class GlobalBatches(Stream):
    """Where Python code makes the workers' batches differ, worker 0's counts for all."""

    _reads_all = True

    def __init__(self, passes: Passes, consumer: Consumer) -> None:
        super().__init__(passes, consumer, "its own batches")
        self._unproven: int | None = 0  # batches so far, until the workers are known to read the same data
        self._like: Nest = None  # the last batch that this worker has read
        self._has_differed = False

    def _items(self, elements: Iterator[tuple[Nest, Mark | None]], spots: Iterator[Spot]) -> Iterator[Item]:
        return (self._item(element, mark, next(spots)) for element, mark in elements)

    def _item(self, element: Nest, mark: Mark | None, spot: Spot) -> Item:
        consumer = self._consumer
        batch, size = as_batch(element, consumer.takes_unequal_parts)
        ranges, is_cut = replica_ranges(size, consumer.rank), len(set(lengths_of(batch))) == 1
        if not is_cut:
            ranges = [(0, 0 if consumer.rank.number or device else size) for device in range(len(ranges))]
        cuts = ((a, b) if b > a else (0, 1) for a, b in ranges)
        shares = consumer.deliver([rows(batch, a, b) if is_cut and b - a < size else batch for a, b in cuts], spot)
        sizes, whole = [stop - start for start, stop in ranges], functools.partial(consumer.prepare, batch, spot)
        return Item(shares, sizes, size, fingerprints(batch), mark, whole, is_cut, batch)

    def _agree(self, item: Item | None, is_last: bool, spot: Spot) -> tuple[Item, int, bool] | None:
        prints, self._like = (item.prints, item.read) if item else ([], self._like)
        notes = self._gather([item.size if item else 0, is_last, *prints, *[0] * (PARTS - len(prints))])
        same = (notes == notes[0]).all(axis=0)
        if (same[2:] & (notes[0, 2:] & 1 == 1)).any():
            self._unproven = None
        if not same.all():
            self._require_same_data(notes, same, spot)
            item, is_last = self._of_first_worker(item, spot) if notes[0, 0] else None, bool(notes[0, 1])
        return item and (item, item.size, is_last)

    def _require_same_data(self, notes: Array, same: Array, spot: Spot) -> None:
        """Batches may differ by chance. If each worker reads a part of the data, worker 0's must not count for all."""
        if self._passes.may_vary and not self._passes.is_sharded:
            if self._unproven is None:
                return
            self._unproven += 1
            if self._unproven < _UNPROVEN_BATCHES and (same[2:] & (notes[0, 2:] > 0)).any():
                return
            own = [self._like is not None, self._is_random(), *self._passes.prints(), *[0] * PARTS]
            found = self._gather(own[: 2 + PARTS])
            has_batch, is_random, prints = found[:, 0].all(), found[:, 1].any(), found[:, 2:].tolist()
            if has_batch and is_random and not any(are_of_other_rows(prints[0], one) for one in prints):
                self._unproven = None
                return
        other = int(np.flatnonzero((notes != notes[0]).any(axis=1))[0])
        raise DivergedError(
            f"workers 0 and {other} read different data at {spot}. Every worker must read the same global batches, "
            "and Shardpoint shares them out. So do not shard the data, and give a shuffle in Python one seed. For a "
            "pipeline of each worker's own, pass a function"
        )

    def _of_first_worker(self, item: Item | None, spot: Spot) -> Item:
        if not self._has_differed:
            self._has_differed = True
            self._consumer.say("The workers' batches differ, as Python code makes them. Worker 0 sends its own to all")
        is_first = not self._consumer.rank.number
        with tf.device(private.HOST):
            own = [one for one in tf.nest.flatten(self._like, expand_composites=True) if one is not None]
            texts = tf.io.serialize_tensor(list(map(tf.io.serialize_tensor, own))).numpy() if is_first else b""
            data = self._consumer.group.gather_bytes(texts)[0]
            if item and is_first:
                return item
            parts = iter(map(tf.io.parse_tensor, tf.io.parse_tensor(data, tf.string), (one.dtype for one in own)))
            batch = tf.nest.map_structure(
                lambda one: one if one is None else next(parts), self._like, expand_composites=True
            )
            return self._item(batch, None, spot)
