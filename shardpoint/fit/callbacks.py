"""The callbacks of one call of run.fit. Every worker runs them, with the same logs."""

import logging
from typing import Any

import keras
from crc32c import crc32c

from shardpoint.adapters import keras_callbacks
from shardpoint.callbacks.state import CallbackState
from shardpoint.group.workers import Group

logger = logging.getLogger("shardpoint")

_WRITERS = 32  # that workers compare


class LastEpoch(keras.callbacks.Callback):  # type: ignore[misc]
    """Keeps the logs that on_train_end gets."""

    def __init__(self) -> None:
        super().__init__()
        self.logs: dict[str, object] | None = None

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.logs = dict(logs)


class Curriculum(keras.callbacks.Callback):  # type: ignore[misc]
    """Keeps the attributes of a PyDataset that the callbacks have set between epochs, so that they are saved."""

    def __init__(self) -> None:
        super().__init__()
        self.attributes: dict[str, object] = {}


def _listed(given: Any) -> list[keras.callbacks.Callback]:
    return list(given.callbacks if keras_callbacks.is_a(given, "CallbackList") else keras.tree.flatten(given or []))


def without_writers(given: Any) -> list[keras.callbacks.Callback]:
    return [one for one in _listed(given) if not keras_callbacks.destination(one)]


class Callbacks:
    def __init__(self, given: Any, data: object, group: Group) -> None:
        listed = _listed(given)
        callbacks = [one for one in listed if not keras_callbacks.is_a(one, "BackupAndRestore")]
        if len(callbacks) < len(listed):
            logger.info("BackupAndRestore is left out, as the run's own checkpoints do its work")
        self._gather, rank = group.gather, group.rank.number
        places = [crc32c(place.encode()) + 1 if (place := keras_callbacks.destination(c)) else 0 for c in callbacks]
        of_first = self._gather([*filter(None, places), *[0] * _WRITERS][:_WRITERS])[0]
        callbacks = [
            c for c, place in zip(callbacks, places, strict=True) if not (rank and place and place in of_first)
        ]
        wishes = self._gather(
            [
                any(keras_callbacks.overrides(one, *hooks) for one in callbacks)
                for hooks in (
                    ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end"),
                    ("on_test_batch_begin", "on_test_batch_end"),
                )
            ]
            + [any(keras_callbacks.overrides_by_program(one, "on_train_begin", "on_epoch_begin") for one in callbacks)]
        )
        # On any worker. Then all must add up their logs after each batch, which makes the step wait.
        self.has_train_batch_hooks, self.has_test_batch_hooks, self.has_epoch_hooks = (
            bool(one.any()) for one in wishes.T
        )
        given_history = [one for one in callbacks if keras_callbacks.is_a(one, "History")]
        self.history, self._last = given_history[-1] if given_history else keras.callbacks.History(), LastEpoch()
        self._given, self._all = callbacks, [*callbacks, *[self.history] * (not given_history), self._last]
        self._beginning, self._newer = self._all, self
        self._data = data if isinstance(data, keras.utils.PyDataset) else None
        self._curriculum = Curriculum()
        self.state = CallbackState(self._stored())

    def _stored(self) -> list[keras.callbacks.Callback]:
        return [*self._all, *[self._curriculum] * (self._data is not None)]

    def follow(self, newer: "Callbacks") -> None:
        """Takes what a survivor has found in a new attempt."""
        self.has_train_batch_hooks, self.has_test_batch_hooks = newer.has_train_batch_hooks, newer.has_test_batch_hooks
        self.has_epoch_hooks, self._newer = newer.has_epoch_hooks, newer

    def rewind(self) -> bool:
        """Has a survivor's callbacks go back, if they can. A new worker 0 also gets those that run only there."""
        given, could = self._newer._given, self.state.rewind()
        self._beginning = [one for one in given if not any(one is other for other in self._given)]
        self._given, self._all = given, [*given, *self._all[len(self._given) :]]
        return self.state.extend(self._stored()) and could

    def begin(self, hook: str, *args: object) -> None:
        """Calls a hook that comes once in a process."""
        self.state.is_stale = True
        for callback in self._beginning:
            getattr(callback, hook)(*args)

    def has(self, kind: type) -> bool:
        return any(isinstance(one, kind) for one in self._all)

    def call(self, hook: str, *args: object) -> None:
        self.state.is_stale = True
        watches = self._data is not None and hook.startswith("on_epoch")
        before = dict(vars(self._data)) if watches else {}
        for callback in self._all:
            getattr(callback, hook)(*args)
        if watches:
            now = dict(vars(self._data))
            self._curriculum.attributes |= {name: now[name] for name in now if now[name] is not before.get(name)}

    @property
    def curriculum(self) -> set[str]:
        return set(self._curriculum.attributes)

    def restore_curriculum(self) -> None:
        if self._data is not None:
            vars(self._data).update(self._curriculum.attributes)

    def on_any_worker(self, wish: bool) -> bool:
        return bool(self._gather([bool(wish)]).any())

    def last_logs(self) -> dict[str, object]:
        return self._last.logs or {name: values[-1] for name, values in self.history.history.items()}
