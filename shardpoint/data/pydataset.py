"""Opening a keras.utils.PyDataset at any batch of any pass."""

import itertools
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import keras
import numpy as np

from shardpoint.data.shuffle import example_indices, example_seeds
from shardpoint.data.source import Consumer
from shardpoint.format.dtypes import Nest
from shardpoint.objects.randomness import python_seeded


class Items:
    """Each item is a global batch. With `shuffle` they come in another order in each pass, as in Keras."""

    state = None
    may_vary = True

    def __init__(self, dataset: keras.utils.PyDataset, shuffle: bool, consumer: Consumer) -> None:
        self._dataset, self._shuffle, self._seed = dataset, shuffle, consumer.seed
        self.steps: int | None = dataset.num_batches
        self._begun = 0

    def first(self) -> Nest:
        return self._dataset[0] if self.steps != 0 else None

    def prints(self) -> list[int]:
        return []

    def explain(self) -> None:
        pass

    def skip(self, passes: int) -> None:
        """Keras calls on_epoch_end before the first pass too. A hook that shuffles does so alike on every worker."""
        while self._begun < passes:
            with python_seeded(int(example_seeds(self._seed, np.array([self._begun]))[0])):
                self._dataset.on_epoch_end()
                self._dataset.on_epoch_begin()
            self._begun += 1

    def open(self, passes: int, start: int) -> Iterator[tuple[Nest, None]]:
        self.skip(passes + 1)
        length = self._dataset.num_batches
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
