"""The state of Keras callbacks, which are not trackable: whatever in them training has changed.

It is stored as `values`, a JSON list with [callback, attribute, tree, places] for each attribute. values.py
defines the trees. `places` has [pack, size] for each array of the tree. Pack 0 is the string `arrays`, and packs 1 and
2 are the children `steady` and `changing`.
"""

import io
import itertools
import json
import logging
import pickle
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf
from crc32c import crc32c

from shardpoint.adapters import keras_callbacks, private
from shardpoint.callbacks.arrays import Key, Packs
from shardpoint.callbacks.classes import package_of
from shardpoint.callbacks.values import Decoder, Encoder, LostError
from shardpoint.errors import MismatchError
from shardpoint.format import migrations
from shardpoint.format.dtypes import Array
from shardpoint.objects.resources import Dispensable, Portable
from shardpoint.objects.walk import ObjectGraph

logger = logging.getLogger("shardpoint")


class _Encoded(NamedTuple):
    text: str
    arrays: list[Array]
    others: list[object]


class CallbackState(private.Trackable, Portable, Dispensable):  # type: ignore[misc]
    """Callbacks reset themselves when training begins, so a restored state waits here until `begin`."""

    def __init__(self, callbacks: Sequence[keras.callbacks.Callback]) -> None:
        # Numbered within their class, so that adding another callback, or one on worker 0 alone, shifts none.
        numbers: dict[type, Iterator[int]] = defaultdict(itertools.count)
        self._callbacks = {f"{type(c).__name__}-{next(numbers[type(c)])}": c for c in callbacks}
        self._elsewhere = {id(callback): callback for callback in callbacks}  # what is saved in another way
        self._original: dict[int, object] = {}
        self._baselines: list[dict[Key, str]] = []
        self._others: dict[Key, list[tuple[Any, object]]] = {}
        self._warned: set[Key] = set()
        self.is_stale = False  # whether a hook may have run since the state was last stored
        self._values, self._packs = tf.constant("[]"), Packs(self._refresh)

    def _trackable_children(self, *args: object, **kwargs: object) -> dict[str, object]:
        return {kind.name.lower(): pack for kind, pack in self._packs.large.items()}

    def discard(self) -> None:
        self._values = tf.constant("[]")
        self._packs.clear()

    def before_begin(self, tracked: ObjectGraph) -> None:
        self._elsewhere |= {id(thing): thing for thing in tracked.objects if not isinstance(thing, tuple)}
        self._add_baseline()

    def begin(self) -> None:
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
                encoder = Encoder(self._original, self._elsewhere, package_of(type(callback)))
                found[name, attribute] = _Encoded(json.dumps(encoder(value)), encoder.arrays, encoder.others)
                self._original |= encoder.mutable if are_original else {}
        return found

    def changed(self) -> dict[Key, _Encoded]:
        before = self._baselines
        return {key: now for key, now in self._encode().items() if any(old.get(key) != now.text for old in before)}

    def apply(self, has_ended: bool = False) -> None:
        """Gives the callbacks the restored state. Those of a call that `has_ended` have had no on_train_begin."""
        for name, attribute, tree, _ in json.loads(self._values.numpy()):
            callback = self._callbacks.get(name)
            if callback is None or not keras_callbacks.is_state(callback, attribute):
                continue
            decoder = Decoder(self._packs.data((name, attribute)), package_of(type(callback)))
            try:
                self._set(callback, attribute, decoder(tree, vars(callback).get(attribute)))
            except LostError as error:
                problem = f"{attribute} of the callback {type(callback).__name__} cannot be restored, as {error}"
                if not has_ended:
                    raise MismatchError(f"{problem}. {_afresh(attribute)}") from None
                vars(callback).pop(attribute, None)  # so that no code takes its first value for its last
                logger.info("%s. Its call of run.fit has ended, so it is left out", problem)

    def _set(self, callback: keras.callbacks.Callback, attribute: str, value: Any) -> None:
        if attribute == keras_callbacks.WRITTEN:
            keras_callbacks.write_again(callback, value)
        else:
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
        self._refresh()
        self._callbacks, self._elsewhere, self._original, self._others = {}, {}, {}, {}

    def _refresh(self) -> None:
        if self.is_stale:
            changed, self.is_stale = self.changed(), False
            self._packs.store({key: one.arrays for key, one in changed.items()})
            entries = (
                f"[{json.dumps(key[0])},{json.dumps(key[1])},{one.text},{json.dumps(self._packs.places[key])}]"
                for key, one in changed.items()
            )
            self._values = tf.constant(f"[{','.join(entries)}]")

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        self._refresh()
        return {"values": self._values, "arrays": self._packs.small}

    def _restore_from_tensors(self, tensors: dict[str, tf.Tensor]) -> None:
        entries, arrays = migrations.callback_state(tensors["values"].numpy(), tensors["arrays"].numpy())
        self._values, self._packs.small = tf.constant(json.dumps(entries, separators=(",", ":"))), tf.constant(arrays)
        self._packs.places = {(name, attribute): places for name, attribute, _, places in entries}


def _afresh(attribute: str) -> str:
    return f"If it may start afresh after a failure, set not_saved = [{attribute!r}] on the callback"


def _likeness(thing: object) -> object:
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
