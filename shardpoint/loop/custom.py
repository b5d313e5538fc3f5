"""A custom training loop: one that the program writes itself, over run.steps or run.batches."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from shardpoint.adapters import tpu
from shardpoint.data.kinds import require_batch_size, source_of, yields_batches
from shardpoint.data.source import Batch, Consumer, Transform, distribute, rows
from shardpoint.errors import UsageError
from shardpoint.format.dtypes import Nest
from shardpoint.loop import elastic, statistics
from shardpoint.loop.boundary import Loop, Stage
from shardpoint.loop.counting import Counting
from shardpoint.loop.equal import EqualReplicas
from shardpoint.loop.logs import StepLogs, sums
from shardpoint.loop.position import Position
from shardpoint.loop.tracking import Tracker
from shardpoint.objects.walk import walk
from shardpoint.plan.logs import Sums, added
from shardpoint.protocol.config import Config

logger = logging.getLogger("shardpoint")

ONE_LOOP = (
    "a run has one loop, which spans all epochs, or else calls of run.fit alone. For validation, use run.evaluate"
)


class CustomLoop:
    def __init__(
        self,
        config: Config,
        consumer: Consumer,
        tracker: Tracker,
        position: Position,
        logs: StepLogs,
        loop: Loop,
        equal: EqualReplicas,
    ) -> None:
        self._config, self._consumer, self._group, self._tracker = config, consumer, consumer.group, tracker
        self._position, self._logs, self._loop, self._equal = position, logs, loop, equal

    def _require_first(self) -> None:
        if self._loop.stage.has_begun:
            raise UsageError(ONE_LOOP)
        if not self._tracker.root:
            raise UsageError("call run.track(model=..., optimizer=...) before the loop, or nothing would be saved")
        self._loop.find_best_mode(None)
        if self._config.steps is None and self._position.steps_left and not self._group.rank.number:
            logger.info("The config has no steps, so the loop goes on until a break or run.stop()")

    def steps(self) -> Iterator[int]:
        self._require_first()
        return self._loop.steps(then=Stage.AFTER_LOOP)

    def batches(
        self, examples: object, size: int | None, map: Transform | None, shuffle: object, made: dict[object, Any]
    ) -> Iterator[Nest]:
        """`made` outlasts the attempt, for the source to keep things in."""
        self._require_first()
        layout = self._group.rank.layout
        if not yields_batches(examples):
            elastic.warn_of_small_batch(require_batch_size(size, layout.replicas), layout.devices, self._config)
        source = source_of(examples, size, map, shuffle, dataclasses.replace(self._consumer, made=made))
        if source.state:
            self._tracker.track_input(source.state)
        self._loop.adopt(source)
        batches = self._position.read(source) if self._position.steps_left else iter(())
        return self._shares(self._loop.clock.reading(batches), self._loop.steps(then=Stage.AFTER_LOOP))

    def _shares(self, batches: Iterator[Batch], steps: Iterator[int]) -> Iterator[Nest]:
        """A short last batch may leave a replica no example, from which BatchNormalization would learn NaN."""
        for _ in steps:
            for _ in self._position.skipped(batches):
                pass
            batch, held = next(batches), []
            self._position.train_on(batch)
            if empty := [device for device, size in enumerate(batch.sizes) if not size]:
                live = walk(self._tracker.root)
                held = statistics.hold(live, statistics.of_normalization(live), empty)
            shares = [one if size else rows(one, 0, 0) for one, size in zip(batch.shares, batch.sizes, strict=True)]
            yield distribute(self._group.strategy, shares)
            statistics.put_back(held)

    @functools.cached_property
    def _counting(self) -> Counting:
        return Counting(self._group)

    def evaluate(
        self, function: Callable[[Nest], Nest], examples: Nest, size: int | None, map: Transform | None
    ) -> Any:
        strategy, totals = self._group.strategy, list[Sums]()
        self._group.ties.meet()
        if self._group.rank.layout.workers > 1:
            self._loop.meet()
        if isinstance(examples, tf.data.Dataset) and examples.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise UsageError("the data never ends, so it has no mean. Evaluate a part of it, with .take(n)")
        source, on_replicas = source_of(examples, size, map, False, self._consumer), tpu.runner(strategy, function)
        with self._equal.released(), statistics.averaged(self._tracker.root, self._group), self._counting.evaluation():
            for batch in self._loop.evaluating(source.one_pass()):
                with self._counting.batch(batch):
                    results = on_replicas(distribute(strategy, batch.shares))
                own = itertools.cycle(strategy.experimental_local_results(results))  # the same object comes once
                for result, count in zip(own, batch.sizes, strict=False):
                    named = result if isinstance(result, Mapping) else {"": result}
                    totals.append(sums({name: [_per_example(value, count)] for name, value in named.items()}))
        if self._loop.stage.has_begun:
            self._logs.note_validation()
        means = self._loop.average(added(totals))
        return means.get("", means)


def _per_example(value: tf.Tensor, size: int) -> tf.Tensor:
    """A scalar is taken for the mean of its batch. An empty share's stand-in does not count."""
    return value if np.ndim(value) and size else np.full(size, value if size else 0)
