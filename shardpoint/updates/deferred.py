"""The updates of a step that is traced for the whole batch.

Where it can be, an update is left out of that trace, and made by the replicas from their terms of the gradient.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from shardpoint.adapters import keras_optimizers, sparse
from shardpoint.adapters.patches import Function, Patch
from shardpoint.adapters.private import Gradient
from shardpoint.errors import UsageError
from shardpoint.objects.resources import shard_of
from shardpoint.split.layouts import PARTIAL, WHOLE, Layout, Split
from shardpoint.split.replica import as_partial, rows_of
from shardpoint.split.tracing import Alone, Deferred
from shardpoint.updates import optimizers, rows


@contextlib.contextmanager
def updating(alone: Alone, known: Sequence[keras.Optimizer], is_plain: bool) -> Iterator[None]:
    """With `is_plain` there is one replica, and the trace is run as it is."""

    def summed(_: Function, optimizer: keras.Optimizer, pairs: Any) -> list[object]:
        if not any(optimizer is one for one in known):
            optimizers.refuse_untracked(optimizer)
        return list(pairs)

    def build(stock: Function, *args: object, **kwargs: object) -> object:
        return alone.apart(lambda: stock(*args, **kwargs)) if Alone.current else stock(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        stack.enter_context(optimizers.differentiating())
        stack.enter_context(Patch.GRADIENT_SUM.around(summed))
        for optimizer in (one for one in known if not isinstance(one, keras.Optimizer)):
            stack.enter_context(
                Patch.TF_KERAS_APPLY.around(functools.partial(_apply_tf_keras, optimizer), on=optimizer)
            )
        for optimizer in (one for one in known if isinstance(one, keras.Optimizer)):
            stack.enter_context(Patch.BUILD.around(build, on=optimizer))
            stack.enter_context(Patch.APPLY.around(functools.partial(_apply, optimizer, is_plain), on=optimizer))
        yield


def _apply(
    optimizer: keras.Optimizer,
    is_plain: bool,
    stock: Function,
    grads: Sequence[Gradient],
    trainable_variables: Any = None,
) -> None:
    alone = Alone.current
    if alone and len(grads) and not optimizer.built and trainable_variables is not None:
        optimizer.build(list(trainable_variables))
    if not alone or not len(grads) or not optimizer.built:
        stock(grads, trainable_variables)
        return
    variables = keras_optimizers.trained_by(optimizer) if trainable_variables is None else list(trainable_variables)
    if alone.can_defer and not is_plain and any(gradient is not None for gradient in grads):
        _defer(alone, optimizer, list(grads), variables)
        return
    if any(map(keras_optimizers.is_sharded, keras_optimizers.innermost(optimizer))) or any(map(shard_of, variables)):
        raise UsageError(
            f"{optimizer.name} updates something sharded, for which the workers must meet. They cannot inside a "
            "tf.cond, a tf.while_loop or a nested tf.function, so call it in the step itself"
        )
    with contextlib.ExitStack() as stack:
        stack.enter_context(Patch.OPTIMIZER_STRATEGY.wrapped(lambda _: tf.distribute.get_strategy(), on=optimizer))
        for inner in keras_optimizers.innermost(optimizer):
            stack.enter_context(rows.touching_rows(inner))
        if not is_plain:
            stack.enter_context(sparse.densifying_in_order())
            stack.enter_context(sparse.scattering_in_order(optimizer))
        stock(grads, trainable_variables)


def _apply_tf_keras(optimizer: Any, stock: Function, grads_and_vars: Any, *args: object, **kwargs: object) -> object:
    alone, pairs = Alone.current, list(grads_and_vars)
    if not alone or all(gradient is None for gradient, _ in pairs):
        return stock(pairs, *args, **kwargs)
    gradients, variables = map(list, zip(*pairs, strict=True))
    alone.apart(lambda: keras_optimizers.build_tf_keras(optimizer, variables))
    if alone.can_defer:
        _defer(alone, optimizer, gradients, variables)
        return optimizer.iterations
    (inner,) = keras_optimizers.innermost(optimizer)
    sparse.merge_in_order(inner)
    with Patch.OPTIMIZER_STRATEGY.wrapped(lambda _: tf.distribute.get_strategy(), on=inner):
        return stock(pairs, *args, **kwargs)


def _defer(
    alone: Alone, optimizer: keras.Optimizer, gradients: list[Gradient], variables: list[keras.Variable]
) -> None:
    tensors: list[tf.Tensor] = []
    places: list[range] = []
    for gradient in gradients:
        if isinstance(gradient, tf.IndexedSlices):
            parts = [gradient.values, gradient.indices, *[gradient.dense_shape] * (gradient.dense_shape is not None)]
        else:
            parts = [] if gradient is None else [tf.convert_to_tensor(gradient)]
        places.append(range(len(tensors), len(tensors) + len(parts)))
        tensors += parts

    def layouts(given: list[Layout]) -> tuple[list[Layout], list[Layout]]:
        wanted: list[Layout] = [WHOLE] * len(given)
        for first, *others in filter(None, places):
            layout = given[first]
            if others and isinstance(layout, Split) and not layout.axis:
                wanted[first] = wanted[others[0]] = layout
            elif not others and layout is PARTIAL:
                wanted[first] = PARTIAL
        return wanted, []

    def update(own: list[tf.Tensor], taken: list[Layout]) -> list[tf.Tensor]:
        terms = [_term([own[place] for place in one], taken[one[0]]) if one else None for one in places]
        apply = optimizers.apply_summed if isinstance(optimizer, keras.Optimizer) else optimizers.apply_tf_keras
        apply(optimizer, terms, variables)
        return []

    alone.defer(Deferred(layouts, update), tensors)


def _term(parts: list[tf.Tensor], layout: Layout) -> Gradient:
    """Gives this replica's term of a gradient. One that all have whole is summed too, so that all get the same bits."""
    if len(parts) == 1:
        return as_partial(parts[0]) if layout is WHOLE else parts[0]
    values, indices, *shape = parts
    if layout is WHOLE:
        own = rows_of(tf.size(indices) if indices.shape[0] is None else indices.shape[0])
        values, indices = (part[own.start : own.start + own.own] for part in (values, indices))
    return tf.IndexedSlices(values, indices, *shape)
