"""The two ways in which a checkpoint's values find their variables: by structure, or by name."""

import dataclasses
import functools
from typing import Protocol

from shardpoint.adapters import keras_objects, private
from shardpoint.errors import MismatchError
from shardpoint.format.graph import ATTRIBUTES, KERAS_TABLE, OWN_TABLE, SAVE_COUNTER, VARIABLE_VALUE, Graph, Node
from shardpoint.objects.resources import LooseVariable, Variable
from shardpoint.objects.walk import ObjectGraph
from shardpoint.plan import rules as rule
from shardpoint.plan.matching import Match, Taken, match
from shardpoint.plan.rules import Rules
from shardpoint.restoring.loading import LoadTask
from shardpoint.runs.reader import CheckpointReader

_TABLE_NAMES = (OWN_TABLE, KERAS_TABLE, "embeddings")


class Matcher(Protocol):
    graph: Graph
    wanted: set[int]  # the stored nodes with values that the rules let through
    by_name: bool
    by_place: bool  # whether layers in a list match by their position

    def path(self, node: int) -> str: ...

    def pair(self, live: ObjectGraph, start: int | None, is_taken: Taken, is_deferred: bool) -> Match: ...

    def task(self, stored: int, live: ObjectGraph, node: int) -> LoadTask | None:
        """Gives None where the two are of different kinds."""

    def expected(self, live: ObjectGraph) -> set[int]:
        """Gives the live nodes that the rules ask to be restored, in a walk from the root."""


def matcher_for(reader: CheckpointReader, live: ObjectGraph, rules: Rules) -> Matcher:
    graph = reader.graph()
    if graph is not None:
        return _ByStructure(graph, live, rules)
    paths = reader.catalog.safetensors.paths if reader.catalog.safetensors else {}
    by_names = functools.partial(_ByName, {key: key for key in reader.tensors}, live, rules)
    try:  # An export knows each weight's path too. Those serve if they lead to the program's variables.
        by_paths = _ByName({paths.get(key, key): key for key in reader.tensors}, live, rules) if paths else None
    except MismatchError:
        by_paths = None
    return by_paths if by_paths and by_paths.has_paths_of(live) else by_names()


class _ByStructure:
    by_name, by_place = False, True

    def __init__(self, graph: Graph, live: ObjectGraph, rules: Rules) -> None:
        self._saved, self._include = graph, rules.include
        self.graph = rule.renamed(graph, rules.rename)
        for pattern in rules.include:
            if not rule.resolve(self.graph, pattern.removeprefix("!")) and not (
                pattern[:1] == "!" and rule.resolve(live.graph, pattern[1:])
            ):
                raise rule.no_match("include", pattern, "the checkpoint", self.graph.paths().values())
        wanted = [("include", pattern) for pattern in rules.include if pattern[:1] != "!"]
        for kind, path in [*wanted, *(("rename", path) for path in rules.rename.values())]:
            if not _may_exist(live, path):
                raise rule.no_match(kind, path, "the program", live.paths.values())
        self.wanted = {number for number, node in enumerate(self.graph.nodes) if node.values}
        if rules.include:
            self.wanted &= rule.included(self.graph, rules.include)
        if rules.is_warm_start and not wanted:
            self.wanted -= rule.progress_of_training(self.graph)

    @functools.cached_property
    def _paths(self) -> dict[int, str]:
        return self._saved.paths()

    def path(self, node: int) -> str:
        return self._paths.get(node, "")

    def pair(self, live: ObjectGraph, start: int | None, is_taken: Taken, is_deferred: bool) -> Match:
        return Match() if start is None else match(self.graph, live.graph, start, is_taken, is_deferred)

    def task(self, stored: int, live: ObjectGraph, node: int) -> LoadTask | None:
        values, resource = self.graph.nodes[stored].values, live.resources[node]
        if isinstance(resource, Variable):
            return LoadTask(resource, values[VARIABLE_VALUE]) if VARIABLE_VALUE in values else None
        return LoadTask(resource, next(iter(values.values())).rpartition(ATTRIBUTES)[0] + ATTRIBUTES)

    def expected(self, live: ObjectGraph) -> set[int]:
        nodes = live.resources.keys() - {live.graph.nodes[0].children.get(SAVE_COUNTER)}
        return nodes & rule.included(live.graph, self._include) if self._include else nodes


def _may_exist(live: ObjectGraph, path: str) -> bool:
    """Tells whether a path is there, or leads into an object that has yet to build."""
    if rule.resolve(live.graph, path):
        return True
    while not (holders := rule.resolve(live.graph, path := path.rpartition("/")[0])):
        pass
    return any(keras_objects.build_method(live.objects[holder]) for holder in holders)


class _ByName:
    by_name = True

    def __init__(self, stored: dict[str, str], live: ObjectGraph, rules: Rules) -> None:
        """Takes the key of each name."""
        self._include, self.by_place = rules.include, any(name != key for name, key in stored.items())
        keys = {new: stored[old] for new, old in rule.renamed_names(list(stored), rules.rename).items()}
        for pattern in rules.include:
            if not any(rule.covers(pattern.removeprefix("!"), name) for name in keys):
                raise rule.no_match("include", pattern, "the checkpoint", keys)
        self._numbers = {name: number for number, name in enumerate(keys, 1)}
        nodes = [Node(), *(Node(values={VARIABLE_VALUE: key}, full_name=key) for key in keys.values())]
        self.graph = Graph(nodes, len(nodes))
        self.wanted = {number for name, number in self._numbers.items() if rule.name_is_included(name, rules.include)}
        names = [self._name(live, node) for node in live.resources]
        for pattern in rules.include if not any(map(keras_objects.build_method, live.objects)) else ():
            if pattern[:1] != "!" and not any(rule.covers(pattern, name) for name in names):
                raise rule.no_match("include", pattern, "the program", names)

    def path(self, node: int) -> str:
        return self.graph.nodes[node].values.get(VARIABLE_VALUE, "")

    def has_paths_of(self, live: ObjectGraph) -> bool:
        return any(self._known(live.paths[node]) in self._numbers for node in live.resources)

    def _known(self, name: str) -> str:
        """A table has another name in a ShardedEmbedding than in an Embedding."""
        scope, slash, last = name.rpartition("/")
        others = (scope + slash + other for other in _TABLE_NAMES if last in _TABLE_NAMES)
        return next((one for one in (name, *others) if one in self._numbers), name)

    def _name(self, live: ObjectGraph, node: int) -> str:
        """As with Saver, the key of a dict that is handed over counts before the variable's own name."""
        resource, path = live.resources[node], self._known(live.paths[node])
        if path in self._numbers or not isinstance(resource, Variable | LooseVariable):
            return path
        if isinstance(resource, Variable):
            return self._known(resource.name)
        return private.variable_name(resource.replicas[0])

    def pair(self, live: ObjectGraph, start: int | None, is_taken: Taken, is_deferred: bool) -> Match:
        names = {node: self._name(live, node) for node in live.resources}
        return Match([(self._numbers[name], node) for node, name in names.items() if name in self._numbers])

    def task(self, stored: int, live: ObjectGraph, node: int) -> LoadTask | None:
        resource, partition = live.resources[node], private.partition(live.objects[node])
        if isinstance(resource, LooseVariable):
            return LoadTask(dataclasses.replace(resource, ending=""), self.path(stored))
        if not isinstance(resource, Variable):
            return None
        if partition:
            resource = resource.as_part_of(*partition)
        return LoadTask(resource, self.path(stored))

    def expected(self, live: ObjectGraph) -> set[int]:
        nodes = live.resources.keys() - {live.graph.nodes[0].children.get(SAVE_COUNTER)}
        return {node for node in nodes if rule.name_is_included(self._name(live, node), self._include)}
