"""The private parts of Keras's training step, which `run.fit` calls or wraps."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras.src.losses import loss as losses
from keras.src.models.functional import Functional
from keras.src.trainers.trainer import model_supports_jit
from keras.src.utils.python_utils import pythonify_logs
from tensorflow.python.autograph.core import ag_ctx

from shardpoint.adapters.patches import Function, Patch, Scope
from shardpoint.format.dtypes import Nest
from shardpoint.format.manifest import Mode

plain_logs = pythonify_logs
masked_weights = losses.apply_mask
# Keras 3.15 traces its step for batches of any size, and so gives each the same weight in the mean of an output's loss.
_KNOWS_BATCH_SIZE = not keras.__version__.startswith("3.15.")


def has_own(model: keras.Model, step: str) -> bool:
    return step in vars(model) or getattr(type(model), step) is not getattr(keras.Model, step)


def python_step(model: keras.Model, name: str) -> tuple[Callable[[Any], Any], bool]:
    """Gives a step without the tf.function round it, in which replicas could not meet; and whether there was one."""
    step = vars(model).get(name) or getattr(type(model), name)
    function = getattr(step, "python_function", step)
    return function if name in vars(model) else functools.partial(function, model), function is not step


def with_autograph(step: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Converts Python's branches and loops on tensors, as tf.function does."""
    if tf.executing_eagerly():
        return step
    enabled = ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)
    return tf.__internal__.autograph.tf_convert(step, enabled, user_requested=True)  # type: ignore[no-any-return]


def call(model: keras.Model, x: Nest, training: bool) -> Nest:
    return model(x, training=training) if model._call_has_training_arg else model(x)


def _zeros_for_outputs(model: keras.Model, x: Nest) -> Nest:
    """Gives zeros in the shape of a functional model's outputs, without running it, or None if that is unknown."""
    if not isinstance(model, Functional) or type(model).call is not Functional.call:
        return None
    parts, inputs = keras.tree.flatten(x), keras.tree.flatten(model.input)
    if len(parts) != len(inputs) or not all(isinstance(part, tf.Tensor) for part in parts):
        return None
    try:
        specs = model.compute_output_spec(
            keras.tree.map_structure(lambda t: keras.KerasTensor(t.shape, t.dtype.name), x)
        )
        return keras.tree.map_structure(lambda spec: tf.zeros(spec.shape, spec.dtype), specs)
    except Exception:  # running it either works, or says what is wrong
        return None


def build_compiled(model: keras.Model, x: Nest, y: Nest, training: bool = True) -> None:
    """Makes the variables of a compiled model, its loss and its metrics."""
    predicted = _zeros_for_outputs(model, x)
    predicted = call(model, x, training) if predicted is None else predicted
    if model._compile_loss is not None and not model._compile_loss.built:
        with keras.StatelessScope():  # a call, since that first gives y the structure of the outputs
            model._compile_loss(y, predicted)
    if model._compile_metrics is not None and not model._compile_metrics.built:
        model._compile_metrics.build(y, predicted)


def build_metrics(model: keras.Model, batch: Nest) -> None:
    """A model whose step does not call it may be unable to."""
    if model._compile_metrics is not None and not model._compile_metrics.built:
        with contextlib.suppress(RuntimeError):
            model._symbolic_build(data_batch=batch)


def asks_for_jit(model: keras.Model) -> bool:
    """Keras turns it off on several replicas."""
    return (
        isinstance(model, keras.Model)
        and model._compile_config.config["jit_compile"] is True
        and bool(model_supports_jit(model))
    )


def making_variables_eagerly() -> Scope:
    """Several replicas cannot make a variable inside a trace, as a layer or a metric does at its first call."""

    def make(stock: Function, *args: object) -> None:
        with tf.init_scope():
            stock(*args)

    return Patch.INITIALIZE.around(make)


def output_trackers(model: keras.Model) -> list[keras.Metric]:
    return list(loss.metrics) if (loss := getattr(model, "_compile_loss", None)) else []


def weight_in_mean(model: keras.Model, mean: keras.Metric, weight: tf.Tensor) -> tf.Tensor:
    """Gives the weight that model.fit would have given a batch in a mean."""
    return weight if _KNOWS_BATCH_SIZE or not any(mean is one for one in output_trackers(model)) else None


def all_metrics(model: keras.Model) -> list[keras.Metric]:
    """Those that were given to `compile` are among the model's own only once it has run."""
    compiled = model._compile_metrics if isinstance(model, keras.Model) and model.compiled else None
    given = [compiled._user_metrics, compiled._user_weighted_metrics] if compiled else []
    found = [*model.metrics, *keras.tree.flatten(given)]
    for metric in found:  # the list grows as it is walked
        found += getattr(metric, "metrics", ())
    return [metric for metric in found if isinstance(metric, keras.Metric)]


def direction(metric: keras.Metric) -> Mode | None:
    way = getattr(metric, "_direction", None)
    return "max" if way == "up" else "min" if way == "down" else None
