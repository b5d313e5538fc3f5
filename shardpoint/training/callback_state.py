"""The state of Keras callbacks, which are not trackable: whatever in them training has changed."""

import io
import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from crc32c import crc32c

from shardpoint.adapters import private
from shardpoint.objects.resources import Portable

_NOT_STATE = {"_model", "params", "validation_data"}


class CallbackState(private.Trackable, Portable):  # type: ignore[misc]
    """Callbacks reset themselves when training begins, so a restored state waits here until `begin`."""

    def __init__(self, callbacks: Sequence[Any]) -> None:
        # Numbered within their class, so that adding another callback, or one on worker 0 alone, shifts none.
        numbers: dict[type, Iterator[int]] = defaultdict(itertools.count)
        self._callbacks = {f"{type(c).__name__}-{next(numbers[type(c)])}": c for c in callbacks}
        self._initial: dict[str, dict[str, str]] | None = None
        self._packed: tuple[list[Any], bytes] = [], _pack({})  # what the arrays were like, and their bytes
        self._restored = "{}", self._packed[1]
        self.open_epoch: int | None = None  # the one whose on_epoch_begin has run

    def begin(self) -> None:
        """After on_train_begin."""
        self._initial = {name: _plain_attributes(callback) for name, callback in self._callbacks.items()}
        values = json.loads(self._restored[0])
        with np.load(io.BytesIO(self._restored[1]), allow_pickle=False) as arrays:
            for key in arrays.files:
                name, attribute, _ = key.split("/")
                values.setdefault(name, {}).setdefault(attribute, []).append(arrays[key])
        for name, callback in self._callbacks.items():
            vars(callback).update(values.get(name, {}))
            # Keras's monitors give min_delta its sign at their first epoch's end, and would flip a stored one back.
            if getattr(callback, "monitor_op", True) is None and "min_delta" in values.get(name, {}):
                callback.min_delta = abs(callback.min_delta)

    def _serialize_to_tensors(self) -> dict[str, Any]:
        values, arrays = self._restored
        if self._initial is not None:
            changed, lists = {}, {}
            for name, callback in self._callbacks.items():
                now = _plain_attributes(callback)
                changed[name] = {
                    key: json.loads(text) for key, text in now.items() if text != self._initial[name].get(key)
                }
                lists.update({f"{name}/{key}": value for key, value in vars(callback).items() if _is_weights(value)})
            likeness = [(key, a.dtype, a.shape, crc32c(a.tobytes())) for key in lists for a in lists[key]]
            if likeness != self._packed[0]:  # best weights seldom change, but a callback may change its own in place
                self._packed = likeness, _pack(lists)
            values, arrays = json.dumps(changed), self._packed[1]
        epoch = -1 if self.open_epoch is None else self.open_epoch
        return {"values": tf.constant(values), "arrays": tf.constant(arrays), "epoch": tf.constant(epoch, tf.int64)}

    def _restore_from_tensors(self, tensors: dict[str, Any]) -> None:
        self._restored = tensors["values"].numpy().decode(), tensors["arrays"].numpy()
        self.open_epoch = None if tensors["epoch"] < 0 else int(tensors["epoch"])


def _is_weights(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(item, np.ndarray | np.generic) for item in value)
        and any(item.ndim for item in value)
    )


def _pack(lists: dict[str, list[Any]]) -> bytes:
    file = io.BytesIO()
    np.savez(file, **{f"{key}/{n}": array for key, arrays in lists.items() for n, array in enumerate(arrays)})
    return file.getvalue()


def _plain_attributes(callback: Any) -> dict[str, str]:
    """Those that JSON can hold, each as its text."""
    plain = {}
    for key, value in vars(callback).items():
        if key not in _NOT_STATE and not isinstance(value, tuple):
            try:
                plain[key] = json.dumps(value, default=_number)
            except (TypeError, ValueError):
                continue
    return plain


def _number(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray | tf.Tensor) and not len(value.shape):
        return np.asarray(value).item()
    raise TypeError
