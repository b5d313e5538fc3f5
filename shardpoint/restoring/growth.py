"""Restoring into tables that have grown, so that each row follows its token."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from shardpoint.adapters import keras_objects
from shardpoint.adapters.keras_preprocessing import Vocabulary
from shardpoint.errors import MismatchError
from shardpoint.format.dtypes import Array
from shardpoint.format.graph import ALL_SLOTS, Graph
from shardpoint.objects.resources import Variable
from shardpoint.objects.walk import ObjectGraph
from shardpoint.restoring.links import ADVICE, Label, Links, Lookup
from shardpoint.restoring.loading import Loader, LoadTask, Rows
from shardpoint.runs.reader import CheckpointReader

Tasks = dict[int, tuple[int, LoadTask]]  # by live node, with the stored one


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
        self._graph, self._tensors, self._loader = graph, reader.tensors, loader
        self._found: dict[int, tuple[int, Array]] = {}  # by stored node: its number of tokens, and their sources
        self._rows: dict[str, Rows | None] = {}  # by the key of each weight that has been looked at
        self.account: dict[str, str] = {}

    def adjust(self, live: ObjectGraph, pairs: list[tuple[int, int]], tasks: Tasks, label: Label) -> list[int]:
        """Changes the tasks of the tables and their slots. It takes out those of the vocabularies, and gives these."""
        for node, thing in enumerate(live.objects):
            if (
                keras_objects.is_layer(thing)
                and keras_objects.build_method(thing)
                and "Embedding" in type(thing).__name__
            ):
                raise MismatchError(f"{label(node)} is not built, so its rows cannot grow. Build the model first")
        lookups = [found for stored, node in pairs if (found := self._lookup(live, stored, node))]
        for lookup in lookups:
            tasks.pop(lookup.node, None)
        slots, variables = live.graph.below_optimizers() | live.graph.below(_old_slots(live)), live.variables()
        weights = [n for n in tasks if n in variables and n not in slots and tasks[n][1].key not in self._rows]
        links, followed = Links(live, lookups, label), list[Lookup]()
        for node in (node for node in weights if tasks[node][1].key in self._tensors):
            key = tasks[node][1].key
            self._rows[key], leader = links.rows_of(node, self._tensors[key].shape)
            followed += filter(None, [leader])
            if rows := self._rows[key]:
                self.account[key] = _account(label(node), rows, variables[node], label(leader.node) if leader else "")
        for lookup in lookups if any(len(variables[node].shape) > 1 for node in weights) else ():
            if lookup.has_moved and not any(np.array_equal(lookup.sources, one.sources) for one in followed):
                raise MismatchError(
                    f"{label(lookup.node)} has its tokens in other places than the stored one, and it is not known "
                    f"which table must follow them. {ADVICE}. Or keep the stored order, and add new tokens at the end"
                )
        for weight, own in _slots_by_weight(live, set(tasks) - slots).items():
            if rows := self._rows.get(tasks[weight][1].key):
                alike = (n for n in own if n in tasks and variables[n].shape == variables[weight].shape)
                tasks.update({n: (tasks[n][0], tasks[n][1]._replace(rows=rows)) for n in (weight, *alike)})
        return [lookup.node for lookup in lookups]

    def _lookup(self, live: ObjectGraph, stored: int, node: int) -> Lookup | None:
        """Gives None unless both sides have tokens. A layer that has none gets the stored ones."""
        vocabulary, key = live.objects[node], self._graph.nodes[stored].values.get("tokens")
        if not (isinstance(vocabulary, Vocabulary) and key):
            return None
        if stored not in self._found:
            before = self._loader.peek(LoadTask(vocabulary, key.removesuffix("tokens")))["tokens"].array
            self._found[stored] = len(before), _sources(before, vocabulary.read()["tokens"].array)
        count, sources = self._found[stored]
        return Lookup(node, vocabulary.layer, count, sources) if count and len(sources) else None


def _account(name: str, rows: Rows, variable: Variable, vocabulary: str) -> str:
    if rows.of_tokens is None:
        return f"{name} has kept {rows.stored:,} rows, and added {variable.shape[0] - rows.stored:,}."
    assert rows.tokens is not None
    before, now = rows.tokens
    kept = int((rows.of_tokens[:now] >= 0).sum())
    return f"{name} follows {vocabulary}: {kept:,} tokens kept, {now - kept:,} added and {before - kept:,} dropped."


def _old_slots(live: ObjectGraph) -> list[int]:
    return [slot for node in live.graph.nodes for slot in node.slots.values()]


def _slots_by_weight(live: ObjectGraph, weights: set[int]) -> dict[int, list[int]]:
    found: dict[int, list[int]] = {weight: [] for weight in weights}
    for number, node in enumerate(live.graph.nodes):
        owners = live.graph.owners(number)
        held = (live.graph.nodes[child].children for name, child in node.links() if name != ALL_SLOTS)
        lists = [one for one in held if len(one) == len(owners)] if owners else []
        pairs = [(owner, one[place]) for place, owner in owners.items() for one in lists if place in one]
        for owner, slot in (*pairs, *((owner, slot) for (owner, _), slot in node.slots.items())):
            found.get(owner, []).append(slot)
    return found
