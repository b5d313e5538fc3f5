"""One update that is the same on any layout.

Keras sums gradients over replicas after it has clipped them and checked the loss scale. Here they are summed first,
and its own sum is bypassed.
"""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from shardpoint.adapters import keras_optimizers, private, sparse, tpu
from shardpoint.adapters.private import Gradient
from shardpoint.errors import UsageError
from shardpoint.group.collectives import Keep, all_sum, as_it_is
from shardpoint.objects.resources import shard_of
from shardpoint.updates import rows, sharded_update
from shardpoint.updates.branches import UNREACHED, Branches

logger = logging.getLogger("shardpoint")


class _Phase:
    """Replicas run one at a time, and change over only at a collective."""

    differentiating = 0  # how many are where a gradient may be taken that `apply_summed` will get
    applying = 0


def is_minimizing() -> bool:
    return bool(_Phase.differentiating)


def is_applying() -> bool:
    return bool(_Phase.applying)


@contextlib.contextmanager
def differentiating() -> Iterator[None]:
    _Phase.differentiating += 1
    try:
        yield
    finally:
        _Phase.differentiating -= 1


@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
def minimize(
    branches: Branches,
    optimizer: keras.Optimizer,
    losses: tf.Tensor,
    variables: Sequence[keras.Variable],
    tape: tf.GradientTape,
    weights: tf.Tensor,
) -> None:
    context = tf.distribute.get_replica_context()
    if context is None or not tf.distribute.has_strategy():
        raise UsageError("call run.minimize inside the function that you give to run.strategy.run")
    variables = list(variables)
    is_keras_3 = isinstance(optimizer, keras.optimizers.Optimizer)
    weights = _aligned(tf.cast(1.0 if weights is None else weights, tf.float32), losses)
    shares = tf.math.divide_no_nan(weights, all_sum([tf.reduce_sum(weights)])[0])
    scale = optimizer.scale_loss if is_keras_3 else getattr(optimizer, "get_scaled_loss", tf.identity)
    with differentiating():
        gradients = tape.gradient(losses, variables, output_gradients=tf.cast(scale(shares), losses.dtype))
    if private.is_compiled():  # XLA cannot gather rows from the replicas, and one replica must give what several give
        gradients = [None if one is None else tf.convert_to_tensor(one) for one in gradients]
    apply = apply_summed if is_keras_3 else functools.partial(apply_tf_keras, is_scaled=True)
    if context.num_replicas_in_sync > 1 and not tpu.is_tpu(context.strategy):  # all cores of a TPU run one trace
        terms = branches.terms(optimizer, gradients, variables)
        with branches.holding(optimizer, terms):
            apply(optimizer, terms.gradients, terms.variables, terms.settled)
    elif all(gradient is None for gradient in gradients):
        raise UsageError(UNREACHED)
    else:
        apply(optimizer, gradients, variables)


def refuse_untracked(optimizer: keras.Optimizer) -> None:
    raise UsageError(
        f"the step uses the optimizer {optimizer.name}, which would not be saved. Make it an attribute of the model, "
        "or pass it to run.track"
    )


def _aligned(weights: tf.Tensor, losses: tf.Tensor) -> tf.Tensor:
    """Weights with fewer axes are of the examples, as in Keras. Only if they cannot be are they of the last axes."""
    own, wanted = weights.shape, losses.shape
    if own.rank and wanted.rank and own.rank < wanted.rank:
        leading = [(a, b) for a, b in zip(own, wanted, strict=False) if a != 1]
        trailing = list(zip(own[::-1], wanted[::-1], strict=False))
        fits_trailing = all(a is not None and a in (1, b) for a, b in trailing)
        if all(a == b for a, b in leading) or not fits_trailing:
            if fits_trailing and leading:
                logger.warning(
                    "run.minimize takes weights of shape %s for losses of shape %s as those of the examples. To say "
                    "which axis is meant, pass weights[:, None] or weights[None]", own, wanted,
                )  # fmt: skip
            weights = weights[(..., *[None] * (wanted.rank - own.rank))]
    return tf.broadcast_to(weights, tf.shape(losses))


def apply_summed(
    optimizer: keras.Optimizer, gradients: list[Gradient], variables: list[keras.Variable], settle: Keep = as_it_is
) -> None:
    """Makes, in a replica, one update of a Keras 3 optimizer by the sum of all replicas' gradients."""
    if not optimizer.built:
        optimizer.build(variables)
    gradients = sharded_update.reduced(optimizer, gradients, variables, settle)

    def apply(call: Callable[..., Any], gradients: list[Gradient]) -> None:
        with _bypasses(optimizer):
            call(lambda gradients: optimizer.apply(gradients, variables), (gradients,))

    # No other code runs inside the bypasses: all replicas are there together, or without merge_call one at a time.
    keras_optimizers.across_replicas(apply, gradients)


@contextlib.contextmanager
def _bypasses(optimizer: keras.Optimizer) -> Iterator[None]:
    inners, has_replicas = keras_optimizers.innermost(optimizer), tf.distribute.get_strategy().num_replicas_in_sync > 1
    with_boxes = [inner for inner in inners if sharded_update.has_boxes(inner)]
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        enter(private.assigning_own_values())
        for inner in inners:
            enter(keras_optimizers.taking_summed_gradients(inner))
            enter(rows.touching_rows(inner))
        for inner in with_boxes:
            enter(sharded_update.Update(inner).installed())
        for inner in inners if has_replicas else ():
            enter(sparse.scattering_in_order(inner))
        if has_replicas:
            enter(sparse.densifying_in_order())
        if hasattr(optimizer, "check_finite") and (has_replicas or with_boxes):
            enter(sparse.checking_every_row(optimizer))
            if with_boxes:
                enter(sharded_update.agreeing_on_overflow(optimizer))
        _Phase.applying += 1
        try:
            yield
        finally:
            _Phase.applying -= 1


def apply_tf_keras(
    optimizer: keras.Optimizer,
    gradients: list[Gradient],
    variables: list[keras.Variable],
    settle: Keep = as_it_is,
    is_scaled: bool = False,
) -> None:
    if any(map(shard_of, variables)):
        raise UsageError("a sharded variable is trained by a Keras 3 optimizer")
    gradients = all_sum(gradients, settle)
    if is_scaled and hasattr(optimizer, "get_unscaled_gradients"):
        gradients = optimizer.get_unscaled_gradients(gradients)
    sparse.merge_in_order(getattr(optimizer, "inner_optimizer", optimizer))
    with private.assigning_own_values() if private.needs_no_merge_call() else contextlib.nullcontext():
        optimizer.apply_gradients(list(zip(gradients, variables, strict=True)), experimental_aggregate_gradients=False)
