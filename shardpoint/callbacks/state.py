"""The state of Keras callbacks, which are not trackable: whatever in them training has changed.

It is stored as `values`, a JSON list with [callback, attribute, tree, places] for each attribute. values.py
defines the trees. `places` has [pack, size] for each array of the tree. Pack 0 is the string `arrays`, and packs 1 and
2 are the children `steady` and `changing`.
"""

import contextlib
import io
import itertools
import json
import logging
import pickle
import types
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple, cast

import keras
import tensorflow as tf
from crc32c import crc32c

from shardpoint.adapters import keras_callbacks, keras_objects, private
from shardpoint.callbacks.arrays import Key, Packs
from shardpoint.callbacks.classes import package_of
from shardpoint.callbacks.rates import Rates, is_among
from shardpoint.callbacks.values import KEPT, Decoder, Encoder, LostError
from shardpoint.errors import MismatchError, UsageError
from shardpoint.format import migrations
from shardpoint.format.dtypes import Array
from shardpoint.objects.resources import Dispensable, Portable
from shardpoint.objects.walk import ObjectGraph

logger = logging.getLogger("shardpoint")


class _Encoded(NamedTuple):
    text: str
    arrays: list[Array]
    others: list[object]
    needs: set[str]
    variables: list[tf.Variable]


class CallbackState(private.Trackable, Portable, Dispensable):  # type: ignore[misc]
    """Callbacks reset themselves when training begins, so a restored state waits here until `resume`."""

    def __init__(self, callbacks: Sequence[keras.callbacks.Callback]) -> None:
        self._callbacks: dict[str, keras.callbacks.Callback] = {}
        self._elsewhere: dict[int, object] = {}  # what is saved in another way
        self.extend(callbacks)
        self._original: dict[int, object] = {}
        self._baselines: dict[str, dict[Key, str]] = {}  # the trees before and after on_train_begin
        self._at_begin: dict[Key, tuple[list[object], set[str]]] | None = None  # the likeness of its others; its needs
        self._first: dict[Key, tuple[object, str | None]] = {}  # each value then, and its tree unless that needs arrays
        self._is_held = False
        self.is_stale = False  # whether a hook may have run since the state was last stored
        self._values, self._packs = tf.constant("[]"), Packs(self.refresh)

    def extend(self, callbacks: Sequence[keras.callbacks.Callback]) -> bool:
        """Takes all callbacks, of which some have yet to begin. It gives whether the others keep their names."""
        # Numbered within their class, so that adding another callback, or one on worker 0 alone, shifts none.
        numbers: dict[type, Iterator[int]] = defaultdict(itertools.count)
        before, self._callbacks = (
            self._callbacks,
            {f"{type(c).__name__}-{next(numbers[type(c)])}": c for c in callbacks},
        )
        self._beginning = self._callbacks.keys() - before.keys()
        self._elsewhere |= {id(callback): callback for callback in callbacks}
        return all(self._callbacks.get(name) is callback for name, callback in before.items())

    def _trackable_children(self, *args: object, **kwargs: object) -> dict[str, object]:
        return {kind.name.lower(): pack for kind, pack in self._packs.large.items()}

    def discard(self) -> None:
        self._values = tf.constant("[]")
        self._packs.clear()

    def before_begin(self, tracked: ObjectGraph) -> None:
        self._elsewhere |= {id(thing): thing for thing in tracked.objects if not isinstance(thing, tuple)}
        self._add_baseline("before")

    def begin(self) -> None:
        """Notes what on_train_begin has made of the callbacks."""
        encoded = self._add_baseline("after")
        self._at_begin = (self._at_begin or {}) | {
            key: (_likenesses(one.others), one.needs) for key, one in encoded.items()
        }
        self._require_savable(encoded)
        for (name, attribute), now in encoded.items():
            self._first[name, attribute] = vars(self._callbacks[name]).get(attribute), None if now.arrays else now.text

    def rewind(self) -> bool:
        """Makes the callbacks what they were at `begin`, as far as the restored state will not replace that.

        It gives whether it could. A large array that was changed in place is not kept for this.
        """
        first, restored = self._baselines["after"], {(entry[0], entry[1]) for entry in json.loads(self._values.numpy())}
        for (name, attribute), now in self._encode().items():
            own, key = vars(self._callbacks[name]), (name, attribute)
            if attribute == keras_callbacks.WRITTEN and key not in restored:
                return False
            if key not in first:
                own.pop(attribute, None)
            elif now.text != first[key] and attribute != keras_callbacks.WRITTEN:
                value, text = self._first[key]
                decoder = Decoder(b"", package_of(type(self._callbacks[name])))
                own[attribute] = decoder(json.loads(text), value) if text else value
        now_texts = {key: one.text for key, one in self._encode().items()}
        return all(now_texts.get(key) == text for key, text in first.items() if key not in restored)

    def resume(self, edits: Rates, repeat: Callable[[], None] | None = None) -> None:
        """A callback that has just read an edited learning rate, as the base of its schedule, keeps that.

        `repeat` runs hooks again that had run before the save. What it changes in the callbacks is undone.
        """
        own = (vars(callback) for callback in self._callbacks.values())
        bases = [(one, name, value) for one in own for name, value in one.items() if is_among(value, edits)]
        self.apply()
        if repeat:
            repeat()
            self.apply()
        for attributes, name, value in bases:
            attributes[name] = value
        self.is_stale = True

    def misses_objects(self) -> bool:
        """Tells whether on_epoch_begin may have made something that is not saved, such as a file or a progress bar."""
        hooked = {
            n for n, one in self._callbacks.items() if keras_callbacks.overrides_by_program(one, "on_epoch_begin")
        }
        now, kept = self._encode(hooked), json.dumps(KEPT)
        return any(getattr(self._callbacks[name], "not_saved", None) for name in hooked) or any(
            json.dumps(tree).count(kept) > (now[name, attribute].text.count(kept) if (name, attribute) in now else 0)
            for name, attribute, tree, _ in json.loads(self._values.numpy())
            if name in hooked
        )

    def _add_baseline(self, when: str) -> dict[Key, _Encoded]:
        self._encode(self._beginning, are_original=True)
        encoded = self._encode(self._beginning)
        self._baselines.setdefault(when, {}).update({key: one.text for key, one in encoded.items()})
        return encoded

    def _encode(self, names: Collection[str] | None = None, are_original: bool = False) -> dict[Key, _Encoded]:
        found = {}
        for name, callback in (item for item in self._callbacks.items() if names is None or item[0] in names):
            for attribute, value in keras_callbacks.attributes(callback).items():
                encoder = Encoder(self._original, self._elsewhere, package_of(type(callback)))
                found[name, attribute] = _Encoded(
                    json.dumps(encoder(value)), encoder.arrays, encoder.others, encoder.needs, encoder.variables
                )
                self._original |= encoder.mutable if are_original else {}
        return found

    def apply(self, has_ended: bool = False) -> None:
        """Gives the callbacks the restored state. Those of a call that `has_ended` have had no on_train_begin."""
        for name, attribute, tree, _ in json.loads(self._values.numpy()):
            callback = self._callbacks.get(name)
            if callback is None or not keras_callbacks.is_state(callback, attribute):
                continue
            if tree == KEPT and attribute not in vars(callback):  # so that a hook which looks for it makes it again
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

    def _require_savable(self, encoded: dict[Key, _Encoded]) -> None:
        """Raises if training has changed something that no resume could bring back."""
        for key, now in encoded.items() if self._at_begin is not None else ():
            likenesses, needs = (self._at_begin or {}).get(key, ([], set()))
            iterators = [one for one in now.others if isinstance(one, Iterator) and not isinstance(one, io.IOBase)]
            if late := now.needs - needs:
                problem = f"a {min(late)} that was not there when training began. Make it in __init__ or on_train_begin"
            elif iterators or _likenesses(now.others) != likenesses:
                kinds = ", ".join(sorted({type(one).__name__ for one in iterators or now.others})) or "value"
                problem = f"a changing {kinds}, which cannot be saved. Keep its state in numbers, arrays or containers"
            else:
                continue
            name = type(self._callbacks[key[0]]).__name__
            raise UsageError(f"{key[1]} of the callback {name} holds {problem}. {_afresh(key[1])}")

    def variables(self) -> list[tf.Variable]:
        """Gives the variables that the callbacks hold, and whose values are so saved with them."""
        held = (one for encoded in self._encode().values() for one in encoded.variables)
        return list(map(keras_objects.backend_variable, held))

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Within the block it stores what the callbacks were before it."""
        self.refresh()
        self._is_held = True
        try:
            yield
        finally:
            self._is_held = False

    def freeze(self) -> None:
        """From here on it stores what the callbacks now are, whatever becomes of them."""
        self._at_begin = None
        self.refresh()
        self._callbacks, self._elsewhere, self._original = {}, {}, {}

    def refresh(self) -> None:
        """Takes the callbacks' state as it is now, or raises if it cannot be saved."""
        if self.is_stale and not self._is_held:
            encoded, before = self._encode(), self._baselines.values()
            self._require_savable(encoded)
            changed = {key: now for key, now in encoded.items() if any(old.get(key) != now.text for old in before)}
            self.is_stale = False
            self._packs.store({key: one.arrays for key, one in changed.items()})
            entries = (
                f"[{json.dumps(key[0])},{json.dumps(key[1])},{one.text},{json.dumps(self._packs.places[key])}]"
                for key, one in changed.items()
            )
            self._values = tf.constant(f"[{','.join(entries)}]")

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        self.refresh()
        return {"values": self._values, "arrays": self._packs.small}

    def _restore_from_tensors(self, tensors: dict[str, tf.Tensor]) -> None:
        entries, arrays = migrations.callback_state(tensors["values"].numpy(), tensors["arrays"].numpy())
        self._values, self._packs.small = tf.constant(json.dumps(entries, separators=(",", ":"))), tf.constant(arrays)
        self._packs.places = {(name, attribute): places for name, attribute, _, places in entries}


def _afresh(attribute: str) -> str:
    return f"If it may start afresh after a failure, set not_saved = [{attribute!r}] on the callback"


class _Pickler(pickle.Pickler):
    def persistent_id(self, thing: object) -> str | None:
        return thing.__qualname__ if isinstance(thing, types.FunctionType) else None


def _likenesses(things: list[object]) -> list[object]:
    """Gives what changes when the things do. Nothing ever loads these pickles.

    A lock, a file, a connection or a progress bar is a line to the outside and no state, and neither is what holds one.
    """
    found: list[object] = []
    for thing in things:
        is_no_state = isinstance(thing, keras.utils.PyDataset | keras.utils.Progbar | private.Trackable)
        if isinstance(thing, types.FunctionType | types.MethodType):
            found.append(thing.__qualname__)
        elif not (is_no_state or callable(thing) or package_of(type(thing)) == "shardpoint"):
            with contextlib.suppress(Exception):
                if type(thing).__module__.startswith("scipy.sparse"):  # reading one changes its caches
                    (entries := cast(Any, thing).tocoo(copy=True)).sum_duplicates()
                    thing = entries.row, entries.col, entries.data
                _Pickler(pickled := io.BytesIO()).dump(thing)
                found.append(crc32c(pickled.getbuffer()))
    return found
