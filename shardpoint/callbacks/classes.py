"""The classes of which a callback's stored state may make objects. A checkpoint can name any, so few are allowed."""

import abc
import dataclasses
import re
import sys
import sysconfig
import types
import typing

_STANDARD = sysconfig.get_path("stdlib")
_OURS = ("shardpoint", "shardpoint_workers", "shardpoint_orchestrator")
_WITHOUT_STATE = (object, abc.ABC, typing.Generic)


def name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def package_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _is_own(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    if file is None or kind.__module__ == "__main__":  # In a worker, that module is Ray's, and the class came by value.
        return kind.__module__ == "__main__"
    return not (file.startswith(_STANDARD) or re.search(r"/(site|dist)-packages/", file) or package_of(kind) in _OURS)


def is_record(kind: type, package: str) -> bool:
    """Tells whether an object is nothing but its attributes, and its class is the program's own.

    A program may be installed, so the dataclasses of the callback's own `package` count too.
    """
    is_dataclass = dataclasses.is_dataclass(kind)
    parents = [one for one in kind.__mro__ if one not in _WITHOUT_STATE]
    is_own = all(_is_own(one) or (is_dataclass and package_of(one) == package != "keras") for one in parents)
    has_attributes = is_dataclass or bool(kind.__dictoffset__)
    return kind is types.SimpleNamespace or (is_own and has_attributes and not hasattr(kind, "__del__"))


def is_named_tuple(kind: type) -> bool:
    is_bare = kind.__bases__ == (tuple,) or _is_own(kind)
    return issubclass(kind, tuple) and hasattr(kind, "_fields") and is_bare and not hasattr(kind, "__del__")


def _subclasses(kind: type) -> list[type]:
    return type.__subclasses__(kind)


def by_name() -> dict[str, type]:
    """Gives all classes, also those made inside a function. Of two with one name, the later counts."""
    found: dict[str, type] = {}
    fresh: list[type] = [object]
    seen: set[int] = set()
    while fresh:
        fresh = [child for kind in fresh for child in _subclasses(kind) if id(child) not in seen]
        seen.update(map(id, fresh))
        found.update({name_of(kind): kind for kind in fresh})
    return found
