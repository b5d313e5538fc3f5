"""The source for a pipeline of each worker's own, whose elements are the batches of single replicas."""

import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from shardpoint.adapters import dataset_ops
from shardpoint.data.pipeline import Bookmark, Mark, Pipeline
from shardpoint.data.source import Consumer, Spot, rows
from shardpoint.data.streams import Item, Stream, as_batch, fingerprints
from shardpoint.data.tfdata import stages
from shardpoint.errors import DivergedError, MismatchError, UsageError
from shardpoint.format.dtypes import Nest
from shardpoint.format.manifest import Progress
from shardpoint.objects.randomness import python_state, with_python_state
from shardpoint.protocol.config import resize_warning

NAME = "input"  # in recovery.afresh_on_resize
_NO_CHANCE = 3  # batches
_ORDER = "a pipeline on each of"


def _own_pipeline(make: Callable[[Any], Any], consumer: Consumer) -> object:
    """All workers draw worker 0's random numbers in `make`, so that they shuffle alike before they shard.

    A survivor does not call it again, and a newcomer must get the numbers that the survivors got.
    """
    group, made = consumer.group, {} if consumer.made is None else consumer.made
    state, dataset = made.get(id(make)) or (json.dumps([dataset_ops.seed_state(), python_state()]).encode(), None)
    given = group.gather_bytes(b"" if group.rank.number else state)[0]
    if dataset is None:
        of_tensorflow, of_python = json.loads(given)
        context = tf.distribute.InputContext(group.rank.layout.workers, group.rank.number, group.rank.layout.replicas)
        with dataset_ops.with_seed_state(of_tensorflow), with_python_state(of_python), stages.per_worker():
            made[id(make)] = given, (dataset := make(context))
    elif given != state:
        group.ties.give_up("the newcomers would shuffle their pipelines otherwise than the survivors")
    return dataset


class PerWorker(Stream):
    """A pass ends when every worker's data has. Until then, those that have run out take part with empty shares."""

    def __init__(self, make: Callable[[Any], Any], consumer: Consumer) -> None:
        layout = consumer.rank.layout
        dataset = _own_pipeline(make, consumer)
        if consumer.made is not None:
            consumer.group.ties.hold_part()
        if not isinstance(dataset, tf.data.Dataset):
            raise UsageError(
                f"a function that is given as examples must return a tf.data.Dataset, not a {type(dataset).__name__}"
            )
        order = f"{_ORDER} {layout.workers} workers with {layout.devices} devices"
        super().__init__(Pipeline(dataset, consumer, Bookmark()), consumer, order)
        self._per_step = layout.devices
        lengths = self._gather([-1 if self.steps is None else self.steps])
        self.steps = None if lengths.min() < 0 else -(-int(lengths.max()) // layout.devices)
        self._stand_in: Nest = None
        self._alike = 0  # batches in a row that two workers have had in common

    def adopt(self, progress: Progress, is_reseeded: bool) -> Progress:
        may_start_afresh = not {NAME, "*"}.isdisjoint(self._consumer.afresh)
        if self._consumer.may_resize and not may_start_afresh:
            self._consumer.warn("%s", resize_warning("each worker has a pipeline of its own", NAME))
        if (progress.order or "").startswith(_ORDER) and progress.order != self._order:
            if progress.position and not may_start_afresh:
                raise MismatchError(
                    f"the position in the data is that of {progress.order}. Resume on that number, or start the pass "
                    f"afresh with recovery.afresh_on_resize: [{NAME}]"
                )
            self.starts_anew = bool(progress.position)
            if progress.position:
                self._consumer.say("The number of workers has changed, so their pipelines start this pass afresh")
            progress = progress.model_copy(update={"order": self._order, "position": 0})
            self.state.mark = None
        return super().adopt(progress, is_reseeded)

    def _length(self) -> int | None:
        return self.steps

    def _is_out_of_place(self, item: Item | None, progress: Progress) -> bool:
        """Only worker 0's last batch is stored, and its data may have run out before the others'."""
        return super()._is_out_of_place(item, progress) if item else self._has_changed

    def _items(self, elements: Iterator[tuple[Nest, Mark | None]], spots: Iterator[Spot]) -> Iterator[Item]:
        while group := list(itertools.islice(elements, self._per_step)):
            batches, sizes = zip(*(as_batch(element) for element, _ in group), strict=True)
            if self._stand_in is None:
                self._stand_in = self._consumer.prepare(rows(batches[0], 0, 1), ())
            empty = self._per_step - len(group)
            shares = [*self._consumer.deliver(batches, next(spots)), *[self._stand_in] * empty]
            mark = next((mark for _, mark in group if mark), None)
            yield Item(shares, [*sizes, *[0] * empty], sum(sizes), fingerprints(batches[0]), mark)

    def _agree(self, item: Item | None, is_last: bool, spot: Spot) -> tuple[Item, int, bool] | None:
        telling = sum(item.prints) if item and any(one & 1 for one in item.prints) else 0
        sizes, lasts, prints = self._gather([item.size if item else 0, is_last, telling]).T
        if not sizes.any():
            return None
        self._alike = (self._alike + 1) * (len(set(prints[prints > 0])) < (prints > 0).sum())
        if self._alike == _NO_CHANCE:
            raise DivergedError(
                f"two workers read the same examples, up to {spot}. Shard the pipeline by the context's "
                "input_pipeline_id, or pass the tf.data.Dataset itself"
            )
        if item is None:
            item = Item([self._any_example()] * self._per_step, [0] * self._per_step, 0, [], None)
        return item, int(sizes.sum()), bool(lasts.all())

    def _any_example(self) -> Nest:
        if self._stand_in is None:
            element = self._passes.first()
            if element is None:
                raise UsageError(
                    f"the pipeline of worker {self._consumer.rank.number} yields no batch. Are there fewer files than "
                    "workers?"
                )
            self._stand_in = self._consumer.prepare(rows(as_batch(element)[0], 0, 1), ())
        return self._stand_in
