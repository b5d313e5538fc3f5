"""Not drawing and broadcasting the first values of weights that a resume is about to overwrite.

Such a weight is made with zeros, and gets the value that it would have had as soon as anything uses it, or once the
restore has passed it over. So no program can tell.
"""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from crc32c import crc32c

from shardpoint.adapters import keras_first_values, keras_objects, private
from shardpoint.adapters.handles import assign
from shardpoint.objects.collectives import gatherer
from shardpoint.objects.rank import Rank

_LEAST_ELEMENTS = 1 << 18


class Postponed:
    def __init__(self, strategy: Any, rank: Rank) -> None:
        self._strategy, self._rank = strategy, rank
        self._waiting: dict[int, tuple[Any, Any]] = {}  # by id: a variable and its initializer
        self._watching = contextlib.ExitStack()
        self._is_on = False

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with keras_first_values.initializing(self._initialize), self._watching:
            self._watching.enter_context(keras_first_values.before_any_use(self._draw))
            self._is_on = True
            yield

    def _initialize(self, stock: Callable[[Any, Any], None], variable: Any, initializer: Any) -> None:
        if not self._can_wait(variable, initializer):
            stock(variable, initializer)
            return
        with private.without_broadcast(self._strategy):
            stock(variable, tf.zeros)
        self._waiting[id(variable)] = variable, copy.copy(initializer)

    def _can_wait(self, variable: Any, initializer: Any) -> bool:
        """Only if every worker can draw worker 0's value by itself."""
        in_scope = tf.distribute.get_strategy() is self._strategy and tf.distribute.in_cross_replica_context()
        if not (self._is_on and in_scope and tf.executing_eagerly() and math.prod(variable.shape) >= _LEAST_ELEMENTS):
            return False
        seed = keras_first_values.seed_of(initializer)
        recipe = -1 if seed is None else crc32c(repr((type(initializer), initializer.get_config(), seed)).encode())
        if self._rank.layout.workers == 1:
            return seed is not None
        agree = private.broadcasts(self._strategy) and (gatherer(self._strategy, self._rank)([recipe]) == recipe).all()
        return bool(agree) and seed is not None

    def _draw(self, variable: Any) -> None:
        if found := self._waiting.pop(id(variable), None):
            replicas = private.components(keras_objects.backend_variable(variable))
            with tf.init_scope(), tf.device(replicas[0].device):
                assign(replicas, found[1](tuple(variable.shape), dtype=replicas[0].dtype.name))

    def end(self) -> None:
        """After the restore."""
        self._is_on = False
        for variable, _ in list(self._waiting.values()):
            if private.restored_at(variable) < 0:
                self._draw(variable)
        self._waiting.clear()
        self._watching.close()
