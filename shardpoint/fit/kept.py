"""What run.fit keeps of the state that a call has ended on, so that a resume can show it to the code that follows."""

import logging
import math
from collections.abc import Mapping, Sequence

import keras
import tensorflow as tf

from shardpoint.format.dtypes import DTYPES
from shardpoint.format.placement import MEAN, PerReplica
from shardpoint.group.workers import Group
from shardpoint.objects.copies import Copy, Held, Place, held_in, weights_of
from shardpoint.objects.resources import Hooked, Variable
from shardpoint.objects.walk import walk
from shardpoint.plan.rules import resolve

logger = logging.getLogger("shardpoint")

_MUCH_BYTES = 1 << 30


def state_of(model: keras.Model, tracked: Mapping[str, object], afresh: Sequence[str]) -> dict[Place, Held]:
    """Gives the model's weights, and as the `rest` all else that it and the tracked objects hold.

    That leaves out iterators and caches, and what a resize starts afresh.
    """
    weights, live = weights_of(model), walk({"model": model, "metrics": list(model.metrics), "tracked": dict(tracked)})
    left_out = live.graph.below(node for path in afresh for node in resolve(live.graph, f"tracked/{path}"))
    left_out |= {live.numbers[id(one.thing)] for one in weights.values()}
    for node, one in live.resources.items():
        if isinstance(one, Hooked) and (one.is_portable or isinstance(one.trackable, tf.data.Iterator)):
            left_out.add(node)
    return {**weights, **held_in("rest", live, live.resources.keys() - left_out)}


def is_learned(held: Held) -> bool:
    """Tells a variable of the model's from a seed or a total, which a last prediction or evaluation may move."""
    if not isinstance(held.resource, Variable):
        return False
    return not isinstance(held.resource.placement, PerReplica) or held.resource.placement == MEAN


class Copier:
    """Copies the state of one call after another. What has not changed since its last copy shares that."""

    def __init__(self, group: Group) -> None:
        self._group, self._bytes = group, 0
        self._last: dict[object, tuple[Held, Copy]] = {}  # by the id of a variable, or else by place

    def differing(self, pairs: Sequence[tuple[Copy, Held]]) -> list[bool]:
        """Tells of each copy whether it differs on any worker. Every worker must call it."""
        own = [not copy.is_like(held.resource) for copy, held in pairs]
        return [bool(column.any()) for column in self._group.gather(own).T] if own else []

    def copies(self, state: Mapping[Place, Held]) -> dict[Place, Copy]:
        keys = {place: id(one.thing) if isinstance(one.resource, Variable) else place for place, one in state.items()}
        known = [place for place in state if keys[place] in self._last]
        differing = self.differing([(self._last[keys[place]][1], state[place]) for place in known])
        for place in state.keys() - {place for place, differs in zip(known, differing, strict=True) if not differs}:
            self._last[keys[place]] = state[place], Copy(state[place].resource)
        return {place: self._last[keys[place]][1] for place in state}

    def count(self, calls: Sequence[Mapping[Place, Copy]]) -> None:
        """Says once what the copies of the ended calls cost, when that has become much."""
        resources = {id(copy): copy.resource for copies in calls for copy in copies.values()}.values()
        size = sum(math.prod(one.shape) * DTYPES[one.dtype].itemsize for one in resources if isinstance(one, Variable))
        if self._bytes <= _MUCH_BYTES < size:
            logger.info(
                "The run keeps the state that each call of run.fit has ended on, in memory and in each checkpoint. "
                "That is now %.1f GB. One call with more epochs would need none of it", size / 1e9,
            )  # fmt: skip
        self._bytes = size
