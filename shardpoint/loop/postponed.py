"""Not drawing and broadcasting the first values of weights that a resume is about to overwrite.

Such a weight is made with zeros, and gets the value that it would have had as soon as anything uses it, or once the
restore has passed it over. So no program can tell.
"""

import contextlib
import copy
import functools
import math
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf
from crc32c import crc32c

from shardpoint.adapters import handles, keras_objects, private
from shardpoint.adapters.patches import Function, Patch
from shardpoint.group.workers import Group

_LEAST_ELEMENTS = 1 << 18


class Postponed:
    def __init__(self, group: Group) -> None:
        self._group, self._strategy = group, group.strategy
        self._replicas: dict[int, tuple[Any, tuple[Any, ...]]] = {}  # by id: a Keras variable, and its replicas
        self._watching = contextlib.ExitStack()
        self._is_on = False

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with Patch.INITIALIZE.around(self._initialize), self._watching:
            self._watching.enter_context(keras_objects.before_any_use(self._before_use))
            self._is_on = True
            try:
                yield
            finally:
                handles.postponed.clear()

    def _initialize(self, stock: Function, variable: keras.Variable, initializer: keras.Initializer) -> None:
        if not self._can_wait(variable, initializer):
            stock(variable, initializer)
            return
        with private.without_broadcast(self._strategy):
            stock(variable, tf.zeros)
        replicas = private.components(keras_objects.backend_variable(variable))
        self._replicas[id(variable)] = variable, replicas
        draw = functools.partial(_draw, replicas, copy.copy(initializer))
        handles.postponed.update({id(replica): draw for replica in replicas})

    def _can_wait(self, variable: keras.Variable, initializer: keras.Initializer) -> bool:
        in_scope = tf.distribute.get_strategy() is self._strategy and tf.distribute.in_cross_replica_context()
        if not (self._is_on and in_scope and tf.executing_eagerly() and math.prod(variable.shape) >= _LEAST_ELEMENTS):
            return False
        # With a seed, one of Keras's own initializers gives the same numbers whenever it is called.
        seed = getattr(initializer, "seed", None) if type(initializer).__module__.startswith("keras.") else None
        seed = seed if isinstance(seed, int) else None
        recipe = -1 if seed is None else crc32c(repr((type(initializer), initializer.get_config(), seed)).encode())
        if self._group.rank.layout.workers == 1 or self._group.is_apart:
            return seed is not None
        with self._group.ties.running(is_ours=True):
            agree = private.broadcasts(self._strategy) and (self._group.gather([recipe]) == recipe).all()
        return bool(agree) and seed is not None

    def _before_use(self, variable: keras.Variable) -> None:
        if id(variable) in self._replicas:
            for replica in self._replicas.pop(id(variable))[1]:
                handles.postponed.get(id(replica), lambda: None)()

    def end(self) -> None:
        self._is_on = False
        for variable, _ in list(self._replicas.values()):
            self._before_use(variable)
        self._watching.close()


def _draw(replicas: tuple[tf.Variable, ...], initializer: keras.Initializer) -> None:
    waiting = tuple(replica for replica in replicas if id(replica) in handles.postponed)
    with tf.init_scope(), tf.device(replicas[0].device):
        handles.assign(waiting, initializer(tuple(replicas[0].shape), dtype=replicas[0].dtype.name))
