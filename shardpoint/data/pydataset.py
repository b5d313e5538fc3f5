"""Opening a keras.utils.PyDataset at any batch of any pass."""

import itertools
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import keras
import numpy as np
import tensorflow as tf

from shardpoint.data.shuffle import example_indices, example_seeds
from shardpoint.data.source import Consumer
from shardpoint.format.dtypes import Nest
from shardpoint.objects.randomness import python_seeded

LASTING_HOOKS = "what a PyDataset's hooks have done cannot be undone"


class Hooks:
    """Calls a PyDataset's own on_epoch_end and on_epoch_begin. Each call has a seed, so all workers shuffle alike.

    A resume makes the calls of all earlier epochs again. For any other data this does nothing.
    """

    def __init__(self, data: object, seed: int, is_validation: bool = False) -> None:
        self._data, self._seed, self._called = data if isinstance(data, keras.utils.PyDataset) else None, seed, 0
        # Keras calls on_epoch_end before training too, and before each validation.
        self._round = ("on_epoch_end", "on_epoch_begin", *["on_epoch_end"] * is_validation)

    def _call_until(self, count: int) -> None:
        while self._data is not None and self._called < count:
            epoch, turn = divmod(self._called, len(self._round))
            with python_seeded(int(example_seeds(self._seed, np.array([epoch]))[0]) + turn // 2):
                getattr(self._data, self._round[turn])()
            self._called += 1

    def begin(self, epoch: int) -> None:
        self._call_until(epoch * len(self._round) + 2)

    def end(self, epoch: int) -> None:
        """Epoch -1 ends before training begins."""
        self._call_until(epoch * len(self._round) + 3)

    def has_ended(self, epoch: int) -> bool:
        return self._called >= epoch * len(self._round) + 3

    @property
    def do_anything(self) -> bool:
        stock = keras.utils.PyDataset
        hooks = (getattr(getattr(self._data, name, None), "__func__", None) for name in self._round)
        return self._data is not None and not set(hooks) <= {stock.on_epoch_begin, stock.on_epoch_end}


class Items:
    """Each item is a global batch. With `shuffle` they come in another order in each pass, as in Keras."""

    state = None
    may_vary = keeps_order = has_index = True
    is_sharded = False

    def __init__(self, dataset: keras.utils.PyDataset, shuffle: bool, consumer: Consumer) -> None:
        self._dataset, self._shuffle, self._seed = dataset, shuffle, consumer.seed
        self.steps: int | None = dataset.num_batches
        self._hooks = Hooks(None if consumer.is_fit else dataset, consumer.seed)
        if self._hooks.do_anything:
            consumer.group.ties.prevent(LASTING_HOOKS)

    def first(self) -> Nest:
        return self._dataset[0] if self.steps != 0 else None

    sample = first

    def variables(self) -> list[tf.Variable]:
        return []

    def prints(self) -> list[int]:
        return []

    def explain(self) -> None:
        pass

    def skip(self, passes: int) -> None:
        self._hooks.begin(passes - 1)

    def open(self, passes: int, start: int) -> Iterator[tuple[Nest, None]]:
        self.skip(passes + 1)
        length = self.steps = self._dataset.num_batches
        if length is None:
            return self._fetched(itertools.count(start))
        places = np.arange(start, length)
        order = example_indices(self._seed, length, passes * length + places) if self._shuffle and length else places
        return self._fetched(iter(order.tolist()))

    def _fetched(self, indices: Iterator[int]) -> Iterator[tuple[Nest, None]]:
        threads = max(self._dataset.workers, 1)
        with ThreadPoolExecutor(threads, "shardpoint-items") as pool:
            ahead: deque[Future[Nest]] = deque()
            for index in indices:
                ahead.append(pool.submit(self._dataset.__getitem__, index))
                if len(ahead) >= threads:
                    yield ahead.popleft().result(), None
            while ahead:
                yield ahead.popleft().result(), None
