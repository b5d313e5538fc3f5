"""Noticing cheaply that walked objects have gained, lost or swapped a child."""

from collections.abc import Iterable
from itertools import chain
from operator import is_, methodcaller
from typing import Any

from shardpoint.objects.walk import ObjectGraph

_LONG = 10_000  # a list this long is data, and only its length is watched


class Watch:
    """Compares what each object and container holds, by identity. It may cry wolf, which costs a walk."""

    def __init__(self, live: ObjectGraph) -> None:
        holders: dict[int, Any] = {}
        variables = live.variables()
        for number, thing in enumerate(live.objects):
            if isinstance(thing, list | tuple | dict):
                holders[id(thing)] = thing
            elif number not in variables:
                attributes = getattr(thing, "__dict__", {})
                holders[id(attributes)] = attributes
                holders.update({id(value): value for value in attributes.values() if isinstance(value, list | dict)})
        self._holders = list(holders.values())
        self._lengths = list(map(len, self._holders))
        short = [holder for holder in self._holders if len(holder) < _LONG]
        self._dicts = [holder for holder in short if isinstance(holder, dict) and holder]
        self._lists = [holder for holder in short if isinstance(holder, list) and holder]
        self._contents = list(self._now())

    def has_changed(self) -> bool:
        return list(map(len, self._holders)) != self._lengths or not all(map(is_, self._now(), self._contents))

    def _now(self) -> Iterable[Any]:
        return chain(chain.from_iterable(map(methodcaller("values"), self._dicts)), *self._lists)
