"""Telling apart things that would have the same name, as the dict keys "a/b" and {"a": {"b": ...}} would."""

import itertools
from typing import TypeVar

T = TypeVar("T")


def unique(names: dict[T, str]) -> dict[T, str]:
    """The last one with a name keeps it, and each earlier one gets an ending such as ~2."""
    keepers = {name: thing for thing, name in names.items()}
    if len(keepers) == len(names):
        return names
    result = dict(names)
    for thing, name in names.items():
        if keepers[name] != thing:
            result[thing] = next(free for n in itertools.count(2) if (free := f"{name}~{n}") not in keepers)
            keepers[result[thing]] = thing
    return result
