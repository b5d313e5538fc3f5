"""Turning what earlier releases stored into today's form, as it is read. No other module knows the old forms."""

import io
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardpoint.format.graph import KERAS_TABLE, OWN_STATE, OWN_TABLE, VARIABLE_VALUE, Graph, Node
from shardpoint.format.manifest import Manifest, digests
from shardpoint.format.names import without_credentials

_DETAIL = re.compile(r" \(((?:[^()]|\([^()]*\))*)\)$")


def manifest(stored: Manifest) -> Manifest:
    """An old manifest has its params and URLs as they were written, and a key's detail only at the end of its name."""
    progress = stored.progress
    changes: dict[str, object] = {"params": {}, "param_digests": progress.param_digests or digests(progress.params)}
    changes["files"] = progress.files and without_credentials(progress.files)
    stored = stored.model_copy(update={"progress": progress.model_copy(update=changes)})
    if stored.details is not None:
        return stored
    details = {key: found[1] for key, name in stored.names.items() if (found := _DETAIL.search(name))}
    return stored.model_copy(update={"details": details})


def graph(stored: Graph) -> Graph:
    """An old checkpoint holds the optimizers of an ended call of run.fit as objects, and not as `rest` by path.

    Its ShardedEmbedding has one name for its table.
    """
    nodes = stored.nodes
    for node in nodes:
        if OWN_TABLE in node.children and VARIABLE_VALUE in nodes[node.children[OWN_TABLE]].values:
            node.children.setdefault(KERAS_TABLE, node.children[OWN_TABLE])

    def children(node: int | None) -> dict[str, int]:
        return {} if node is None else nodes[node].children

    def by_path(path: str, node: int, depth: int) -> Iterator[tuple[str, int]]:
        yield from [(path, node)] if nodes[node].values else ()
        for name, child in nodes[node].links() if depth else ():
            yield from by_path(f"{path}/{name}", child, depth - 1)

    for call in children(children(nodes[0].children.get(OWN_STATE)).get("ended")).values():
        if optimizers := children(nodes[call].children.get("optimizers")):
            nodes[call].children["rest"] = len(nodes)
            nodes.append(Node(dict(item for path, node in optimizers.items() for item in by_path(path, node, 4))))
    return stored


def callback_state(values: bytes, arrays: bytes) -> tuple[list[Any], bytes]:
    """Gives the entries and the small arrays that shardpoint/callbacks/state.py describes.

    An old entry has one size in place of `places`. The oldest form is a JSON object of plain values by callback and
    attribute, beside an .npz file of their lists of arrays.
    """
    stored = json.loads(values)
    if isinstance(stored, list):
        return [[*entry, [[0, places]] if isinstance(places, int) else places] for *entry, places in stored], arrays
    listed: dict[tuple[str, str], list[Any]] = {}
    with np.load(io.BytesIO(arrays), allow_pickle=False) as file:
        for key in file.files:
            callback, attribute, _ = key.split("/")
            listed.setdefault((callback, attribute), []).append(file[key])
    entries = [[callback, name, _tree(value), []] for callback, own in stored.items() for name, value in own.items()]
    entries += [[*key, _tree(own), [[0, array.nbytes] for array in own]] for key, own in listed.items()]
    return entries, b"".join(array.tobytes() for own in listed.values() for array in own)


def _tree(value: object) -> object:
    if isinstance(value, np.ndarray):
        return ["array", False, [value.dtype.str, value.shape, 0]]
    if isinstance(value, dict):
        return ["dict", False, list(value), list(map(_tree, value.values())), "dict", None]
    return ["list", False, list(map(_tree, value))] if isinstance(value, list) else value
