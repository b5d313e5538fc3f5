"""Bringing the data of a plain `model.fit` back to where it was, whose order is Keras's and the program's.

An iterator whose state TensorFlow can save gets that back. Any other order must follow from seeds: the iterators of the
earlier epochs are then made again, and the batches that were done are read and dropped.
"""

import collections
import contextlib
import itertools
import json
import logging
from collections.abc import Iterator
from typing import Any, cast

import tensorflow as tf

from shardpoint.adapters import dataset_ops, datasets
from shardpoint.adapters.keras_epochs import FitInput
from shardpoint.data.pipeline import CommonBookmark, Mark
from shardpoint.data.prints import are_of_other_rows, pipeline_prints
from shardpoint.data.streams import as_batch, fingerprints
from shardpoint.errors import UsageError
from shardpoint.group.team import Team
from shardpoint.objects.randomness import python_held, python_state, set_python_state

logger = logging.getLogger("shardpoint")

_SHUFFLING_OPS = ("RandomShuffle", "Shuffle")


class NotedBookmark(CommonBookmark):
    """Also holds what worker 0 knows of the data."""

    def __init__(self) -> None:
        super().__init__()
        self.notes: dict[str, Any] = {}

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        return {**super()._serialize_to_tensors(), "notes": tf.constant(json.dumps(self.notes))}

    def _restore_from_tensors(self, tensors: dict[str, tf.Tensor]) -> None:
        super()._restore_from_tensors(tensors)
        self.notes = json.loads(tensors["notes"].numpy())


class Order:
    """Every worker makes the same calls. `bookmark` is to be saved."""

    def __init__(self, data: FitInput, team: Team, steps: int | None, epochs: int) -> None:
        self.bookmark = NotedBookmark()
        self._data, self._team, self._steps, self._epochs = data, team, steps and int(steps), int(epochs)
        dataset = data.dataset
        ops, seeds = (set(), []) if dataset is None else (datasets.ops_in_functions(dataset), datasets.seeds(dataset))
        shuffles_within = any(op.startswith(_SHUFFLING_OPS) for op in ops)
        self._is_python = "GeneratorDataset" in ops
        self._is_unseeded = [0, 0] in seeds or (shuffles_within and dataset_ops.global_seed() is None)
        self._prints = [] if dataset is None or team.rank else pipeline_prints(dataset)
        self._seeds: list[Any] = [seeds, dataset_ops.global_seed() if shuffles_within else None]
        self._is_same_each_epoch = data.is_arrays and not (shuffles_within or seeds)
        # Arrays are quick to read again, and their shuffle's stream is not part of the state. A cache would be.
        self._can_mark = not (data.is_distributed or dataset is None or datasets.needs_clean_up(dataset, ops))
        self._can_mark &= self._is_unseeded or not data.is_arrays
        self._since = data.first_epoch  # the epoch from which the order has been that of an undisturbed fit
        self._streams: list[Any] | None = None  # Python's, as the epoch began
        self._first_streams = python_state()
        self.spec = None if dataset is None else dataset.element_spec
        self._mark: Mark | None = None  # that a resume has yet to put back
        self._owed, self._sample = 0, list[object]()

    def begin_epoch(self, is_resumed: bool) -> None:
        is_replayed = self._data.lasts and self._data.items is None  # from its start, and with the draws of then
        if is_resumed and self._streams and not is_replayed:
            set_python_state(self._streams)
        self._streams = python_state() if self._is_python and self._team.workers == 1 else None

    def note(self, is_within_epoch: bool) -> None:
        """Call it before each save."""
        self.bookmark.notes = {"since": self._since, "steps": self._steps, "prints": self._prints, "seeds": self._seeds}
        self.bookmark.notes["workers"] = self._team.workers
        if is_within_epoch:
            has_drawn = self._is_python and python_state() != self._first_streams
            self.bookmark.notes |= {"streams": self._streams, "item": self._item_prints(), "has_drawn": has_drawn}
        self.bookmark.mark = None
        is_needed = is_within_epoch or (self._data.lasts and not self._data.is_arrays)
        if self._can_mark and is_needed and (iterator := self._data.iterator()) is not None:
            state = datasets.state_of(iterator, only_place=True)
            self._can_mark = state is not None
            # Once it has read ahead to the end of a pass, it no longer says which seeds the next pass gets.
            if self._can_mark and (self._is_unseeded or dataset_ops.seeds_in(state) >= len(self._seeds[0])):
                self.bookmark.mark = Mark(self._epochs, 0, state)

    def _item_prints(self) -> list[int]:
        """A generator, or the hooks of a PyDataset, may shuffle. The first item shows how."""
        with python_held(), contextlib.suppress(UsageError):  # Keras also takes what no tensor holds.
            if (item := self._data.items[0] if self._data.has_hooks else self._data.peeked) is not None:
                return fingerprints(as_batch(item, may_differ=True)[0])
        return []

    def go_back(self, done: int, is_within_epoch: bool) -> str:
        """Passes over the epochs that are done. It says why the next cannot go on where it was, or gives empty text."""
        data, notes = self._data, self._team.first(lambda: self.bookmark.notes)
        self._since, self._streams = done, notes.get("streams")
        if notes.get("steps") != self._steps:
            return "an epoch has another number of steps than at the save"
        if not notes or self._team.any(not self._team.rank and self._has_changed(notes["prints"]))[0]:
            return "the data is not that of the save"
        if notes.get("workers", self._team.workers) != self._team.workers and data.depends_on_workers:
            return "another number of workers share out the data"
        self._mark = self._usable_mark()
        is_unseeded, is_reseeded = self._team.any(
            self._is_unseeded, not self._team.rank and notes["seeds"] != self._seeds
        )
        if self._mark is None and (is_unseeded or is_reseeded):
            return "the data is shuffled without a seed, or with another one. Call keras.utils.set_random_seed"
        self._since = min(notes["since"], done)
        epochs = 0 if self._is_same_each_epoch else done - self._since
        if (reads := data.lasts and self._mark is None) and epochs and not data.is_arrays:
            logger.warning("Reading the %d epochs that are done again, as this iterator cannot be saved", epochs)
        self._owed = data.pass_over(epochs, reads)
        if is_within_epoch and self._team.any(self._is_python and not self._python_repeats(notes))[0]:
            return "Python code may shuffle the data without a seed. Call keras.utils.set_random_seed"
        return ""

    def _has_changed(self, prints: list[int]) -> bool:
        return len(prints) != len(self._prints) or are_of_other_rows(prints, self._prints)

    def _usable_mark(self) -> Mark | None:
        """It may hold the end of `repeat(epochs)`, or be of a pipeline that has been edited since."""
        mark = self.bookmark.mark
        if mark is None or not self._can_mark or (self._data.lasts and mark.passes != self._epochs):
            return None
        try:
            datasets.set_state(iter(cast(tf.data.Dataset, self._data.dataset)), mark.state)
        except tf.errors.OpError:
            return None
        return mark

    def _python_repeats(self, notes: dict[str, Any]) -> bool:
        data, item = self._data, notes["item"]
        if data.items is not None:
            is_lost = data.shuffles_items_at_random and self._streams is None
            return not (is_lost or are_of_other_rows(item, self._item_prints()))
        if data.lasts:  # It may be a generator that can be read only once.
            is_seeded = dataset_ops.global_seed() is not None or (bool(item) and not notes.get("has_drawn"))
            return is_seeded and not are_of_other_rows(item, self._item_prints())
        found = []
        for _ in range(2):
            if self._streams:
                set_python_state(self._streams)
            first = next(datasets.Reading(data.dataset, must_clean_up=True), None)
            found.append([] if first is None else fingerprints(as_batch(first, may_differ=True)[0]))
        return not are_of_other_rows(*found)

    def begin_step(self) -> None:
        """The iterator is only at hand once the first step begins."""
        if self._owed or self._mark:
            iterator, mark, owed = self._data.iterator(), self._mark, self._owed
            self._owed, self._mark = 0, None
            collections.deque(itertools.islice(iterator, owed), maxlen=0)
            if mark:
                self._sample = list(itertools.islice(iterator, 1))
                datasets.set_state(iterator, mark.state)

    def drop(self, iterator: Iterator[object], count: int) -> list[object]:
        """Leaves out batches that were done, and gives some like them. It gives none if the data has ended."""
        return self._sample or list(itertools.islice(iterator, count))
