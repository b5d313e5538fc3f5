"""The private parts of Keras's training step, which `run.fit` calls or wraps."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.losses import loss as losses
from keras.src.models.functional import Functional
from keras.src.utils.python_utils import pythonify_logs

from shardpoint.adapters.patches import Function, Patch, Scope
from shardpoint.format.dtypes import Nest

mask_of, set_mask = get_keras_mask, set_keras_mask
plain_logs = pythonify_logs
masked_weights = losses.apply_mask
# Keras 3.15 traces its step for batches of any size, and so gives each the same weight in the mean of an output's loss.
KNOWS_BATCH_SIZE = not keras.__version__.startswith("3.15.")
_COUPLING = ("dice", "tversky", "circle")  # Keras's own losses that are no mean over the examples


def has_own(model: keras.Model, step: str) -> bool:
    return step in vars(model) or getattr(type(model), step) is not getattr(keras.Model, step)


def python_step(model: keras.Model, name: str) -> tuple[Callable[[Any], Any], bool]:
    """Gives a step without the tf.function round it, in which replicas could not meet; and whether there was one."""
    step = vars(model).get(name) or getattr(type(model), name)
    function = getattr(step, "python_function", step)
    return function if name in vars(model) else functools.partial(function, model), function is not step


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


def build_compiled(model: keras.Model, x: Nest, y: Nest, may_skip_call: bool) -> None:
    """Makes the variables of a compiled model, its loss, its metrics and its optimizer."""
    predicted = _zeros_for_outputs(model, x) if may_skip_call else None
    predicted = call(model, x, training=False) if predicted is None else predicted
    if model._compile_loss is not None and not model._compile_loss.built:
        with keras.StatelessScope():  # a call, since that first gives y the structure of the outputs
            model._compile_loss(y, predicted)
    if model._compile_metrics is not None and not model._compile_metrics.built:
        model._compile_metrics.build(y, predicted)
    if not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)


def asks_for_jit(model: keras.Model) -> bool:
    """Keras turns it off on several replicas."""
    return model._compile_config.config["jit_compile"] is True


def making_variables_eagerly() -> Scope:
    """Several replicas cannot make a variable inside a trace, as a layer or a metric does at its first call."""

    def make(stock: Function, *args: object) -> None:
        with tf.init_scope():
            stock(*args)

    return Patch.INITIALIZE.around(make)


def output_trackers(model: keras.Model) -> list[keras.Metric]:
    return list(model._compile_loss.metrics) if model._compile_loss else []


def compiled_metrics(model: keras.Model) -> list[keras.Metric]:
    return list(model._compile_metrics.metrics) if model._compile_metrics else []


def is_per_example(thing: object) -> bool:
    """Tells whether a loss or a metric is one of Keras's own, of which that is known."""
    inner = getattr(thing, "fn", None) or getattr(thing, "_fn", None)
    is_wrapper = type(thing).__name__ in ("LossFunctionWrapper", "MeanMetricWrapper")
    if inner is not None and is_wrapper:
        return is_per_example(inner)
    kind = thing if hasattr(thing, "__name__") else type(thing)
    return str(kind.__module__).startswith("keras.") and kind.__name__.lower() not in _COUPLING


def may_add_losses(model: keras.Model) -> bool:
    kinds = {kind for layer in model._flatten_layers() for kind in type(layer).__mro__}
    methods = (one for kind in kinds if not kind.__module__.startswith("keras.") for one in vars(kind).values())
    unwrapped = (getattr(method, "__wrapped__", method) for method in methods)
    return any("add_loss" in getattr(getattr(method, "__code__", None), "co_names", ()) for method in unwrapped)


@contextlib.contextmanager
def around_compiled_losses(model: keras.Model, call: Function) -> Iterator[None]:
    """Within the block, `call` takes each output's loss, and then that loss's arguments."""
    compiled, plain = model._compile_loss, tf.autograph.experimental.do_not_convert(call)
    with contextlib.ExitStack() as stack:

        def swap() -> None:
            entries = [entry._replace(loss=functools.partial(plain, entry.loss)) for entry in compiled._flat_losses]
            stack.enter_context(Patch.OUTPUT_LOSSES.wrapped(lambda _: entries, on=compiled))

        def build(stock: Function, *args: object) -> None:
            stock(*args)
            swap()

        if compiled and compiled.built:
            swap()
        elif compiled:
            stack.enter_context(Patch.LOSSES_BUILT.around(build, on=compiled))
        yield
