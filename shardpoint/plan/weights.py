"""Which tensors of a checkpoint are its weights, what to call them, and how to spread them over files."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import TypeVar

from shardpoint.format.graph import SAVE_COUNTER, VARIABLE_VALUE, Graph, Node
from shardpoint.format.manifest import Catalog
from shardpoint.plan import rules

T = TypeVar("T")

_OLD_BOOKKEEPING = re.compile(r"(.*/)?(global_step|beta[12]_power(_\d+)?)")


def weights_of(catalog: Catalog, graph: Graph | None, include: tuple[str, ...]) -> dict[str, str]:
    if graph is None:
        return _by_name(catalog, include)
    paths = graph.paths()
    for pattern in (rule.removeprefix("!") for rule in include):
        if not rules.resolve(graph, pattern):
            raise rules.no_match("include", pattern, "the checkpoint", paths.values())
    chosen = rules.included(graph, include)
    named = {node for rule in include if rule[:1] != "!" for node in rules.resolve(graph, rule)}
    if not named:  # TensorFlow may have seen a Keras 3 weight only in the list of its optimizer
        chosen |= {weight for node in paths for weight in graph.owners(node).values()} - graph.below([0])
    others = graph.own_state() | graph.below(n for n, path in paths.items() if _is_bookkeeping(graph.nodes[n], path))
    chosen -= others - graph.below(named & others)
    keys = {node: key for node in paths if node in chosen and (key := graph.nodes[node].values.get(VARIABLE_VALUE))}
    # Names that Keras gave have the layer in them, but two models may share them. Paths are unique.
    given = {node: catalog.detail(key) or graph.nodes[node].full_name for node, key in keys.items()}
    uses = Counter([*given.values(), *(paths[node] for node in keys)])
    return {
        given[node] if "/" in given[node] and uses[given[node]] == 1 else paths[node] or "root": key
        for node, key in keys.items()
    }


def _is_bookkeeping(node: Node, path: str) -> bool:
    """Tells a metric, the state of a random generator, and what a checkpoint or a fit keeps for itself."""
    children = node.children.keys()
    is_metric = node.is_metric or path.endswith("keras_api/metrics")
    is_seed = "_state_var" in children or node.extra == {"state"} or node.full_name.endswith("seed_generator_state")
    return is_metric or is_seed or path == SAVE_COUNTER


def _by_name(catalog: Catalog, include: tuple[str, ...]) -> dict[str, str]:
    tensors, wanted = catalog.index.tensors, [rule for rule in include if rule[:1] != "!"]
    for pattern in (rule.removeprefix("!") for rule in include):
        if not any(rules.covers(pattern, key) for key in tensors):
            raise rules.no_match("include", pattern, "the checkpoint", tensors)

    def is_weight(key: str) -> bool:
        owner = tensors.get(key.rpartition("/")[0])
        is_state = (owner is not None and owner.shape == tensors[key].shape) or _OLD_BOOKKEEPING.fullmatch(key)
        return not is_state or any(rules.covers(r, key) and not rules.covers(r, key.rpartition("/")[0]) for r in wanted)

    return {key: key for key in tensors if rules.name_is_included(key, include) and is_weight(key)}


def in_groups(sizes: Mapping[T, int], limit: int) -> list[list[T]]:
    """Groups tensors in their order. One over the limit has a group to itself."""
    files: list[list[T]] = []
    room = -1
    for name, size in sizes.items():
        if size > room:
            files.append([])
            room = limit
        files[-1].append(name)
        room -= size
    return files
