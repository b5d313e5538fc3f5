"""The shapes that a step is traced for.

A graph with an open length rounds differently from one that knows it. So which graph a batch gets is state: it follows
from the batches before, and is saved with the run.
"""

import functools
import json
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import tensorflow as tf

from shardpoint.adapters import private
from shardpoint.format.dtypes import Nest
from shardpoint.objects.resources import Dispensable, Portable

T = TypeVar("T")
_Lengths = list[list[int | None]]  # the shape of each part of a batch

_REMEMBERED = 1000


class Shapes:
    """Chooses the spec to trace each batch for, and leaves a length open once two batches have differed in it."""

    def __init__(self, relaxes: bool) -> None:
        self._relaxes, self.chosen = relaxes, list[_Lengths]()
        self._on_trial: set[tuple[int, int]] | None = None  # axes that are known to work when they are open

    def try_out(self, chosen: list[_Lengths], known: list[_Lengths]) -> None:
        """Takes earlier choices, unless the next batch would then have an axis open that none of them or `known` has.

        The data has then changed, and the model may need to know that length.
        """
        self.chosen, self._on_trial = chosen, {axis for one in (*chosen, *known) for axis in _open_axes(one)}

    def choose(self, spec: Nest) -> Nest:
        if not self._relaxes:
            return spec
        parts = tf.nest.flatten(spec)
        given: _Lengths = [[] if one is None else one.shape.as_list() for one in parts]
        known, self._on_trial = self._on_trial, None
        if (
            known is not None
            and _open_axes(functools.reduce(_covering, self.chosen, given)) - _open_axes(given) - known
        ):
            self.chosen = []
        found = next((one for one in self.chosen if _covering(given, one) == one), None)
        if found is None:
            self.chosen.append(found := functools.reduce(_covering, self.chosen, given))
        return tf.nest.pack_sequence_as(spec, list(map(_with_shape, parts, found)))


class ByShapes(Generic[T]):
    """Remembers what was found for batches of some shapes, since choosing takes too long for every step."""

    def __init__(self) -> None:
        self.found: dict[Hashable, T] = {}

    def get(self, batch: Nest, find: Callable[[], T], also: Hashable = None) -> T:
        """Takes a batch or its spec. A sparse part counts with its own shape, which its components do not show."""
        key = also, *((_shape_of(one), one.dtype) for one in tf.nest.flatten(batch) if one is not None)
        if key not in self.found:
            if len(self.found) >= _REMEMBERED:
                self.found.clear()
            self.found[key] = find()
        return self.found[key]


def _shape_of(part: Nest) -> tuple[int | None, ...]:
    return private.shape_of(part) if isinstance(part, tf.Tensor) else tuple(part.shape)


def spec_of(part: Nest) -> tf.TypeSpec | None:
    return None if part is None else tf.type_spec_from_value(part)


def _open_axes(shapes: _Lengths) -> set[tuple[int, int]]:
    return {(part, axis) for part, shape in enumerate(shapes) for axis, length in enumerate(shape) if length is None}


def _covering(given: _Lengths, other: _Lengths) -> _Lengths:
    """Opens each length in which the other differs, unless that has other parts or ranks."""
    if list(map(len, given)) != list(map(len, other)):
        return given
    return [[a if a == b else None for a, b in zip(*pair, strict=True)] for pair in zip(given, other, strict=True)]


def _with_shape(spec: tf.TypeSpec | None, shape: list[int | None]) -> tf.TypeSpec | None:
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    return None if spec is None else type(spec)(shape, spec.dtype)


class SavedShapes(private.Trackable, Portable, Dispensable):  # type: ignore[misc]
    """Saves the choices for training and for validation. Training must have chosen for its data's first batch."""

    def __init__(self, training: Shapes, validation: Shapes) -> None:
        self._training, self._validation = training, validation

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        return {"chosen": tf.constant(json.dumps([self._training.chosen, self._validation.chosen]))}

    def _restore_from_tensors(self, tensors: dict[str, tf.Tensor]) -> None:
        """Data that has changed its shapes begins afresh, since its model may need to know them."""
        training, validation = json.loads(tensors["chosen"].numpy())
        if self._training.chosen[:1] in ([], training[:1]):
            self._training.chosen = training
            self._validation.try_out(validation, training)
