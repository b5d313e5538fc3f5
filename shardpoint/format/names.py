"""Names as they are stored: no two alike, and with no secret in them."""

import itertools
import re
from typing import TypeVar

T = TypeVar("T")


def unique(names: dict[T, str]) -> dict[T, str]:
    """Tells apart "a/b" and {"a": {"b": ...}}. The last one keeps its name, and an earlier one gets ~2 and so on."""
    keepers = {name: thing for thing, name in names.items()}
    if len(keepers) == len(names):
        return names
    result = dict(names)
    for thing, name in names.items():
        if keepers[name] != thing:
            result[thing] = next(free for n in itertools.count(2) if (free := f"{name}~{n}") not in keepers)
            keepers[result[thing]] = thing
    return result


def without_credentials(urls: str) -> str:
    """Takes the user, the password and the query out of each URL in a text."""
    return re.sub(r"(://)(?:[^/\s]*@)?([^?\n]*)[^\n]*", r"\1\2", urls)
