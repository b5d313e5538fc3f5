"""From the data arguments of model.fit to a source for training and one for validation."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from shardpoint.data.examples import Examples
from shardpoint.data.kinds import is_ray_data, source_of, yields_batches
from shardpoint.data.source import Consumer, Source, Transform, each
from shardpoint.data.tables import by_position, is_a
from shardpoint.errors import UsageError
from shardpoint.fit.preprocessing import Preprocessor
from shardpoint.format.dtypes import Nest

_USUAL_BATCH = 32


@dataclass(frozen=True)
class Arguments:
    examples: Nest
    y: Nest
    epochs: int | None
    batch_size: int | None
    verbose: int | str
    callbacks: Any
    validation_split: float | None
    validation_data: Nest
    shuffle: bool | str
    class_weight: Mapping[Any, float] | None
    sample_weight: Nest
    initial_epoch: int
    steps_per_epoch: int | None
    validation_steps: int | None
    validation_batch_size: int | None
    validation_freq: Any
    map: Transform | None
    validation_map: Transform | None
    per_replica_statistics: bool

    def __post_init__(self) -> None:
        least = {"epochs": 0, "initial_epoch": 0, "steps_per_epoch": 1, "validation_steps": 1, "batch_size": 1}
        least |= {"validation_batch_size": 1} | ({} if self._lists_epochs else {"validation_freq": 1})
        for name, lowest in least.items():
            value = getattr(self, name)
            may_be_none = name not in ("initial_epoch", "validation_freq")
            if not ((value is None and may_be_none) or (isinstance(value, int | np.integer) and value >= lowest)):
                raise UsageError(f"{name} must be a whole number of at least {lowest}, not {value!r}")
        if not 0 <= (self.validation_split or 0) < 1:
            raise UsageError(f"validation_split must lie between 0 and 1, not {self.validation_split!r}")
        if self.class_weight is not None and self.sample_weight is not None:
            raise UsageError("give class_weight or sample_weight, not both")
        if self.examples is None:
            raise UsageError("run.fit needs examples, as its second argument or as x")

    @property
    def _lists_epochs(self) -> bool:
        return isinstance(self.validation_freq, list | tuple | set | range)

    def validates_after(self, epoch: int) -> bool:
        return epoch + 1 in self.validation_freq if self._lists_epochs else (epoch + 1) % self.validation_freq == 0


def sources(model: keras.Model, given: Arguments, consumer: Consumer) -> tuple[Source, Source | None]:
    validation, validation_map = given.validation_data, given.validation_map
    if yields_batches(given.examples) or is_ray_data(given.examples):
        for name in (
            "y",
            "sample_weight",
            *["validation_split"] * (validation is None and bool(given.validation_split)),
        ):
            if getattr(given, name) is not None:
                raise UsageError(f"{name} needs examples with an index, and a {type(given.examples).__name__} has none")
        training = given.examples
    else:
        training = _examples(given.examples, given.y, given.sample_weight, given.map)
        if given.validation_split and validation is None:
            training, validation = _split(training, given.validation_split)
    if given.map and validation is not None and not validation_map and not yields_batches(validation):
        raise UsageError(
            "run.fit has a map and no validation_map. If map prepares the examples, pass it as validation_map too. If "
            "it only augments them, pass validation_map=lambda example, seed: example"
        )

    def source(
        examples: Nest,
        size: int | None,
        steps: int | None,
        weights: Nest,
        transform: Transform | None,
        shuffle: bool | str,
    ) -> Source:
        is_indexed, has_rows = isinstance(examples, Examples), not yields_batches(examples)
        size = (
            (size or (math.ceil(examples.length / steps) if steps and is_indexed else _USUAL_BATCH))
            if has_rows
            else None
        )
        keeps_inputs = (examples.is_table if is_indexed else has_rows) and _takes_float64(model)
        reader = dataclasses.replace(consumer, prepare=_preparation(model, consumer, weights, has_rows, keeps_inputs))
        return source_of(examples, size, transform, shuffle, reader)

    if given.epochs is not None:
        _require_end(training, given.steps_per_epoch, "steps_per_epoch")
    shuffle = True if given.shuffle == "batch" else given.shuffle
    first = source(training, given.batch_size, given.steps_per_epoch, given.class_weight, given.map, shuffle)
    if validation is None:
        return first, None
    if not (isinstance(validation, Examples) or yields_batches(validation) or is_ray_data(validation)):
        is_list_of_parts = isinstance(validation, list) and given.y is not None and len(validation) in (2, 3)
        validation = _examples(tuple(validation) if is_list_of_parts else validation, None, None, validation_map)
    _require_end(validation, given.validation_steps, "validation_steps")
    size = given.validation_batch_size or given.batch_size
    return first, source(validation, size, given.validation_steps, None, validation_map, False)


def _require_end(examples: Nest, steps: int | None, name: str) -> None:
    is_endless = isinstance(examples, keras.utils.PyDataset) and examples.num_batches is None
    if not steps and (
        is_endless or (isinstance(examples, tf.data.Dataset) and examples.cardinality() == tf.data.INFINITE_CARDINALITY)
    ):
        raise UsageError(f"the data never ends, so run.fit needs {name}")


def _split(examples: Examples, share: float) -> tuple[Examples, Examples]:
    """The last ones are for validation, as in Keras."""
    at = math.floor(examples.length * (1.0 - share))
    if not 0 < at < examples.length:
        raise UsageError(f"validation_split={share} leaves one side of {examples.length} examples empty")
    return examples.part(0, at), examples.part(at, examples.length)


def _examples(x: Nest, y: Nest, weights: Nest, transform: Transform | None) -> Examples:
    """A list of arrays is several inputs to Keras, and may also be one column of examples. The lengths decide."""

    def packed(x: Nest, y: Nest, weights: Nest, as_inputs: bool) -> Nest:
        if y is None and isinstance(x, tuple):
            parts = x if weights is None else (*(*x, None)[:2], weights)
        elif y is None and weights is None:
            parts = (x,) if as_inputs and _is_inputs(x) else x
        else:
            parts = (x, y) if weights is None else (x, y, weights)
        return each(lambda part: _array(part, transform is None), _as_tuples(parts) if as_inputs else parts)

    prefers_inputs = not (transform and y is None)
    try:
        return Examples(packed(x, y, weights, prefers_inputs))
    except UsageError as error:
        try:
            return Examples(packed(x, y, weights, not prefers_inputs))
        except UsageError:
            raise error from None


def _is_inputs(part: Nest) -> bool:
    return isinstance(part, list) and bool(part) and all(len(getattr(one, "shape", ())) for one in part)


def _as_tuples(structure: Nest) -> Nest:
    return each(lambda part: tuple(part) if _is_inputs(part) else part, structure)


def _array(part: Nest, widens: bool) -> Nest:
    """Converts pandas objects as Keras does: a row is an example, and a column is a feature."""
    if is_a(part, "pandas", "Series") and widens:
        values = by_position(part)
        return values[:, None] if isinstance(values, np.ndarray) else values
    if not is_a(part, "pandas", "DataFrame"):
        return part
    columns = [by_position(series) for _, series in part.items()]
    for name, column in zip(part.columns, columns, strict=True):
        if isinstance(column, list) and None in column:
            raise UsageError(f"the column {name} has a null in row {column.index(None)}. Fill it in, or leave it out")
    try:
        return np.stack([one if isinstance(one, np.ndarray) else np.array(one, np.float32) for one in columns], axis=1)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"run.fit takes a DataFrame as one array of numbers: {error}. For named inputs, pass dict(frame)"
        ) from error


def _class_weights(labels: tf.Tensor, class_weight: Mapping[Any, float]) -> tf.Tensor:
    """Gives the weight of each label, which is a class or a one-hot vector. A class that is not listed has 1."""
    if labels.shape.rank > 1:
        labels = tf.argmax(labels, -1) if labels.shape[-1] > 1 else labels[..., 0]
    listed = {int(name): weight for name, weight in class_weight.items()}
    other = max(listed, default=0) + 1
    table = tf.constant([float(listed.get(name, 1)) for name in range(other + 1)], keras.config.floatx())
    classes = tf.cast(tf.round(labels) if labels.dtype.is_floating else labels, tf.int64)
    return tf.gather(table, tf.where((classes < 0) | (classes > other), tf.cast(other, tf.int64), classes))


def _takes_float64(model: keras.Model) -> bool:
    kinds = [one.dtype for one in getattr(model, "inputs", None) or ()]
    own = getattr(model, "input_dtype", model.compute_dtype)  # tf-keras has no other
    return "float64" in (*kinds, own) or not getattr(model, "autocast", True)


def _preparation(
    model: keras.Model, consumer: Consumer, class_weight: Any, casts: bool, keeps_inputs: bool
) -> Callable[[Nest, tuple[int, ...]], Nest]:
    """Keras casts the floats of arrays. Those of a table stay as they are for a model that asks for float64."""
    preprocess = getattr(model, "preprocess_samples", None)  # of keras-hub's models
    floatx, made = keras.config.floatx(), {} if consumer.made is None else consumer.made
    if preprocess:
        preprocess = made[Preprocessor] = made.get(Preprocessor) or Preprocessor(preprocess)

    def cast(part: tf.Tensor) -> tf.Tensor:
        return tf.cast(part, floatx) if part.dtype.is_floating else part

    def prepare(share: Nest, key: tuple[int, ...]) -> Nest:
        if casts and not keeps_inputs:
            share = each(cast, share)
        elif casts and isinstance(share, tuple):
            share = (share[0], *each(cast, share[1:]))
        if preprocess:
            share = preprocess(share, (consumer.seed, *key))
        if class_weight is not None:
            x, y, weights = keras.utils.unpack_x_y_sample_weight(share)
            if y is None or weights is not None or keras.tree.is_nested(y):
                raise UsageError("class_weight needs examples with one label each, and with no weights of their own")
            share = x, y, _class_weights(y, class_weight)
        return share

    return prepare
