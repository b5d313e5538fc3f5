"""Restoring into tables that have grown, so that each row follows its token."""

from collections import Counter
from collections.abc import Iterator
from typing import cast

import numpy as np

from shardpoint.adapters import keras_objects
from shardpoint.adapters.keras_preprocessing import Vocabulary
from shardpoint.errors import MismatchError
from shardpoint.format.dtypes import Array
from shardpoint.format.graph import ALL_SLOTS, VARIABLE_VALUE, Graph
from shardpoint.objects.resources import Variable
from shardpoint.objects.walk import ObjectGraph
from shardpoint.restoring.false_matches import exported_tokens
from shardpoint.restoring.links import Label, Links, Lookup
from shardpoint.restoring.loading import Loader, LoadTask, Rows
from shardpoint.runs.reader import CheckpointReader

Tasks = dict[int, tuple[int, LoadTask]]  # by live node, with the stored one

_AVERAGES = "_model_variables_moving_average"  # of use_ema. That of a new row begins at its first value
_FACTORS = {"_r": 0, "_c": 1}  # Adafactor has a number for each row, and one for each column


def _sources(stored: Array, now: Array) -> Array:
    """The token for unknown words may come several times."""

    def numbered(tokens: Array) -> Iterator[object]:
        seen = Counter[object]()
        for token in tokens.tolist():
            seen[token] += 1
            yield token if seen[token] == 1 else (token, seen[token])

    places = {token: place for place, token in enumerate(numbered(stored))}
    return np.fromiter((places.get(token, -1) for token in numbered(now)), np.int64, len(now))


class Growth:
    """Holds what one restore has found. `account` has a line for people about each table, by its stored key."""

    def __init__(self, graph: Graph, reader: CheckpointReader, loader: Loader) -> None:
        self._graph, self._catalog, self._tensors, self._loader = graph, reader.catalog, reader.tensors, loader
        self._found: dict[int, tuple[int, Array]] = {}  # by stored node: its number of tokens, and their sources
        self._rows: dict[str, Rows | None] = {}  # by the key of each weight that has been looked at
        self._owners = {slot: owner for node in graph.nodes for (owner, _), slot in node.slots.items()}
        self.account: dict[str, str] = {}

    def adjust(self, live: ObjectGraph, pairs: list[tuple[int, int]], tasks: Tasks, label: Label) -> list[int]:
        """Changes the tasks of the tables and their slots. It takes out those of the vocabularies, and gives these."""
        partners = {node: stored for stored, node in reversed(pairs)}
        found = (
            self._lookup(live, n, partners.get(n)) for n, one in enumerate(live.objects) if isinstance(one, Vocabulary)
        )
        lookups = list(filter(None, found))
        self._require_built(live, partners, any(one.has_moved for one in lookups), label)
        kept = [lookup.node for lookup in lookups if lookup.stored]
        for node in kept:
            tasks.pop(node, None)
        slots, variables = live.graph.below_optimizers() | live.graph.below(_old_slots(live)), live.variables()
        slots |= {node for node, (stored, _) in tasks.items() if stored in self._owners}
        keys = {n: task.key for n, (_, task) in tasks.items() if n in variables and n not in slots}
        fresh = {
            n: self._tensors[key].shape for n, key in keys.items() if key in self._tensors and key not in self._rows
        }
        links = Links(live, lookups, fresh, label) if fresh else None
        for node in fresh:
            assert links is not None
            rows = self._rows[keys[node]] = links.rows_of(node)
            if rows:
                leader = label(links.followers[node][1].node) if rows.tokens else ""
                self.account[keys[node]] = _account(label(node), rows, variables[node], leader)
        changes = {node: self.rows_of_slot(stored) for node, (stored, _) in tasks.items()}
        for weight, own in _slots_by_weight(live, set(keys)).items():
            if rows := self._rows.get(keys[weight]):
                changes[weight] = rows
                changes |= {n: _of_slot(name, variables[n], variables[weight], rows) for name, n in own if n in tasks}
        tasks.update({n: (tasks[n][0], tasks[n][1]._replace(rows=rows)) for n, rows in changes.items() if rows})
        return kept

    def rows_of_slot(self, stored: int) -> Rows | None:
        """Takes a slot of an older optimizer, which is restored by itself once it is made."""
        owner = self._owners.get(stored)
        return None if owner is None else self._rows.get(self._graph.nodes[owner].values.get(VARIABLE_VALUE, ""))

    def _require_built(self, live: ObjectGraph, partners: dict[int, int], has_moved: bool, label: Label) -> None:
        """A weight that is made later is restored by itself, with no lookup layer in sight."""
        for node, thing in enumerate(live.objects):
            if keras_objects.is_layer(thing) and keras_objects.build_method(thing):
                below = self._graph.below([partners[node]]) if has_moved and node in partners else set()
                waiting = below - {*partners.values(), *self._owners} - self._graph.below_optimizers() if below else ()
                keys = (self._graph.nodes[one].values.get(VARIABLE_VALUE) for one in waiting)
                if "Embedding" in type(thing).__name__ or any(
                    key and len(self._tensors[key].shape) > 1 for key in keys
                ):
                    raise MismatchError(f"{label(node)} is not built, so its rows cannot grow. Build the model first")

    def _lookup(self, live: ObjectGraph, node: int, stored: int | None) -> Lookup | None:
        """Gives None for a layer that has no tokens, and so gets the stored ones."""
        vocabulary = cast(Vocabulary, live.objects[node])
        if not len(now := vocabulary.read()["tokens"].array):
            return None
        if stored is None or not (key := self._graph.nodes[stored].values.get("tokens")):
            count, places = exported_tokens(self._catalog, live.paths[node], vocabulary) or None, np.arange(len(now))
            return Lookup(node, vocabulary.layer, count, np.where(places < (count or 0), places, -1))
        if stored not in self._found:
            before = self._loader.peek(LoadTask(vocabulary, key.removesuffix("tokens")))["tokens"].array
            self._found[stored] = len(before), _sources(before, now)
        return Lookup(node, vocabulary.layer, self._found[stored][0] or None, self._found[stored][1])


def _of_slot(name: str, slot: Variable, weight: Variable, rows: Rows) -> Rows | None:
    name = name.rstrip("~")
    if slot.shape == weight.shape:
        return rows._replace(fresh=weight) if name == _AVERAGES else rows
    return rows._replace(axis=0) if len(weight.shape) == 2 and _FACTORS.get(name) == rows.axis else None


def _account(name: str, rows: Rows, variable: Variable, vocabulary: str) -> str:
    if rows.of_tokens is None:
        return f"{name} has kept {rows.stored:,} rows, and added {variable.shape[0] - rows.stored:,}."
    assert rows.tokens is not None
    before, now = rows.tokens
    kept = int((rows.of_tokens[:now] >= 0).sum())
    return f"{name} follows {vocabulary}: {kept:,} tokens kept, {now - kept:,} added and {before - kept:,} dropped."


def _old_slots(live: ObjectGraph) -> list[int]:
    return [slot for node in live.graph.nodes for slot in node.slots.values()]


def _slots_by_weight(live: ObjectGraph, weights: set[int]) -> dict[int, list[tuple[str, int]]]:
    """Gives each slot with the name of its optimizer's list."""
    found: dict[int, list[tuple[str, int]]] = {weight: [] for weight in weights}
    for number, node in enumerate(live.graph.nodes):
        owners = live.graph.owners(number)
        lists = [(name, live.graph.nodes[child].children) for name, child in node.links() if name != ALL_SLOTS]
        for name, held in (one for one in lists if owners and len(one[1]) == len(owners)):
            for place in owners.keys() & held.keys():
                found.get(owners[place], []).append((name, held[place]))
    return found
