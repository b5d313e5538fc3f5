"""Noticing cheaply that walked objects have gained, lost or swapped a child."""

from collections.abc import Iterable, Mapping
from itertools import chain
from operator import is_, methodcaller
from typing import Any

import numpy as np
import tensorflow as tf

from shardpoint.adapters import private
from shardpoint.objects.walk import ObjectGraph

Holder = Any  # a list, a tuple, or a dict such as that of an object's attributes

_LONG = 10_000  # a list this long is data, and only its length is watched
_DEPTH = 8  # of containers within containers, which may hold themselves
_PLAIN = (int, float, complex, str, bytes, type(None), np.ndarray, np.generic, tf.Tensor, private.Reference)


class Watch:
    """Compares what each object and container holds, by identity. A false alarm costs a walk and a new plan.

    Plain values, such as a counter or a list of losses, are no children. A holder in which only those have changed
    will probably change again, so from then on it is compared by its children alone, which is slower.
    """

    def __init__(self, live: ObjectGraph) -> None:
        holders: dict[int, Holder] = {}
        variables = live.variables()
        for number, thing in enumerate(live.objects):
            if isinstance(thing, list | tuple | dict):
                holders[id(thing)] = thing
            elif number not in variables and not _is_only_a_value(thing):
                attributes = getattr(thing, "__dict__", {})
                holders[id(attributes)] = attributes
                for value in attributes.values():
                    inner = [value, *value.values()] if isinstance(value, dict) else [value]  # such as slots by name
                    holders.update({id(one): one for one in inner if isinstance(one, list | dict)})
        self._changing: list[tuple[Any, list[tuple[Any, Any]]]] = []
        self._remember([(holder, _copy(holder)) for holder in holders.values()])

    def _remember(self, steady: list[tuple[Any, Any]]) -> None:
        self._steady = steady  # each holder, with a shallow copy of it
        self._holders = [holder for holder, _ in steady]
        self._lengths = list(map(len, self._holders))
        short = [holder for holder in self._holders if len(holder) < _LONG]
        self._dicts = [holder for holder in short if isinstance(holder, dict) and holder]
        self._lists = [holder for holder in short if isinstance(holder, list) and holder]
        self._contents = list(self._now())

    def has_changed(self) -> bool:
        if list(map(len, self._holders)) != self._lengths or not all(map(is_, self._now(), self._contents)):
            steady = []
            for holder, copy in self._steady:
                if len(holder) == len(copy) and all(map(is_, _values(holder), _values(copy))):
                    steady.append((holder, copy))
                else:
                    self._changing.append((holder, _children(copy)))
            self._remember(steady)
        return not all(_are_same(_children(holder), children) for holder, children in self._changing)

    def _now(self) -> Iterable[object]:
        return chain(chain.from_iterable(map(methodcaller("values"), self._dicts)), *self._lists)


def _is_only_a_value(thing: object) -> bool:
    """Python state is read whole at each capture, and has no children unless it also tracks its attributes."""
    tracks = isinstance(thing, tf.__internal__.tracking.AutoTrackable)
    return isinstance(thing, tf.train.experimental.PythonState) and not tracks


def _copy(holder: Holder) -> Holder:
    return dict(holder.items()) if isinstance(holder, Mapping) else list(holder)


def _values(holder: Holder) -> Iterable[object]:
    return holder.values() if isinstance(holder, Mapping) else holder


def _children(holder: Holder, depth: int = _DEPTH) -> list[tuple[object, object]]:
    if all(issubclass(kind, _PLAIN) for kind in set(map(type, _values(holder)))):
        return []
    found: list[tuple[object, object]] = []
    for key, value in holder.items() if isinstance(holder, Mapping) else enumerate(holder):
        is_container = isinstance(value, list | tuple | dict) and depth
        if _children(value, depth - 1) if is_container else not isinstance(value, _PLAIN):
            found.append((key, value))
    return found


def _are_same(these: list[tuple[object, object]], those: list[tuple[object, object]]) -> bool:
    return len(these) == len(those) and all(a[0] == b[0] and a[1] is b[1] for a, b in zip(these, those, strict=True))
