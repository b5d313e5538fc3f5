"""Making the variables that may differ by replica equal, for a step that every replica runs on the whole batch."""

import contextlib
import weakref
from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf

from shardpoint.adapters import keras_objects, private
from shardpoint.adapters.handles import assign, read_replica
from shardpoint.format.dtypes import Array
from shardpoint.format.placement import PerReplica, Reduction
from shardpoint.format.replicas import to_primary
from shardpoint.format.values import Value
from shardpoint.group.workers import Group
from shardpoint.objects.resources import Variable
from shardpoint.objects.tensors import to_tensor
from shardpoint.objects.walk import ObjectGraph, walk


class EqualReplicas:
    """Every worker must call the same methods in the same order.

    A metric's variable is otherwise the sum of its replicas. While it is taken, each replica holds that sum.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self._taken: weakref.WeakValueDictionary[int, tf.Variable] = weakref.WeakValueDictionary()
        self._totals: weakref.WeakValueDictionary[int, tf.Variable] = weakref.WeakValueDictionary()

    def take(self, live: ObjectGraph, has_stepped: bool = False) -> None:
        """Gives every replica the value that a checkpoint would have: the sum, the mean or the first.

        With `has_stepped`, every replica has already counted one whole batch, so the first one's value is right.
        """
        new: dict[int, tuple[tf.Variable, object, Variable]] = {}
        for node, variable in live.variables().items() if self._group.rank.layout.replicas > 1 else ():
            thing = live.objects[node]
            if isinstance(variable.placement, PerReplica) and len(variable.parts) == 1:
                held = keras_objects.backend_variable(thing) if isinstance(thing, keras.Variable) else thing
                if id(held) not in self._taken:
                    new.setdefault(id(held), (held, thing, variable))
        for (held, thing, variable), values in zip(
            new.values(), self._of_all([one[2] for one in new.values()]), strict=True
        ):
            assert isinstance(variable.placement, PerReplica)
            reduction = variable.placement.reduction
            if reduction is Reduction.SUM:
                has_counted = private.restored_at(thing) >= 0 or id(held) in self._totals
                is_new = not has_counted and all(np.array_equal(value, values[0]) for value in values)
                reduction = Reduction.FIRST if is_new else reduction  # each replica was given the first value
                private.set_aggregation(held, tf.VariableAggregation.ONLY_FIRST_REPLICA)
                self._totals[id(held)] = held
            elif reduction is Reduction.MEAN and held.synchronization == tf.VariableSynchronization.ON_READ:
                private.set_aggregation(held, tf.VariableAggregation.ONLY_FIRST_REPLICA)  # or a read needs all workers
            elif reduction is Reduction.SEED and private.restored_at(thing) < 0:
                private.mark_restored(thing, 0)  # so that it is not given a stream for each replica
            primary, stacked = to_primary(Reduction.FIRST if has_stepped else reduction, variable.dtype, values)
            if stacked is not None:
                assign(variable.parts[0].replicas, to_tensor(Value(variable.dtype, primary)))
            self._taken[id(held)] = held

    def follow_first(self) -> None:
        """Gives all replicas what worker 0 has, which may have drawn random numbers or run the model by itself."""
        variables = list(walk({"variables": list(self._taken.values())}).variables().values())
        for variable, values in zip(variables, self._of_all(variables), strict=True):
            if any(value.tobytes() != values[0].tobytes() for value in values):
                assign(variable.parts[0].replicas, to_tensor(Value(variable.dtype, values[0])))

    def _of_all(self, variables: list[Variable]) -> list[list[Array]]:
        """Gives each variable's value on every replica."""
        own = [np.stack([private.host_view(read_replica(r)) for r in one.parts[0].replicas]) for one in variables]
        found: list[list[Array]] = [[] for _ in own]
        for data in self._group.gather_bytes(b"".join(array.tobytes() for array in own)) if own else ():
            offset = 0
            for values, like in zip(found, own, strict=True):
                stacked = np.frombuffer(data, like.dtype, like.size, offset).reshape(like.shape)
                values += [stacked[replica, ...] for replica in range(len(stacked))]
                offset += like.nbytes
        return found

    def release(self) -> list[tf.Variable]:
        """Lets each replica count its own examples again, and gives the variables that were taken."""
        taken = list(self._taken.values())
        for held in (held for held in taken if id(held) in self._totals):
            private.set_aggregation(held, tf.VariableAggregation.SUM)
            replicas = private.replicas_of(held)
            assign(replicas[not self._group.rank.number :], tf.zeros(held.shape, held.dtype))
        self._taken.clear()
        return taken

    @contextlib.contextmanager
    def released(self) -> Iterator[None]:
        taken = self.release()
        yield
        self.take(walk({"variables": taken}))
