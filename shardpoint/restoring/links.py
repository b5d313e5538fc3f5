"""Finding the lookup layer whose tokens a weight has a row for.

A table follows the lookup layer that a model's graph shows to feed it. Without such a graph it follows the lookup layer
whose numbers of tokens it has as rows, then and now. Where that leaves a doubt, the restore is refused.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardpoint.adapters import keras_graphs, keras_objects, private
from shardpoint.errors import MismatchError
from shardpoint.format.dtypes import Array
from shardpoint.objects.walk import ObjectGraph
from shardpoint.restoring.loading import Rows

Label = Callable[[int], str]

ADVICE = "Make the model with Keras's functional API, or put each lookup layer and its table in a layer of their own"


@dataclass(frozen=True, eq=False)
class Lookup:
    node: int  # of its vocabulary, among the program's objects
    layer: Any
    stored: int  # the number of tokens
    sources: Array  # the stored place of each of its tokens, or -1 for a new one

    @property
    def has_moved(self) -> bool:
        """Tells whether a token's number has changed, or a new token has the number of an old one."""
        places = np.arange(len(self.sources))
        return not np.array_equal(self.sources, np.where(places < self.stored, places, -1))

    def has_sizes(self, stored: int, now: int) -> bool:
        """A table may have a row or two to spare, as for padding."""
        return 0 <= stored - self.stored == now - len(self.sources) <= 2

    def fits_in(self, stored: int, now: int) -> bool:
        return self.stored <= stored and len(self.sources) <= now


class Links:
    def __init__(self, live: ObjectGraph, lookups: list[Lookup], label: Label) -> None:
        self._live, self._lookups, self._label = live, lookups, label
        self._variables = live.variables()
        self._parents: dict[int, list[int]] = {}
        for number, node in enumerate(live.graph.nodes):
            for _, child in node.links():
                self._parents.setdefault(child, []).append(number)
        self._tables = [table for thing in live.objects if (table := keras_graphs.table_of(thing)) is not None]

    def rows_of(self, node: int, stored: tuple[int, ...]) -> tuple[Rows | None, Lookup | None]:
        thing, now = self._live.objects[node], self._variables[node].shape
        holders = (private.unwrapped(self._live.objects[parent]) for parent in self._parents.get(node, ()))
        layer = next(filter(keras_objects.is_layer, holders), None)
        if len(stored) != len(now) or not now:
            return None, None
        is_table = any(thing is table for table in self._tables)
        axis, lookup = (
            (0, self._of_table(node, layer, stored[0], now[0]))
            if is_table
            else self._of_other(node, layer, stored, now)
        )
        if lookup and (lookup.has_moved or stored != now):
            spare = stored[axis] - lookup.stored if lookup.has_sizes(stored[axis], now[axis]) else 0
            sources = np.concatenate([lookup.sources, lookup.stored + np.arange(spare)])
            return Rows(axis, stored[axis], sources, (lookup.stored, len(lookup.sources))), lookup
        may_be_table = is_table or layer is None or not type(layer).__module__.startswith(("keras.", "tf_keras."))
        return Rows(0, stored[0]) if may_be_table and now[0] > stored[0] else None, lookup

    def _fed_by(self, layer: Any) -> list[Lookup] | None:
        """Gives None unless the graph shows that all its input comes straight from lookup layers."""
        found = [[one for one in self._lookups if one.layer is feeder] for feeder in keras_graphs.feeders(layer) or ()]
        return [own[0] for own in found] if found and all(found) else None

    def _of_table(self, node: int, layer: Any, stored: int, now: int) -> Lookup | None:
        if fed := self._fed_by(layer):
            if not all(lookup.fits_in(stored, now) for lookup in fed):
                raise MismatchError(f"{self._label(node)} has fewer rows than {self._label(fed[0].node)} has tokens")
            return self._only(node, fed)
        if exact := [lookup for lookup in self._lookups if lookup.has_sizes(stored, now)]:
            return self._only(node, self._nearest(node, exact))
        # A table with room to spare shows nothing by its size. It follows only a lookup layer that it is alone with.
        near = self._nearest(node, self._lookups, alone=True)
        return self._only(node, near) if near and all(one.fits_in(stored, now) for one in near) else None

    def _of_other(
        self, node: int, layer: Any, stored: tuple[int, ...], now: tuple[int, ...]
    ) -> tuple[int, Lookup | None]:
        """Such as the kernel that gets one-hot vectors, or the kernel and bias that score each token."""
        fed = self._fed_by(layer) if keras_graphs.is_dense(layer) and len(now) == 2 else None
        if fed and all(one.layer.output_mode != "int" and one.fits_in(stored[0], now[0]) for one in fed):
            return 0, self._only(node, fed)
        for axis, sizes in enumerate(zip(stored, now, strict=True)):
            exact = [lookup for lookup in self._lookups if lookup.has_sizes(*sizes)]
            if exact and sizes[0] != sizes[1]:
                return axis, self._only(node, self._nearest(node, exact))
            is_hidden = bool(keras_graphs.feeders(layer)) and (axis < len(now) - 1 or keras_graphs.is_inner(layer))
            for lookup in exact if not is_hidden else ():
                if lookup.has_moved and sizes[0] == lookup.stored:
                    if len(now) == 2 and not axis and not type(layer).__module__.startswith(("keras.", "tf_keras.")):
                        return axis, self._only(node, self._nearest(node, exact))
                    raise MismatchError(
                        f"{self._label(node)} is as long as {self._label(lookup.node)}, whose tokens have changed "
                        "places, and it is not known whether it goes by token. Keep the stored order, or leave it out"
                    )
        return 0, None

    def _nearest(self, node: int, lookups: list[Lookup], alone: bool = False) -> list[Lookup]:
        """Gives those within the smallest object that holds the weight and one of them."""
        seen, level = {node}, {node}
        while level := {parent for one in level for parent in self._parents.get(one, ())} - seen:
            seen |= level
            within = self._live.graph.below(level)
            if near := [lookup for lookup in lookups if lookup.node in within]:
                tables = sum(self._live.numbers.get(id(table)) in within for table in self._tables)
                return [] if alone and tables > 1 else near
        return []

    def _only(self, node: int, lookups: list[Lookup]) -> Lookup:
        first, *others = lookups
        for other in others:
            if not np.array_equal(first.sources, other.sources):
                names = " or ".join(self._label(one.node) for one in (first, other))
                raise MismatchError(f"it is not known whether the rows of {self._label(node)} follow {names}. {ADVICE}")
        return first
