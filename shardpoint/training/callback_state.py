"""The state of Keras callbacks, which are not trackable: whatever in them training has changed."""

import io
import itertools
import json
import logging
import pickle
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from crc32c import crc32c

from shardpoint.adapters import keras_callbacks, private
from shardpoint.objects.resources import Dispensable, Portable
from shardpoint.objects.walk import ObjectGraph
from shardpoint.training.callback_values import Decoder, Encoder, LostError

logger = logging.getLogger("shardpoint")

Key = tuple[str, str]  # of a callback, and of one of its attributes


class _Encoded(NamedTuple):
    text: str
    arrays: list[Any]
    others: list[Any]


class CallbackState(private.Trackable, Portable, Dispensable):  # type: ignore[misc]
    """Callbacks reset themselves when training begins, so a restored state waits here until `begin`."""

    def __init__(self, callbacks: Sequence[Any]) -> None:
        # Numbered within their class, so that adding another callback, or one on worker 0 alone, shifts none.
        numbers: dict[type, Iterator[int]] = defaultdict(itertools.count)
        self._callbacks = {f"{type(c).__name__}-{next(numbers[type(c)])}": c for c in callbacks}
        self._elsewhere = {id(callback): callback for callback in callbacks}  # what is saved in another way
        self._original: dict[int, Any] = {}
        self._baselines: list[dict[Key, str]] = []
        self._others: dict[Key, list[tuple[Any, object]]] = {}
        self._warned: set[Key] = set()
        self.is_stale = False  # whether a hook may have run since `_stored` was made
        self.discard()

    def discard(self) -> None:
        """What was restored."""
        self._stored = tf.constant("[]"), tf.constant(b"")
        self._likeness: list[str] | None = None  # of the stored arrays

    def before_begin(self, tracked: ObjectGraph) -> None:
        """Before on_train_begin."""
        self._elsewhere |= {id(thing): thing for thing in tracked.objects if not isinstance(thing, tuple)}
        self._add_baseline()

    def begin(self) -> None:
        """After on_train_begin."""
        self._others = {key: [(one, _likeness(one)) for one in now.others] for key, now in self._add_baseline().items()}
        self.apply()
        self.is_stale = True

    def _add_baseline(self) -> dict[Key, _Encoded]:
        self._encode(are_original=True)
        encoded = self._encode()
        self._baselines.append({key: one.text for key, one in encoded.items()})
        return encoded

    def _encode(self, are_original: bool = False) -> dict[Key, _Encoded]:
        found = {}
        for name, callback in self._callbacks.items():
            for attribute, value in keras_callbacks.attributes(callback).items():
                encoder = Encoder(self._original, self._elsewhere)
                found[name, attribute] = _Encoded(json.dumps(encoder(value)), encoder.arrays, encoder.others)
                self._original |= encoder.mutable if are_original else {}
        return found

    def changed(self) -> dict[Key, _Encoded]:
        before = self._baselines
        return {key: now for key, now in self._encode().items() if any(old.get(key) != now.text for old in before)}

    def apply(self) -> None:
        """Gives the callbacks the restored state."""
        values, data = json.loads(self._stored[0].numpy()), self._stored[1].numpy()
        if isinstance(values, dict):
            self._apply_untyped(values, data)
            return
        end = 0
        for name, attribute, tree, size in values:
            callback, end = self._callbacks.get(name), end + size
            try:
                if callback is not None:
                    self._set(callback, attribute, Decoder(data[end - size : end])(tree, vars(callback).get(attribute)))
            except LostError as error:
                logger.warning("%s of the callback %s starts afresh, as %s", attribute, type(callback).__name__, error)

    def _apply_untyped(self, values: dict[str, dict[str, Any]], data: bytes) -> None:
        """Checkpoints may also hold plain JSON values, and lists of arrays in an .npz file."""
        with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
            for key in arrays.files:
                name, attribute, _ = key.split("/")
                values.setdefault(name, {}).setdefault(attribute, []).append(arrays[key])
        for name, callback in self._callbacks.items():
            for attribute, value in values.get(name, {}).items():
                self._set(callback, attribute, value)

    def _set(self, callback: Any, attribute: str, value: Any) -> None:
        if attribute == keras_callbacks.WRITTEN:
            keras_callbacks.write_again(callback, value)
        elif attribute not in keras_callbacks.plumbing(callback):
            vars(callback)[attribute] = value

    def warn_of_losses(self) -> None:
        """Names what training has changed, and what no checkpoint can hold."""
        for key, now in self._encode().items():
            before = self._others.get(key, [])
            is_same = len(before) == len(now.others) and all(
                one is old and _likeness(one) == likeness
                for one, (old, likeness) in zip(now.others, before, strict=True)
            )
            if not is_same and key not in self._warned:
                self._warned.add(key)
                logger.warning(
                    "%s of the callback %s holds a %s, which cannot be saved, so a resume starts it afresh. Keep its "
                    "state in numbers, text, arrays, containers or dataclasses",
                    key[1], type(self._callbacks[key[0]]).__name__, type((now.others or before[0])[0]).__name__,
                )  # fmt: skip

    def freeze(self) -> None:
        """From here on it stores what the callbacks now are, whatever becomes of them."""
        self._serialize_to_tensors()
        self._callbacks, self._elsewhere, self._original, self._others = {}, {}, {}, {}

    def _serialize_to_tensors(self) -> dict[str, Any]:
        if self.is_stale:
            changed, self.is_stale = self.changed(), False
            entries = (
                f"[{json.dumps(name)},{json.dumps(attribute)},{one.text},{sum(array.size for array in one.arrays)}]"
                for (name, attribute), one in changed.items()
            )
            # Best weights are large and seldom change. Their checksums are in the text.
            likeness = [one.text for one in changed.values() if one.arrays]
            arrays = [array.data for one in changed.values() for array in one.arrays]
            data = self._stored[1] if likeness == self._likeness else tf.constant(b"".join(arrays))
            self._stored, self._likeness = (tf.constant(f"[{','.join(entries)}]"), data), likeness
        return {"values": self._stored[0], "arrays": self._stored[1]}

    def _restore_from_tensors(self, tensors: dict[str, Any]) -> None:
        self._stored, self._likeness = (tensors["values"], tensors["arrays"]), None


def _likeness(thing: Any) -> object:
    """Changes when the thing does, as far as can be told. Nothing ever loads these pickles."""
    if isinstance(thing, Iterator) and not isinstance(thing, io.IOBase):
        return object()
    if (
        callable(thing)
        or isinstance(thing, keras.utils.PyDataset | private.Trackable)
        or type(thing).__module__.startswith("shardpoint")
    ):
        return None
    try:
        return crc32c(pickle.dumps(thing))
    except Exception:  # a lock, a file or a connection
        return None
