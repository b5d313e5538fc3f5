"""Finding the lookup layer whose tokens a weight has a row for.

A weight follows the lookup layer that a model's graph shows to feed it. Where the graph leaves that open, it follows
the lookup layer whose numbers of tokens it has as rows, then and now. Where a doubt remains, the restore is refused.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from shardpoint.adapters import keras_graphs, keras_objects, private
from shardpoint.adapters.keras_graphs import Use
from shardpoint.errors import MismatchError
from shardpoint.format.dtypes import Array, Shape
from shardpoint.objects.walk import ObjectGraph
from shardpoint.restoring.loading import Rows

Label = Callable[[int], str]

_ADVICE = "Make the model with Keras's functional API, or put each lookup layer and its table in a layer of their own"
_KEEP_ORDER = "Keep the stored order, or leave it out"


@dataclass(frozen=True, eq=False)
class Lookup:
    node: int  # of its vocabulary, among the program's objects
    layer: Any
    stored: int | None  # the number of tokens, unless the checkpoint lacks them
    sources: Array  # the stored place of each of its tokens, or -1 for a new one

    @property
    def gives_ids(self) -> bool:
        return bool(self.layer.output_mode == "int")

    @property
    def has_moved(self) -> bool:
        """Tells whether a token's number has changed, or a new token has the number of an old one."""
        places = np.arange(len(self.sources))
        return not np.array_equal(self.sources, np.where(places < (self.stored or 0), places, -1))

    def has_sizes(self, stored: int, now: int, spare: int = 2) -> bool:
        """A table may have a row or two to spare, as for padding."""
        more = now - len(self.sources)
        return 0 <= more <= spare and (stored != now if self.stored is None else stored - self.stored == more)

    def fits_in(self, stored: int, now: int) -> bool:
        return (self.stored or 0) <= stored and len(self.sources) <= now

    def rows(self, axis: int, stored: int, now: int) -> Rows:
        """Rows beyond the tokens come after them if they are as many as before. Else they stay where they were."""
        assert self.stored is not None
        rest = np.arange(len(self.sources), now) - (now - stored) * self.has_sizes(stored, now)
        sources = np.concatenate([self.sources, np.where((self.stored <= rest) & (rest < stored), rest, -1)])
        return Rows(axis, stored, sources, (self.stored, len(self.sources)))


class Links:
    """`followers` has, by the node of each weight that goes by token, the axis that does and the lookup layer."""

    def __init__(self, live: ObjectGraph, lookups: list[Lookup], stored: Mapping[int, Shape], label: Label) -> None:
        """`stored` has the stored shape of each weight that is to be restored. It raises if a link is in doubt."""
        self._live, self._lookups, self._label, self._variables = live, lookups, label, live.variables()
        self._stored = {n: shape for n, shape in stored.items() if 0 < len(shape) == len(self._variables[n].shape)}
        self._parents: dict[int, list[int]] = {}
        for number, parent in enumerate(live.graph.nodes):
            for _, child in parent.links():
                self._parents.setdefault(child, []).append(number)
        layers = [thing for thing in live.objects if keras_objects.is_layer(thing)]
        self._tables = {live.numbers.get(id(keras_graphs.table_of(layer))): layer for layer in layers}
        self._tables.pop(None, None)
        self._unplaced = [keras_graphs.unplaced_sizes(layer) for layer in layers]
        outer = {id(getattr(layer, "_lookup_layer", None)): layer for layer in layers}  # as TextVectorization has one
        self._uses = {one: keras_graphs.uses(outer.get(id(one.layer), one.layer), not one.gives_ids) for one in lookups}
        self.followers: dict[int, tuple[int, Lookup]] = {}
        for node in sorted(self._stored, key=lambda node: node not in self._tables):
            if found := (self._of_table if node in self._tables else self._of_other)(node):
                self.followers[node] = found
        for lookup in (one for one in lookups if one.has_moved):
            self._require_followers(lookup)

    def rows_of(self, node: int) -> Rows | None:
        if node not in self._stored:
            return None
        stored, now, layer = self._stored[node], self._variables[node].shape, self._layer_of(node)
        axis, lookup = self.followers.get(node, (0, None))
        if lookup and lookup.stored is None and stored != now:
            raise MismatchError(
                f"the checkpoint lacks the tokens of {self._label(lookup.node)}, so it is not known which rows of "
                f"{self._label(node)} they had. Restore it without grow into the model as it was, save that with a "
                "Checkpointer, and start from there"
            )
        if lookup and lookup.stored and (lookup.has_moved or stored != now or lookup.stored != len(lookup.sources)):
            return lookup.rows(axis, stored[axis], now[axis])
        may_be_table = node in self._tables or not keras_graphs.is_stock(layer)
        return Rows(0, stored[0]) if may_be_table and now[0] > stored[0] else None

    def _layer_of(self, node: int) -> Any:
        holders = (private.unwrapped(self._live.objects[parent]) for parent in self._parents.get(node, ()))
        return next(filter(keras_objects.is_layer, holders), None)

    def _sizes(self, node: int, axis: int) -> tuple[int, int]:
        return self._stored[node][axis], self._variables[node].shape[axis]

    def _feeding(self, layer: Any, is_encoded: bool) -> list[Lookup]:
        return [one for one in self._lookups if Use(layer, is_encoded, is_direct=True) in self._uses[one]]

    def _is_loose(self, lookup: Lookup) -> bool:
        """Tells whether its output also goes where the graph does not show, such as into a layer of the program's."""
        return not all(map(self._goes_by_token, self._uses[lookup]))

    def _goes_by_token(self, use: Use) -> bool:
        return id(use.layer) in self._live.numbers and (use.is_encoded or use.layer in self._tables.values())

    def _of_table(self, node: int) -> tuple[int, Lookup] | None:
        layer, sizes = self._tables[node], self._sizes(node, 0)
        if fed := self._feeding(layer, is_encoded=False):
            if not all(lookup.fits_in(*sizes) for lookup in fed):
                raise MismatchError(f"{self._label(node)} has fewer rows than {self._label(fed[0].node)} has tokens")
            return 0, self._only(node, fed)
        if keras_graphs.has_known_ids(layer):
            return None
        # A call outside a graph leaves no trace, so any lookup layer may feed a table that is in none.
        is_placed = keras_graphs.is_placed(layer)
        loose = [one for one in self._lookups if one.gives_ids and (self._is_loose(one) or not is_placed)]
        if exact := [lookup for lookup in loose if lookup.has_sizes(*sizes)]:
            lookup = self._only(node, self._nearest(node, exact))
            may_be_shifted = keras_graphs.gets_computed_ids(layer) and not lookup.has_sizes(*sizes, spare=0)
            if lookup.has_moved and (may_be_shifted or any(made == sizes[1] for made, _ in self._unplaced)):
                raise self._in_doubt(node, lookup.node)
            return 0, lookup
        # A table with room to spare shows little by its size. It follows only a lookup layer that it is alone with.
        known = [one for one in loose if one.stored and self._is_loose(one)]
        has_limit = any(0 <= sizes[1] - (one.layer.max_tokens or np.inf) <= 2 for one in known)
        near = self._nearest(node, known, alone=True, anywhere=has_limit)
        return (0, self._only(node, near)) if near and all(one.fits_in(*sizes) for one in near) else None

    def _of_other(self, node: int) -> tuple[int, Lookup] | None:
        """Such as the kernel that gets one-hot vectors, or the kernel and bias that score each token."""
        layer, axes = self._layer_of(node), range(len(self._stored[node]))
        is_kernel = keras_graphs.is_dense(layer) and len(axes) == 2
        fed = self._feeding(layer, is_encoded=True) if is_kernel else []
        if fed and all(one.fits_in(*self._sizes(node, 0)) for one in fed):
            return 0, self._only(node, fed)
        tables = {table: lookup for table, (_, lookup) in self.followers.items() if table in self._tables}
        for axis in axes:
            sizes, spare = self._sizes(node, axis), 0 if is_kernel and not axis else 2  # which would be other inputs
            alike = [table for table in tables if self._sizes(table, 0) == sizes]
            for table in (table for table in alike if self._tables[table] is layer):  # such as LoRA's factor
                if tables[table].has_moved and self._sizes(table, 1) == sizes:
                    raise self._in_doubt(node, table)
                return axis, tables[table]
            exact = [one for one in self._lookups if one.has_sizes(*sizes, spare) or one in map(tables.get, alike)]
            if exact and sizes[0] != sizes[1]:
                return axis, self._only(node, self._nearest(node, exact))
            if keras_graphs.is_fed_by_layers(layer) and (axis < axes[-1] or keras_graphs.is_inner(layer)):
                continue
            for lookup in (one for one in exact if one.has_moved and sizes[0] == one.stored):
                if len(axes) == 2 and not axis and not keras_graphs.is_stock(layer):
                    return axis, self._only(node, self._nearest(node, exact))
                raise self._in_doubt(node, lookup.node)
            for table in (one for one in alike if tables[one].has_moved and sizes[0] not in self._input_widths):
                raise self._in_doubt(node, table)
        return None

    @functools.cached_property
    def _input_widths(self) -> set[int]:
        """A length that a Dense layer takes in is that of a hidden layer."""
        kernels = (node for node, shape in self._stored.items() if len(shape) == 2)
        return {self._stored[node][0] for node in kernels if keras_graphs.is_dense(self._layer_of(node))}

    def _in_doubt(self, node: int, other: int) -> MismatchError:
        return MismatchError(
            f"{self._label(node)} is as long as {self._label(other)}, whose tokens have changed places, and it is not "
            f"known whether it goes by token. {_KEEP_ORDER}"
        )

    def _require_followers(self, lookup: Lookup) -> None:
        """Whatever gets tokens that have moved must have a weight that follows them."""
        name = self._label(lookup.node)
        followers = {node for node, (_, one) in self.followers.items() if np.array_equal(one.sources, lookup.sources)}
        for use in filter(self._goes_by_token, self._uses[lookup]):
            own = self._live.graph.below([self._live.numbers[id(use.layer)]]) & self._stored.keys()
            if own and own.isdisjoint(followers):
                raise MismatchError(
                    f"{self._label(min(own))} depends on the tokens of {name}, which have changed places, and it "
                    f"cannot follow them. {_KEEP_ORDER}"
                )
        is_encoded = any(size and 0 <= size - len(lookup.sources) <= 2 for _, size in self._unplaced)
        has_follower = bool(followers - self._tables.keys() if is_encoded else followers)
        if self._is_loose(lookup) and not has_follower and any(len(shape) > 1 for shape in self._stored.values()):
            raise MismatchError(
                f"{name} has its tokens in other places than the stored one, and it is not known which table must "
                f"follow them. {_ADVICE}. Or keep the stored order, and add new tokens at the end"
            )

    def _nearest(self, node: int, lookups: list[Lookup], alone: bool = False, anywhere: bool = False) -> list[Lookup]:
        """Gives those within the smallest object that holds the weight and one of them.

        With `alone`, that must hold no other table, and be a layer or a module unless `anywhere` will do.
        """
        seen, level = {node}, {node}
        while level := {parent for one in level for parent in self._parents.get(one, ())} - seen:
            seen |= level
            within = self._live.graph.below(level)
            if near := [lookup for lookup in lookups if lookup.node in within]:
                holders = [self._live.objects[one] for one in self._holders(level, near)]
                is_close = anywhere or any(keras_objects.is_layer(one) or isinstance(one, tf.Module) for one in holders)
                return [] if alone and (len(within & self._tables.keys()) > 1 or not is_close) else near
        return []

    def _holders(self, level: set[int], lookups: list[Lookup]) -> set[int]:
        """Gives those of these objects that hold a lookup, and their parents, since a layer may keep a list."""
        found = {one for one in level if lookups[0].node in self._live.graph.below([one])}
        return found | {parent for one in found for parent in self._parents.get(one, ())}

    def _only(self, node: int, lookups: list[Lookup]) -> Lookup:
        first, *others = lookups
        for other in others:
            if not np.array_equal(first.sources, other.sources):
                names = " or ".join(self._label(one.node) for one in (first, other))
                raise MismatchError(
                    f"it is not known whether the rows of {self._label(node)} follow {names}. {_ADVICE}"
                )
        return first
