"""Calling restores back when a program makes the objects that they wait for."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import keras

from shardpoint.adapters import keras_objects, private
from shardpoint.adapters.patches import Patch
from shardpoint.errors import ShardpointError


class Pending(Protocol):
    uid: int
    cancelled: bool

    def supersedes(self, older: Any) -> bool: ...


class _Waiter(NamedTuple):
    restore: Pending
    arrived: Callable[[Any, bool], None]  # takes the object, and whether this restore is the last to be asked


class _Waiters:
    """Holds the restores that wait for one thing. The oldest goes first, so that the newest has the last word."""

    def __init__(self) -> None:
        self._waiters: list[_Waiter] = []

    def add(self, waiter: _Waiter) -> None:
        kept = (old for old in self._waiters if not (old.restore.cancelled or waiter.restore.supersedes(old.restore)))
        self._waiters = sorted([*kept, waiter], key=lambda waiter: waiter.restore.uid)

    def __call__(self, thing: object) -> None:
        waiters = [waiter for waiter in self._waiters if not waiter.restore.cancelled]
        for waiter in waiters:
            waiter.arrived(thing, waiter is waiters[-1])


def _ours(positions: Any) -> Any:
    return next((position for position in positions if isinstance(position, private.Position)), None)


def on_child(
    parent: private.Trackable, name: str | None, restore: Pending, arrived: Callable[[object, bool], None]
) -> None:
    positions = private.awaiting_any_child(parent) if name is None else private.awaiting_child(parent, name)
    position = _ours(positions)
    if position is None:
        position = private.Position(restore.uid, _Waiters())
        (positions.add if isinstance(positions, set) else positions.append)(position)
    position.restore_uid = restore.uid
    position.arrived.add(_Waiter(restore, arrived))


class _Hook:
    """Stands in for a method of one object, for one call."""

    def __init__(self, owner: object, name: str) -> None:
        self.waiters = _Waiters()
        self._owner, self._name = owner, name
        self._shadowed = vars(owner).get(name)
        self.__wrapped__ = getattr(owner, name)

    def __getattr__(self, name: str) -> object:
        return getattr(self.__dict__.get("__wrapped__"), name)  # tf-keras looks for marks on `build`

    def __call__(self, *args: object, **kwargs: object) -> object:
        result = self.__wrapped__(*args, **kwargs)
        del vars(self._owner)[self._name]
        if self._shadowed is not None:
            vars(self._owner)[self._name] = self._shadowed
        try:
            self.waiters(self._owner)
        except ShardpointError as error:
            if isinstance(self._owner, keras.Layer) and keras_objects.is_symbolic():
                _raise_when_called(self._owner, error)
            raise
        return result


def _raise_when_called(layer: keras.Layer, error: ShardpointError) -> None:
    """Keras swallows what a symbolic build raises, and would go on with weights that were not restored."""

    def call(*args: object, **kwargs: object) -> None:
        if not keras_objects.is_symbolic():
            patch.close()
        raise error

    patch = contextlib.ExitStack()
    patch.enter_context(Patch.LAYER_CALL.around(call, on=layer))


def after_call(owner: object, method: Patch, restore: Pending, arrived: Callable[[object, bool], None]) -> None:
    (name,) = method.names
    if not isinstance(vars(owner).get(name), _Hook):
        method.keep(lambda _: _Hook(owner, name), on=owner)
    vars(owner)[name].waiters.add(_Waiter(restore, arrived))
