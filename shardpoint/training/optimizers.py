"""One update that is the same on any layout.

Keras sums gradients over replicas after it has clipped them and checked the loss scale. Here they are summed first,
and its own sum is bypassed.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from shardpoint.adapters import keras_optimizers, private, sparse
from shardpoint.errors import UsageError
from shardpoint.objects.collectives import all_sum
from shardpoint.objects.resources import shard_of

logger = logging.getLogger("shardpoint")

_WHOLE_TENSOR_RULES = (keras.optimizers.Lamb, keras.optimizers.Adafactor, keras.optimizers.Muon)


class _Phase:
    """Replicas run one at a time, and change over only at a collective."""

    differentiating = 0  # how many are where a gradient may be taken that `apply_summed` will get
    applying = 0


def is_minimizing() -> bool:
    return bool(_Phase.differentiating)


def is_applying() -> bool:
    """Whether a call of an optimizer's `apply` comes from here."""
    return bool(_Phase.applying)


@contextlib.contextmanager
def differentiating() -> Iterator[None]:
    _Phase.differentiating += 1
    try:
        yield
    finally:
        _Phase.differentiating -= 1


@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
def minimize(optimizer: Any, losses: Any, variables: Sequence[Any], tape: Any, weights: Any) -> None:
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
    if all(gradient is None for gradient in gradients):
        raise UsageError("the losses depend on none of the variables. Compute them inside the tape that you pass")
    if is_keras_3:
        apply_summed(optimizer, gradients, variables)
    else:
        _apply_tf_keras(optimizer, all_sum(gradients), variables)


def _aligned(weights: Any, losses: Any) -> Any:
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


def apply_summed(optimizer: Any, gradients: list[Any], variables: list[Any]) -> None:
    """In a replica: one update of a Keras 3 optimizer by the sum of all replicas' gradients."""
    context = tf.distribute.get_replica_context()
    gradients = all_sum(gradients)
    if not optimizer.built:
        optimizer.build(variables)
    rows = {}
    for position, (gradient, variable) in enumerate(zip(gradients, variables, strict=True)):
        if shard_of(variable) and gradient is not None:
            rows[position], gradients[position] = _by_row(gradient, variable)
    if private.needs_no_merge_call():
        _apply(lambda apply, gradients: apply(gradients), optimizer, variables, gradients, rows)
    else:  # so that all replicas are inside the bypass together, and no other code runs meanwhile

        def apply_on_all(strategy: Any, gradients: list[Any], rows: dict[int, Any]) -> None:
            rows = strategy.experimental_local_results(rows)[0]  # equal on all replicas
            _apply(
                lambda apply, g: strategy.extended.call_for_each_replica(apply, (g,)),
                optimizer,
                variables,
                gradients,
                rows,
            )

        context.merge_call(apply_on_all, args=(gradients, rows))


def _apply_tf_keras(optimizer: Any, gradients: list[Any], variables: list[Any]) -> None:
    if any(map(shard_of, variables)):
        raise UsageError("a ShardedEmbedding is trained by a Keras 3 optimizer")
    if hasattr(optimizer, "get_unscaled_gradients"):
        gradients = optimizer.get_unscaled_gradients(gradients)
    gradients = [sparse.merged(gradient) for gradient in gradients]  # as it would itself, in no fixed order
    optimizer.apply_gradients(list(zip(gradients, variables, strict=True)), experimental_aggregate_gradients=False)


def _by_row(gradient: Any, variable: Any) -> tuple[Any, Any]:
    """A table's gradient over all workers, as the distinct rows and a dense value for each.

    Clipping and the loss-scale check thus see what they would see of one whole table.
    """
    if not isinstance(gradient, tf.IndexedSlices):
        raise UsageError(
            f"{variable.path} holds only this worker's rows, so the loss may use it only by calling its layer"
        )
    merged = sparse.merged(gradient)
    return merged.indices, merged.values


def _apply(
    call: Callable[..., Any], optimizer: Any, variables: list[Any], gradients: list[Any], rows: dict[int, Any]
) -> None:
    ids = {id(variables[position]): row_ids for position, row_ids in rows.items()}

    def own_rows(gradients: list[Any], variables: list[Any]) -> list[Any]:
        return [_own_rows(g, v, ids[id(v)]) if id(v) in ids else g for g, v in zip(gradients, variables, strict=True)]

    wrapped = getattr(optimizer, "inner_optimizer", optimizer)
    has_replicas = tf.distribute.get_strategy().num_replicas_in_sync > 1
    with contextlib.ExitStack() as bypasses:
        for inner in getattr(wrapped, "optimizers", [wrapped]):
            clips_sums = inner.gradient_accumulation_steps and (inner.clipnorm or inner.global_clipnorm)
            has_table = not ids.keys().isdisjoint(map(id, keras_optimizers.trained_by(inner)))
            if has_table and (clips_sums or isinstance(inner, _WHOLE_TENSOR_RULES)):
                raise UsageError(
                    "a ShardedEmbedding cannot be trained by a rule that needs a norm of the whole table: Lamb, "
                    "Adafactor, Muon, or clipping by norm together with gradient accumulation"
                )
            bypasses.enter_context(keras_optimizers.taking_summed_gradients(inner, own_rows))
            if has_replicas:
                bypasses.enter_context(sparse.scattering_in_order(inner))
        if has_replicas:
            bypasses.enter_context(sparse.densifying_in_order())
        if has_replicas and wrapped is not optimizer:
            bypasses.enter_context(sparse.checking_every_row(optimizer))
        _Phase.applying += 1
        try:
            call(lambda gradients: optimizer.apply(gradients, variables), gradients)
        finally:
            _Phase.applying -= 1


def _own_rows(values: Any, variable: Any, ids: Any) -> Any:
    shard = shard_of(variable)
    assert shard is not None
    rows = shard.box
    local = ids - rows.start[0]
    mine = (local >= 0) & (local < rows.shape[0])
    return tf.IndexedSlices(
        tf.boolean_mask(values, mine), tf.boolean_mask(local, mine), tf.constant(list(variable.shape), ids.dtype)
    )
