"""Plain Python values in a checkpoint."""

import json
from collections.abc import Iterator, MutableMapping
from typing import Any

import numpy as np
import tensorflow as tf

from shardpoint.errors import DamagedError, UsageError


class State(tf.train.experimental.PythonState, MutableMapping[str, Any]):  # type: ignore[misc]
    """Holds JSON values that can be tracked, such as `State(epoch=0, seen=[])`. A restore replaces them.

    Lists and dicts among them are refilled, so that a name for one stays good.

    Args:
        values: The first contents, as for a dict.
        **more: Further ones, by name.
    """

    __hash__ = object.__hash__

    def __init__(self, values: Any = (), /, **more: Any) -> None:
        self._values: dict[str, Any] = {}
        self.update(values, **more)

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def __setitem__(self, key: str, value: Any) -> None:
        value = value.item() if isinstance(value, np.generic) else value
        _require_json({key: value}, "State")
        self._values[key] = value

    def __delitem__(self, key: str) -> None:
        del self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"State({self._values!r})"

    def serialize(self) -> str:
        _require_json(self._values, "State")  # a list may have been appended to
        return json.dumps(self._values, default=np.generic.item)

    def deserialize(self, string_value: str) -> None:
        try:
            _refilled(self._values, dict(json.loads(string_value)), set())
        except (ValueError, TypeError) as error:
            raise DamagedError(f"the stored value of a State is not a JSON object: {error}") from error


def _refilled(old: Any, new: Any, used: set[int]) -> Any:
    """Gives `old` with the contents of `new` if it can. One that stands in two places is refilled for the first."""
    if id(old) in used or not any(isinstance(old, kind) and isinstance(new, kind) for kind in (list, dict)):
        return new
    used.add(id(old))
    if isinstance(old, list):
        old[:] = [*(_refilled(one, other, used) for one, other in zip(old, new, strict=False)), *new[len(old) :]]
    else:
        items = {key: _refilled(old.get(key), value, used) for key, value in new.items()}
        old.clear()
        old.update(items)
    return old


def _require_json(value: Any, path: str) -> None:
    """Refuses also what JSON would take and bring back changed: tuples, and keys that are no strings."""
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        for key, item in value.items():
            _require_json(item, f"{path}[{key!r}]")
    elif isinstance(value, list):
        for position, item in enumerate(value):
            _require_json(item, f"{path}[{position}]")
    elif not isinstance(value, str | int | float | np.integer | np.floating | np.bool_ | None):
        raise UsageError(
            f"{path} is a {type(value).__name__} that JSON would not bring back as it is. Use numbers, strings, "
            "booleans, None, lists, and dicts with string keys"
        )
