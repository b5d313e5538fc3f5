"""The `include` and `rename` rules of a warm start, applied to a graph or to plain names."""

import copy
import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from shardpoint.errors import MismatchError
from shardpoint.format.graph import Graph, Node

_NO_WEIGHTS = {"py_state", "ITERATOR"}  # the attributes of a shardpoint.State and of a tf.data iterator


@dataclass(frozen=True)
class Rules:
    partial: bool = False
    include: tuple[str, ...] = ()  # paths as they are after renaming, with wildcards; a leading ! leaves out
    rename: Mapping[str, str] = field(default_factory=dict)  # from the stored path to the program's
    is_warm_start: bool = False
    grow: bool = False  # tables and vocabularies may have other rows than the stored ones

    @property
    def selective(self) -> bool:
        return bool(self.include or self.rename)


def no_match(rule: str, pattern: str, where: str, paths: Iterable[str]) -> MismatchError:
    close = difflib.get_close_matches(pattern, list(paths), n=3, cutoff=0.3)
    return MismatchError(
        f"the {rule} rule {pattern!r} matches nothing in {where}. The nearest: {', '.join(close) or 'none'}"
    )


def resolve(graph: Graph, pattern: str) -> set[int]:
    """Gives the nodes at a path. A wildcard stands within one part of it."""
    found = {0}
    for part in filter(None, pattern.split("/")):
        found = {
            child
            for node in found
            for name, child in graph.nodes[node].links()
            if name == part or fnmatchcase(name, part)
        }
    return found


def included(graph: Graph, patterns: tuple[str, ...]) -> set[int]:
    """Gives what the patterns select. An optimizer inside a selected model is taken only where it is named itself."""
    roots = {node for pattern in patterns if pattern[:1] != "!" for node in resolve(graph, pattern)}
    if all(pattern[:1] == "!" for pattern in patterns):
        roots = {0}
    chosen = graph.below(roots)
    optimizers = {node for node in chosen if graph.nodes[node].is_optimizer or graph.nodes[node].slots}
    chosen -= graph.below(optimizers - graph.below(optimizers & roots))
    return chosen - graph.below(node for p in patterns if p[:1] == "!" for node in resolve(graph, p[1:]))


def progress_of_training(graph: Graph) -> set[int]:
    """Gives what tells how far training had come, which a warm start takes only where a rule selects it."""
    return graph.below(
        number
        for number, node in enumerate(graph.nodes)
        if node.is_optimizer or node.slots or node.is_metric or not _NO_WEIGHTS.isdisjoint(node.values)
    )


def renamed(graph: Graph, moves: Mapping[str, str]) -> Graph:
    """Gives the stored graph as if it had been saved with the new paths."""
    if not moves:
        return graph
    result = copy.deepcopy(graph)
    moved = []
    for old, new in moves.items():
        parent, _, name = old.strip("/").rpartition("/")
        nodes = resolve(graph, old)
        if len(nodes) != 1:
            raise no_match("rename", old, "the checkpoint", graph.paths().values())
        moved.append((new.strip("/"), nodes.pop()))
        for holder in resolve(graph, parent):
            result.nodes[holder].children.pop(name, None)
    for new, node in sorted(moved):
        if new:
            parent, _, name = new.rpartition("/")
            result.nodes[_make_path(result, parent)].children[name] = node
        else:
            result.nodes[0] = result.nodes[node]
    return result


def _make_path(graph: Graph, path: str) -> int:
    node = 0
    for part in filter(None, path.split("/")):
        if part not in graph.nodes[node].children:
            graph.nodes[node].children[part] = len(graph.nodes)
            graph.nodes.append(Node())
        node = graph.nodes[node].children[part]
    return node


def covers(pattern: str, name: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern.rstrip('/')}/*")


def name_is_included(name: str, patterns: tuple[str, ...]) -> bool:
    wanted = [pattern for pattern in patterns if pattern[:1] != "!"]
    left_out = any(covers(pattern[1:], name) for pattern in patterns if pattern[:1] == "!")
    return not left_out and (not wanted or any(covers(pattern, name) for pattern in wanted))


def renamed_names(names: list[str], moves: Mapping[str, str]) -> dict[str, str]:
    """Gives from each new name to the stored one. The longest rule wins."""
    result = {}
    for old in sorted(moves, key=len):
        scope = old.rstrip("/")
        inside = [name for name in names if name == scope or name.startswith(f"{scope}/")]
        if not inside:
            raise no_match("rename", old, "the checkpoint", names)
        result.update({name: (moves[old].rstrip("/") + name[len(scope) :]).lstrip("/") for name in inside})
    return {**{name: name for name in names if name not in result}, **{new: name for name, new in result.items()}}
