"""Variables that a model's step uses and that no tracked object holds, such as a counter in a closure.

One that training changes is saved. It goes by its name, and its place among the step's variables of that name.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import tensorflow as tf

from shardpoint.adapters import graphs, private
from shardpoint.adapters.keras_objects import Holder
from shardpoint.callbacks.state import CallbackState
from shardpoint.loop.writes import Traced, Writes, held_by
from shardpoint.objects.copies import Held, Place, held_in
from shardpoint.objects.walk import ObjectGraph, walk

OUTSIDE = "outside"  # their name in the run's own state


class Outside:
    def __init__(self, writes: Writes) -> None:
        self.saved, self._writes = Holder(), writes
        self.used: dict[str, tf.Variable] = {}

    def know(self, callbacks: CallbackState, of_data: Sequence[tf.Variable]) -> None:
        """`of_data` are the variables that the pipeline reads, which a callback may set."""
        self._callbacks, self._of_data = callbacks, of_data

    def find(self, step: Traced, live: ObjectGraph) -> None:
        """Takes the variables of the first trace of the training step."""
        if self.used:
            return
        held, numbers = held_by(live), defaultdict[str, Iterator[int]](itertools.count)
        outside = (
            _whole(replica) for replica in [*graphs.replicas_used(step), *self._of_data] if id(replica) not in held
        )
        for variable in {id(one): one for one in outside}.values():
            name = re.sub(r"_\d+\b", "", private.variable_name(variable).rpartition("/")[2])
            self.used[f"{name}-{next(numbers[name])}"] = variable

    def before_call(self, step: Traced) -> None:
        """The replicas run a copy of the traced step, which does not list its variables."""
        self._writes.before_call(step)

    def adopt(self, replica: tf.Variable) -> bool:
        found = {name: variable for name, variable in self.used.items() if variable is _whole(replica)}
        self.saved.children |= found
        return bool(found) or any(variable is _whole(replica) for variable in self._callbacks.variables())


def held_outside(variables: Mapping[str, object]) -> dict[Place, Held]:
    live = walk(dict(variables))
    return held_in(OUTSIDE, live, set(live.resources))


def _whole(replica: tf.Variable) -> tf.Variable:
    container = private.container_of(replica.handle)
    return replica if container is None else container
