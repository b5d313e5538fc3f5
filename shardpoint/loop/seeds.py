"""Random streams that differ by replica."""

import contextlib
import hashlib
import random
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from shardpoint.adapters import dataset_ops, keras_objects, private
from shardpoint.adapters.handles import assign, read_replica
from shardpoint.adapters.patches import Function, Patch
from shardpoint.format.placement import PerReplica, Reduction
from shardpoint.format.replicas import fold
from shardpoint.format.values import Value
from shardpoint.group.collectives import outside_scope
from shardpoint.group.rank import Rank
from shardpoint.group.workers import Group
from shardpoint.objects.randomness import python_held, python_mark, python_state, unseeded
from shardpoint.objects.tensors import to_tensor
from shardpoint.objects.walk import ObjectGraph


def fold_seeds(live: ObjectGraph, rank: Rank) -> None:
    """Gives each replica its own stream in every Keras seed that is new, or all would draw the same dropout mask."""
    for number, variable in live.variables().items():
        is_seed = variable.placement == PerReplica(Reduction.SEED)
        if is_seed and variable.parts and private.restored_at(live.objects[number]) < 0:
            replicas = variable.parts[0].replicas
            for device, replica in enumerate(replicas):
                state = fold(private.host_view(read_replica(replica)), 0, rank.number * len(replicas) + device)
                assign((replica,), to_tensor(Value(variable.dtype, state)))
            private.mark_restored(live.objects[number], 0)  # older than any restore, and no longer new


def _derived(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4], "little") >> 2


class GlobalStreams:
    """Seeds the streams that no tracked object holds, which a program would seed alike on every worker and start."""

    def __init__(self, group: Group, exits: contextlib.ExitStack) -> None:
        self._strategy, self._group, self._exits = group.strategy, group, exits
        self._generators: tuple[Any, Any] | None = None  # Keras's: for the replicas, and for code outside them
        self._stock: dict[int, keras.random.SeedGenerator] = {}  # Keras's own, of each thread that has used it
        self._is_untouched = True  # Until a stream has to be seeded, Keras's own is used, as model.fit would.
        self._is_common = False  # whether all workers draw the same numbers
        self._first: tuple[int, Callable[[], None]] | None = None  # TensorFlow's seed, and what puts Python's back
        self.first_print = 0  # of the streams, when the first loop began

    def install(self) -> None:
        if self._generators is None:
            with self._strategy.scope():
                in_replicas = keras.random.SeedGenerator(0, name="global_seeds")
            outside = outside_scope(lambda: keras.random.SeedGenerator(0, name="global_seeds"))
            self._generators = in_replicas, outside

            def choose(stock: Function) -> Any:
                if tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context():
                    return in_replicas
                if not self._is_untouched:
                    return outside
                return self._stock.setdefault(id(found := stock()), found)

            self._exits.enter_context(Patch.GLOBAL_SEEDS.around(choose))
            self._seed_keras(_base(), "before the loop")

    def variables(self) -> list[tf.Variable]:
        """Gives the replicas of Keras's global streams, which are seeded at each start and never saved."""
        assert self._generators is not None
        generators = [*self._generators, *self._stock.values()]
        return [
            replica for one in generators for replica in private.replicas_of(keras_objects.backend_variable(one.state))
        ]

    def rewind(self) -> None:
        """Makes the streams what they were before the first loop, as a newcomer's are."""
        assert self._first is not None
        tf.random.set_seed(self._first[0])
        self._first[1]()

    def begin(self, step: int) -> None:
        """TensorFlow's and Keras's then differ by worker, unless they are common. None repeats an earlier step's."""
        self.install()
        if self._first is None:
            self._first = dataset_ops.global_seed() or 0, python_mark()
            self.first_print = _print()
        base, rank = _base(), 0 if self._is_common else self._group.rank.number
        self._is_untouched &= self._is_common and not step
        self._seed_keras(base, rank, step)
        if rank or step:
            tf.random.set_seed(_derived(base, rank, step))
            unseeded.reseed(rank, step)
        unseeded.is_on = False
        if step:
            random.seed(_derived(random.getrandbits(32), step))
            np.random.seed(_derived(np.random.randint(1 << 30), step))

    @contextlib.contextmanager
    def lent(self, call: int, is_common: bool) -> Iterator[None]:
        """Makes what follows a call of run.fit draw the same on every worker, whether or not the call trained."""
        after, before = _derived(_base(), "after", call), dataset_ops.global_seed()
        self._is_common = is_common
        try:
            with python_held():
                yield
        except BaseException:
            tf.random.set_seed(before)  # for a survivor, which makes the call again
            raise
        self._is_untouched, unseeded.is_on = False, True
        tf.random.set_seed(after)
        self._seed_keras(after)

    def _seed_keras(self, *parts: object) -> None:
        assert self._generators is not None
        in_replicas, outside = (keras_objects.backend_variable(one.state) for one in self._generators)
        for number, variable in enumerate([outside, *private.components(in_replicas)]):
            state = [_derived(*parts, number, word) % 100_000 for word in range(2)]  # Keras multiplies it by 5,387
            assign((variable,), tf.constant(state, variable.dtype))


def _base() -> int:
    return int(tf.compat.v1.random.get_seed(0)[0])


def _print() -> int:
    generators = [one.bit_generator.state for one in unseeded.generators]
    return _derived(dataset_ops.global_seed(), python_state(), generators)
