"""YAML 1.2 as plain values that remember their text and their line."""

from dataclasses import dataclass
from typing import Any

from ruamel.yaml import YAML, MappingNode, ScalarNode, SequenceNode
from ruamel.yaml.error import YAMLError

from shardpoint.errors import UsageError

_MAX_REPEATS = 100_000  # of values, as aliases are expanded
_MAX_DEPTH = 64
_TAG = "tag:yaml.org,2002:"


@dataclass
class Item:
    value: Any  # a scalar, a list of items or a dict of them
    origin: str  # file and line, or the --set that gave it
    text: str | None = None  # of a scalar, as it was typed


def parse(data: bytes | str, name: str) -> Item | None:
    """Gives None for a file with nothing in it."""
    yaml = YAML(typ="safe", pure=True)
    try:
        node = yaml.compose(data)
        return None if node is None else _Reader(yaml, name).item(node, node, 0)
    except RecursionError:
        raise UsageError(f"{name}: it is nested too deeply") from None
    except YAMLError as error:
        raise UsageError(_explain(error, name)) from None


def _explain(error: YAMLError, name: str) -> str:
    """Leaves out the parser's excerpt of the line, which may hold a secret."""
    mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
    if mark is None:
        return f"{name}: it is not text ({getattr(error, 'reason', 'unreadable')}). Save it as UTF-8"
    if "\\t" in str(problem):
        hint = "Indent with spaces, not tabs"
    elif "\xa0" in (getattr(mark, "buffer", None) or ""):
        hint = "The file has a no-break space, as pasted text often does. Type a plain space in its place"
    elif "'{'" in str(problem):
        hint = 'Inside braces or brackets, put "${NAME}" in quotes'
    else:
        hint = "Check the indentation, and put text with : # or a leading * ! @ in quotes"
    described = ", ".join(filter(None, [getattr(error, "context", None), problem]))
    return f"{name}:{mark.line + 1}: {described}. {hint}"


class _Reader:
    def __init__(self, yaml: YAML, name: str) -> None:
        self._yaml, self._name, self._repeats = yaml, name, 0
        self._seen: set[int] = set()

    def item(self, node: Any, at: Any, depth: int) -> Item:
        origin = f"{self._name}:{at.start_mark.line + 1}"
        self._repeats += id(node) in self._seen
        self._seen.add(id(node))
        if self._repeats > _MAX_REPEATS or depth > _MAX_DEPTH:
            raise UsageError(f"{origin}: its aliases expand too far or refer to themselves, or it is nested too deeply")
        tag = str(node.tag)
        if not tag.startswith(_TAG):
            raise UsageError(f"{origin}: YAML reads {tag} as a tag. Put text that begins with ! in quotes")
        if isinstance(node, SequenceNode):
            return Item([self.item(child, child, depth + 1) for child in node.value], origin)
        if isinstance(node, MappingNode):
            return Item(self._mapping(node, depth), origin)
        if tag.removeprefix(_TAG) not in ("int", "float", "bool", "null"):
            return Item(node.value, origin, node.value)  # dates too, which are text to us
        try:
            return Item(self._yaml.constructor.construct_object(node), origin, node.value)
        except (ValueError, KeyError, IndexError):
            return Item(node.value, origin, node.value)

    def _mapping(self, node: MappingNode, depth: int) -> dict[str, Item]:
        merged: dict[str, Item] = {}
        own: dict[str, Item] = {}
        for key, value in node.value:
            item = self.item(value, key, depth + 1)
            if not isinstance(key, ScalarNode):
                raise UsageError(f"{item.origin}: a key must be plain text. Is a pair of quotes missing?")
            if str(key.tag) == f"{_TAG}merge":
                for source in item.value if isinstance(item.value, list) else [item]:
                    if not isinstance(source.value, dict):
                        raise UsageError(f"{item.origin}: << takes a mapping, such as *defaults")
                    merged = {**source.value, **merged}
            elif key.value in own:
                raise UsageError(f"{item.origin}: {key.value} is repeated from {own[key.value].origin}. Keep one")
            else:
                own[key.value] = item
        return {**merged, **own}
