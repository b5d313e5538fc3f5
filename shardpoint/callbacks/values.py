"""Ordinary Python values as JSON and bytes, and back with their types. Reading them runs no stored code."""

import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import io
import json
import pathlib
import random
import types
from collections.abc import Callable, Container
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from crc32c import crc32c

from shardpoint.adapters import private
from shardpoint.adapters.handles import read_replica
from shardpoint.callbacks import classes, frames
from shardpoint.format.dtypes import Array
from shardpoint.objects.resources import Variable, resource_of

Tree = Any  # JSON: a plain value, or a list that begins with a tag

KEPT = ["kept"]  # stands for what is not stored, and stays as the program makes it
_INLINE_BYTES = 64
_PLAIN = (type(None), bool, int, float, str)
_FACTORIES: dict[str, Any] = {
    kind.__name__: kind for kind in (list, dict, set, int, float, str, collections.Counter, collections.deque)
}
_DICTS: dict[str, Any] = {
    kind.__name__: kind for kind in (collections.OrderedDict, collections.Counter, collections.defaultdict)
}
_AS_TEXT: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "bytes": (bytes, lambda one: one.decode("latin-1"), lambda text: text.encode("latin-1")),
    "bytearray": (bytearray, bytearray.hex, bytearray.fromhex),
    "complex": (complex, repr, complex),
    "path": (pathlib.PurePath, str, pathlib.Path),
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "timedelta": (
        datetime.timedelta,
        lambda one: [one.days, one.seconds, one.microseconds],
        lambda parts: datetime.timedelta(*parts),
    ),
    "decimal": (decimal.Decimal, str, decimal.Decimal),
    "fraction": (fractions.Fraction, str, fractions.Fraction),
    "range": (range, lambda one: [one.start, one.stop, one.step], lambda parts: range(*parts)),
}
_WITH_VARIABLES = (keras.layers.Layer, keras.metrics.Metric, keras.optimizers.Optimizer, tf.Module)


class LostError(Exception):
    """A stored value cannot be made again in this program."""


def _fields(record: Any) -> dict[str, object]:
    if hasattr(record, "__dict__"):
        return dict(vars(record))
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def _variables(holder: Any) -> list[keras.Variable]:
    return [holder.state] if isinstance(holder, keras.random.SeedGenerator | tf.random.Generator) else holder.variables


class Encoder:
    """Encodes one value. An `original` object is later restored in place, as others may refer to it."""

    def __init__(self, original: Container[int], elsewhere: Container[int], package: str) -> None:
        """`package` is that of the callback's class."""
        self._package = package
        self.arrays: list[Array] = []
        self.mutable: dict[int, object] = {}
        self.others: list[object] = []  # what it could not encode
        self.variables: list[tf.Variable] = []
        self.needs: set[str] = set()  # what must exist already when this is decoded, in words
        self._original, self._elsewhere, self._within = original, elsewhere, set[int]()

    def __call__(self, value: object) -> Tree:
        if type(value) in _PLAIN:
            return value
        if id(value) in self._elsewhere or id(value) in self._within:
            return KEPT
        self._within.add(id(value))
        try:
            return self._fixed(value) or self._changing(value)
        finally:
            self._within.remove(id(value))

    def _all(self, items: Any) -> list[Tree]:
        return list(items) if set(map(type, items)).issubset(_PLAIN) else list(map(self, items))

    def _array(self, array: Array) -> Tree:
        if array.dtype.hasobject:
            return ["object", array.shape, self._all(array.ravel().tolist())]
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        dtype = (
            array.dtype.name if array.dtype.type.__module__ != "numpy" else np.lib.format.dtype_to_descr(array.dtype)
        )
        self.arrays += [data] * (data.size > _INLINE_BYTES)
        return [dtype, array.shape, crc32c(data.data) if data.size > _INLINE_BYTES else data.tobytes().hex()]

    def _fixed(self, value: object) -> Tree:
        if isinstance(value, np.generic):
            return ["scalar", self._array(np.asarray(value))]
        if isinstance(value, tf.Tensor) and hasattr(value, "numpy"):
            return ["tensor", value.dtype.name, self._array(private.host_view(value))]
        if isinstance(value, enum.Enum):
            return ["member", classes.name_of(type(value)), value.name]
        if isinstance(value, tuple) and (not hasattr(value, "_fields") or classes.is_named_tuple(type(value))):
            return ["tuple", classes.name_of(type(value)) if hasattr(value, "_fields") else None, self._all(value)]
        if isinstance(value, frozenset):
            return ["frozenset", sorted(self._all(value), key=json.dumps)]
        return next(
            ([tag, write(value)] for tag, (kind, write, _) in _AS_TEXT.items() if isinstance(value, kind)), None
        )

    def _changing(self, value: object) -> Tree:
        self.mutable[id(value)] = value
        in_place = id(value) in self._original
        if isinstance(value, np.ndarray):
            return ["array", in_place, self._array(value)]
        if isinstance(value, list):
            return ["list", in_place, self._all(value)]
        if isinstance(value, collections.deque):
            return ["deque", in_place, self._all(value), value.maxlen]
        if isinstance(value, set):
            return ["set", in_place, sorted(self._all(value), key=json.dumps)]
        if isinstance(value, dict):
            factory = getattr(getattr(value, "default_factory", None), "__name__", None)
            self.needs |= {"defaultdict with a factory of its own"} if factory not in (None, *_FACTORIES) else set()
            return ["dict", in_place, self._all(value), self._all(value.values()), type(value).__name__, factory]
        if isinstance(value, keras.Variable | tf.Variable) and isinstance(variable := resource_of(value), Variable):
            array = private.host_view(read_replica(variable.parts[0].replicas[0]))
            self.variables.append(value)
            return ["variable", isinstance(value, keras.Variable), self._array(array)]
        if isinstance(value, (*_WITH_VARIABLES, keras.random.SeedGenerator, tf.random.Generator)):
            if all(id(variable) in self._elsewhere for variable in _variables(value)):  # as in a view of the model
                return KEPT
            self.needs.add(f"{type(value).__name__} with {len(_variables(value))} variables")
            return ["variables", self._all(_variables(value))]
        if isinstance(value, np.random.Generator):
            return ["generator", in_place, self(value.bit_generator.state)]
        if isinstance(value, np.random.RandomState):
            return ["random_state", in_place, self(value.get_state(legacy=False))]
        if type(value) is random.Random:
            return ["random", in_place, self(value.getstate())]
        if parts := frames.taken_apart(value):
            return ["frame", in_place, self(parts)]
        if classes.is_record(type(value), self._package):
            return [
                "record",
                in_place,
                classes.name_of(type(value)),
                {name: self(one) for name, one in _fields(value).items()},
            ]
        self.others.append(value)
        return KEPT


@functools.cache
def _bit_generators() -> dict[str, type]:
    return {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}


class Decoder:
    """Decodes one value. `old` is what stands in its place now."""

    def __init__(self, data: bytes, package: str) -> None:
        self._data, self._package = io.BytesIO(data), package
        self._classes = functools.cache(classes.by_name)

    def _class(self, name: str, old: Any, is_allowed: Callable[[type], bool]) -> Any:
        kind = type(old) if classes.name_of(type(old)) == name else self._classes().get(name)
        if kind is None:
            raise LostError(f"the class {name.partition(':')[2]} does not exist yet")
        if not is_allowed(kind):
            raise LostError(f"the checkpoint names {name}, which is no plain class of the program's own")
        return kind

    def _array(self, dtype: Any, shape: list[int], content: Any) -> Any:
        if dtype == "object":
            return np.fromiter(self._all(content, ()), object, len(content)).reshape(shape)
        kind = np.dtype(dtype if isinstance(dtype, str) else list(map(tuple, dtype)))
        size = kind.itemsize * int(np.prod(shape))
        data = bytes.fromhex(content) if isinstance(content, str) else self._data.read(size)
        return np.frombuffer(data, kind).reshape(shape).copy() if size else np.zeros(shape, kind)

    def _all(self, trees: list[Tree], old: Any) -> list[object]:
        olds = list(old) if isinstance(old, list | tuple | collections.deque) else []
        return [self(tree, olds[place] if place < len(olds) else None) for place, tree in enumerate(trees)]

    def __call__(self, tree: Tree, old: Any = None, is_spare: bool = False) -> Any:
        """A spare object has just been made for the purpose, so it may be changed."""
        match tree:
            case ["kept"]:
                return old
            case ["scalar", array]:
                return self._array(*array)[()]
            case ["tensor", dtype, array]:
                return tf.constant(self._array(*array), dtype)
            case ["member", name, member]:
                return self._class(name, old, lambda kind: issubclass(kind, enum.Enum))[member]
            case ["tuple", name, items]:
                kind = self._class(name, old, classes.is_named_tuple) if name else tuple
                return tuple.__new__(kind, self._all(items, old))
            case ["frozenset", items]:
                return frozenset(self._all(items, ()))
            case ["variable", is_keras, array]:
                if not isinstance(old, keras.Variable | tf.Variable):
                    return (keras.Variable if is_keras else tf.Variable)(self._array(*array), trainable=False)
                old.assign(self._array(*array))
                return old
            case ["variables", items]:
                if old is None or len(_variables(old)) != len(items):
                    raise LostError("it has yet to be made or built. Do that in __init__ or on_train_begin")
                self._all(items, _variables(old))
                return old
            case [tag, text]:
                return _AS_TEXT[tag][2](text)
            case [tag, in_place, *rest]:
                return self._changing(tag, rest, old, old if in_place or is_spare else None)
        return tree

    def _changing(self, tag: str, rest: list[Tree], old: Any, target: Any) -> Any:
        def into(kind: type, make: Callable[[], Any]) -> Any:
            return target if isinstance(target, kind) else make()

        if tag == "array":
            array = self._array(*rest[0])
            fits = isinstance(target, np.ndarray) and (target.shape, target.dtype) == (array.shape, array.dtype)
            if fits and target.flags.writeable:
                target[...] = array
                return target
            return array
        if tag == "dict":
            keys, values, name, factory = rest
            return self._dict(into(dict, lambda: _empty_dict(name, factory, old)), keys, values, old)
        if tag == "frame":
            return frames.put_together(self(rest[0]), target)
        if tag == "record":
            return self._record(rest[0], rest[1], old, target)
        if tag in ("list", "deque", "set"):
            items = self._all(rest[0], old)
            kind = _FACTORIES[tag]
            container = into(kind, lambda: kind((), *rest[1:]))
            container.clear()
            (container.update if tag == "set" else container.extend)(items)
            return container
        state = self(rest[0])
        if tag == "generator":
            stream = into(np.random.Generator, lambda: np.random.Generator(_bit_generators()[state["bit_generator"]]()))
            stream.bit_generator.state = state
        elif tag == "random_state":
            (stream := into(np.random.RandomState, np.random.RandomState)).set_state(state)
        else:
            (stream := into(random.Random, random.Random)).setstate(state)
        return stream

    def _record(self, name: str, fields: dict[str, Tree], old: Any, target: Any) -> object:
        """It calls no method of the class, and no property."""
        kind = self._class(name, old, lambda kind: classes.is_record(kind, self._package))
        new = types.SimpleNamespace if kind is types.SimpleNamespace else functools.partial(object.__new__, kind)
        record, before = target if type(target) is kind else new(), _fields(old) if type(old) is kind else {}
        for field, tree in fields.items():
            if isinstance(slot := getattr(kind, field, None), types.MemberDescriptorType):
                slot.__set__(record, self(tree, before.get(field)))
            else:
                vars(record)[field] = self(tree, before.get(field))
        return record

    def _dict(self, result: Any, keys: list[Tree], values: list[Tree], old: Any) -> Any:
        before, factory = dict(old) if isinstance(old, dict) else {}, getattr(result, "default_factory", None)
        result.clear()
        for key, tree in zip(self._all(keys, ()), values, strict=True):
            is_spare = key not in before and factory is not None
            result[key] = self(tree, factory() if factory and is_spare else before.get(key), is_spare)
        return result


def _empty_dict(kind: str, factory: str | None, old: Any) -> Any:
    result = _DICTS.get(kind, dict)()
    if factory:
        result.default_factory = _FACTORIES.get(factory) or getattr(old, "default_factory", None)
        if result.default_factory is None:
            raise LostError("its defaultdict has a factory of its own. Make it in __init__ or on_train_begin")
    return result
