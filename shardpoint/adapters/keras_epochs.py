"""How the `model.fit` of Keras, or of tf-keras, reads its data. Neither tells its callbacks."""

import inspect
import itertools
import traceback
from collections import deque
from types import FrameType
from typing import Any

import tensorflow as tf

from shardpoint.adapters import datasets
from shardpoint.adapters.keras_callbacks import overrides_by_program


def frame_of_fit() -> FrameType | None:
    """Gives that of the stock `fit` that is calling, if one is."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()) if frame.f_code.co_name == "fit")
    return next((one for one in frames if not {"epoch_iterator", "data_handler"}.isdisjoint(one.f_locals)), None)


class FitInput:
    """Describes the training data of a `fit` that is under way.

    Attributes:
        dataset: What Keras has made of it, before a strategy shares it out. None if that cannot be seen.
        items: The PyDataset or Sequence, if it is one.
        lasts: Whether one iterator serves several epochs.
        is_arrays: Whether it is arrays, so that each epoch has all examples.
    """

    def __init__(self, frame: FrameType) -> None:
        self._frame, own = frame, frame.f_locals
        self.first_epoch, self._is_keras = int(own["initial_epoch"]), "epoch_iterator" in own
        self._epochs = epochs = own["epoch_iterator" if self._is_keras else "data_handler"]
        self._adapter = adapter = epochs.data_adapter if self._is_keras else epochs._adapter
        self._given = given = epochs._distributed_dataset if self._is_keras else epochs._dataset
        self.lasts = bool(epochs.steps_per_epoch) if self._is_keras else not adapter.should_recreate_iterator()
        found = given if isinstance(given, tf.data.Dataset) else getattr(given, "_original_dataset", None)
        self.dataset: tf.data.Dataset | None = found if found is not None else getattr(given, "_datasets", [None])[0]
        self.is_distributed = not isinstance(given, tf.data.Dataset)
        self.items: Any = getattr(adapter, "py_dataset" if self._is_keras else "_keras_sequence", None)
        self.is_arrays = hasattr(adapter, "_partial_batch_size") and not own["steps_per_epoch"]

    @property
    def shuffles_items_at_random(self) -> bool:
        """Newer versions of Keras seed that shuffle with the number of the epoch."""
        shuffles = getattr(self._adapter, "shuffle" if self._is_keras else "_shuffle_sequence", False)
        return bool(shuffles) and not hasattr(self._adapter, "_epoch")

    @property
    def peeked(self) -> Any:
        """Gives a generator's first batch, where Keras has kept it."""
        return next(iter(getattr(self._adapter, "_first_batches", None) or ()), None)

    @property
    def depends_on_workers(self) -> bool:
        """Tells whether a step may get other examples on another number of workers. They share out files whole."""
        if self.dataset is None or hasattr(self._given, "_datasets"):  # each has made its own
            return True
        policies = tf.data.experimental.AutoShardPolicy
        policy = self.dataset.options().experimental_distribute.auto_shard_policy
        return policy != policies.DATA and (policy != policies.AUTO or datasets.reads_files_or_a_shard(self.dataset))

    @property
    def has_hooks(self) -> bool:
        hooks = [name for name in ("on_epoch_begin", "on_epoch_end") if hasattr(self.items, name)]
        return overrides_by_program(self.items, *hooks)

    def iterator(self) -> Any:
        """Gives the one that is read next, or None. Keras replaces a lasting one as soon as its data has ended."""
        return self._epochs._current_iterator if self._is_keras and self.lasts else self._frame.f_locals["iterator"]

    def pass_over(self, epochs: int, reads: bool) -> int:
        """Makes the iterators and calls the hooks of so many epochs. Gives the batches that have yet to be dropped."""
        if not self._is_keras:
            for _ in range(0 if self.lasts else epochs):
                iter(self._given)
                self._adapter.on_epoch_end()
            return epochs * int(self._epochs.inferred_steps or 0) * reads
        for _ in range(epochs):
            with self._epochs.catch_stop_iteration():
                for first, last, iterator in self._epochs:
                    if reads:
                        count = last + 1 - first
                        if len(deque(itertools.islice(iterator, count))) < count:
                            raise StopIteration
                    elif not self._epochs.num_batches:  # only reading would find its end
                        self._adapter.on_epoch_end()
                        break
        return 0
