"""From a YAML file, --set and the environment to a checked config."""

import os
import re
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from shardpoint.errors import UsageError, suggestion
from shardpoint.format.manifest import digests
from shardpoint.protocol.config import Checkpoint, Config
from shardpoint.protocol.worker import Trial
from shardpoint.stores.urls import local_path
from shardpoint_orchestrator.config.options import option_value
from shardpoint_orchestrator.config.secrets import is_secret_name, redactor, secrets_in
from shardpoint_orchestrator.config.yaml_tree import Item, parse

Key = tuple[str | int, ...]

_REFERENCE = re.compile(r"\$(\$?)\{([^}]*)\}")
_FREE_FORM = ("params", "storage_options")
_TEXT_KEYS = ("url", "env_vars", "include", "rename", "metric")  # where 007 or 1.10 is not a number


class SentFunction(NamedTuple):
    """Holds a training function that has no module to be imported from."""

    pickled: bytes = b""
    cells: dict[str, bytes] = {}  # the source of the notebook or script, by path


@dataclass(frozen=True)
class ConfigFile:
    path: Path
    tree: Item
    function: SentFunction = SentFunction()
    trial: Trial | None = None

    @classmethod
    def read(cls, path: Path, overrides: Sequence[str] = ()) -> "ConfigFile":
        try:
            tree = parse(path.read_bytes(), str(path))
        except OSError as error:
            raise UsageError(f"cannot read the config {path}: {error.strerror}") from None
        if tree is None or not isinstance(tree.value, dict):
            problem = "it is empty" if tree is None else "it is not a set of `key: value` lines"
            raise UsageError(f"{path}:1: {problem}. It needs train and checkpoint.url; `shardpoint init` writes one")
        for override in overrides:
            _override(tree, override)
        file = cls(path, tree)
        redactor.learn(secret for secret in secrets_in(file._plain(tree, (), expand=False)) if "${" not in secret)
        return file

    def put(self, dotted: str, item: Item) -> None:
        _put(self.tree, dotted, item)

    @property
    def folder(self) -> Path:
        return self.path.absolute().parent

    def resolve(self) -> Config:
        """Gives the config with each ${NAME} read, and local paths made absolute."""
        values = self._plain(self.tree, (), expand=True)
        redactor.learn(secrets_in(values))
        for name in ("checkpoint", "init_from"):
            section = values.get(name)
            if isinstance(section, dict) and isinstance(section.get("url"), str) and section["url"]:
                try:
                    section["url"] = local_path(section["url"], self.folder) or section["url"]
                except UsageError as error:
                    raise UsageError(f"{self.origin((name, 'url'))}: {name}.url: {error}") from None
        try:
            return Config.model_validate(values)
        except ValidationError as error:
            raise self._refusal(error.errors()) from None

    def check_unexpanded(self) -> dict[str, Any]:
        """Checks all that does not depend on the environment, which for a job is the cluster's."""
        values: dict[str, Any] = self._plain(self.tree, (), expand=False)
        try:
            Config.model_validate(values)
        except ValidationError as error:
            certain = [e for e in error.errors() if e["type"] == "extra_forbidden" or not _is_reference(e["input"])]
            if certain:
                raise self._refusal(certain) from None
        return values

    def checkpoint(self) -> Checkpoint:
        """Resolves this section alone, as the tools must not need the environment variables of the others."""
        needed = {name: item for name, item in self.tree.value.items() if name == "checkpoint"}
        stand_ins = {"train": Item("any:any", "")}
        return ConfigFile(self.path, Item({**needed, **stand_ins}, self.tree.origin)).resolve().checkpoint

    def param_digests(self) -> dict[str, str]:
        """Takes the params as they were written, so that nothing of a secret or of the environment is stored."""
        params = self._plain(self.tree.value.get("params", Item({}, "")), ("params",), expand=False)
        return digests(redactor.data(params or {}))

    def origin(self, key: Key) -> str:
        item = self.tree
        for part in key:
            children = item.value if isinstance(item.value, dict) else {}
            if part not in children:
                break
            item = children[part]
        return item.origin

    def _plain(self, item: Item, key: Key, expand: bool) -> Any:
        is_free = any(part in _FREE_FORM for part in key)
        if isinstance(item.value, dict):
            children = {name: self._plain(child, (*key, name), expand) for name, child in item.value.items()}
            if key == () and isinstance(children.get("init_from"), str):
                children["init_from"] = {"url": children["init_from"]}
            # A key with no value takes its default. Keys that begin with x- only hold anchors.
            return {n: v for n, v in children.items() if is_free or (v is not None and (key or not n.startswith("x-")))}
        if isinstance(item.value, list):
            return [self._plain(child, (*key, position), expand) for position, child in enumerate(item.value)]
        is_option = "storage_options" in key[:-1]
        is_text = not is_free and any(part in _TEXT_KEYS for part in key)
        value = item.text if item.value is not None and (is_option or is_text) else item.value
        if expand and isinstance(value, str):
            value = _REFERENCE.sub(lambda match: _environment(match, item, key), value)
        return option_value(str(key[-1]), value) if is_option and isinstance(value, str) else value

    def _refusal(self, errors: Sequence[Any]) -> UsageError:
        misspelt = {error["loc"][:-1] for error in errors if error["type"] == "extra_forbidden"}
        lines = []
        for error in errors:
            key = error["loc"]
            if error["type"] == "extra_forbidden":
                problem = f"there is no such key. {_key_suggestion(key)}"
            elif error["type"] == "missing":
                if key[:-1] in misspelt:
                    continue
                problem = "this key is required" + (", with url in it" if key == ("checkpoint",) else "")
            elif error["type"] in ("model_type", "dict_type"):
                problem = "should hold `key: value` pairs, indented under it or in braces"
            else:
                problem = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
            lines.append(f"{self.origin(key)}: {'.'.join(map(str, key))}: {problem}")
        return UsageError("\n".join(lines))


def _is_reference(value: Any) -> bool:
    return isinstance(value, str) and "${" in value


def _environment(match: re.Match[str], item: Item, key: Key) -> str:
    if match[1]:
        return match[0][1:]
    name = match[2]
    if name not in os.environ:
        raise UsageError(
            f"{item.origin}: {'.'.join(map(str, key))}: the environment variable {name} is not set. Export it, or "
            f"write $${{{name}}} for that very text"
        )
    redactor.learn([os.environ[name]] if is_secret_name(name) else [])
    return os.environ[name]


def _override(tree: Item, override: str) -> None:
    dotted, equals, text = override.partition("=")
    if not equals or not all(dotted.split(".")):
        raise UsageError("--set takes KEY=VALUE, such as --set workers.count=3")
    origin = f"--set {dotted}"
    item, name = Item(text, origin, text), dotted.rpartition(".")[2]
    if not is_secret_name(name) and (text[:1] in ("[", "{", '"', "'") or re.fullmatch(r"[\w.+~-]+", text)):
        item = _from(parse(text, origin) or item, origin)
    _put(tree, dotted, item)


def _put(tree: Item, dotted: str, item: Item) -> None:
    *parents, name = dotted.split(".")
    for parent in parents:
        before = tree.value.get(parent, Item(None, item.origin))
        # A copy, since an anchor may share the mapping with another key.
        tree.value[parent] = Item(dict(before.value) if isinstance(before.value, dict) else {}, before.origin)
        tree = tree.value[parent]
    tree.value[name] = item


def _from(item: Item, origin: str) -> Item:
    item.origin = origin
    for child in (
        item.value.values() if isinstance(item.value, dict) else item.value if isinstance(item.value, list) else ()
    ):
        _from(child, origin)
    return item


def _sections(model: type[BaseModel], key: Key = ()) -> dict[Key, list[str]]:
    found = {key: list(model.model_fields)}
    for name, field in model.model_fields.items():
        for kind in (field.annotation, *typing.get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                found |= _sections(kind, (*key, name))
    return found


def _key_suggestion(key: Key) -> str:
    sections = _sections(Config)
    elsewhere = [".".join(map(str, (*section, key[-1]))) for section, names in sections.items() if key[-1] in names]
    return (
        f"Did you mean {' or '.join(elsewhere)}?" if elsewhere else suggestion(str(key[-1]), sections.get(key[:-1], []))
    )
