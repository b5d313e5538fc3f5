"""One update in which some gradients are this worker's boxes of the whole.

Keras's own code does the update. What it would get wrong on a box is replaced meanwhile: norms, the check for
overflow, and, for a sharded optimizer, writing to the weights.
"""

import keras
import tensorflow as tf

from shardpoint.adapters import keras_optimizers, private, sparse
from shardpoint.adapters.patches import Function, Patch, Scope, around_each
from shardpoint.adapters.private import Gradient
from shardpoint.errors import UsageError
from shardpoint.format.slices import Slice
from shardpoint.group.collectives import Keep, all_sum, local_sum
from shardpoint.group.post import NOBODY, Post
from shardpoint.objects.resources import Shard, shard_of
from shardpoint.updates.sharded_slots import Slots, assign_gathered, own


def _gathered(optimizer: keras.Optimizer, variable: keras.Variable) -> Shard | None:
    return Slots.current.gathered_shard(optimizer, variable) if Slots.current else None


def has_boxes(optimizer: keras.Optimizer) -> bool:
    return any(shard_of(one) or _gathered(optimizer, one) for one in keras_optimizers.trained_by(optimizer))


def reduced(
    optimizer: keras.Optimizer, gradients: list[Gradient], variables: list[keras.Variable], settle: Keep
) -> list[Gradient]:
    """Gives, in a replica, the gradient over all replicas, and of each only what this worker updates."""
    shards = [shard_of(variable) for variable in variables]
    gathered = {
        id(variable): _gathered(inner, variable)
        for inner in keras_optimizers.innermost(optimizer)
        for variable in keras_optimizers.trained_by(inner)
    }

    def own_part(number: int, total: Gradient) -> Gradient:
        variable, total = variables[number], settle(number, total)
        shard = gathered.get(id(variable))
        return _box_of(total, shard.box, shard.box.shape) if shard else total

    # The gradient of a box is complete in its worker, to which the program's own collectives have carried it back.
    local = [number for number, shard in enumerate(shards) if shard and not shard.is_table]
    own_sums = local_sum([_dense(gradients[number], variables[number]) for number in local])
    spread = {n: shard for n, shard in enumerate(shards) if shard and shard.is_table and shard.placement.workers > 1}
    sums = all_sum([None if n in local or n in spread else one for n, one in enumerate(gradients)], own_part)
    for number, shard in spread.items():
        if gradients[number] is not None:
            sums[number] = _own_rows(gradients[number], variables[number], shard)
    for number, gradient in zip(local, own_sums, strict=True):
        sums[number] = gradient
    return sums


def _dense(gradient: Gradient, variable: keras.Variable) -> tf.Tensor:
    """A box that this worker has not used has a gradient all the same, as it would within the whole."""
    return tf.zeros(variable.shape, variable.dtype) if gradient is None else tf.convert_to_tensor(gradient)


def _own_rows(gradient: Gradient, table: keras.Variable, shard: Shard) -> Gradient:
    """Sends each row to every replica of its owner. Repeats stay apart and in the batch's order, as Keras has them."""
    if not isinstance(gradient, tf.IndexedSlices):
        raise UsageError(
            f"{table.path} holds only this worker's rows, so the loss may use it only by calling its layer"
        )
    devices, each = len(tf.distribute.get_strategy().extended.worker_devices), table.shape[0]
    ids, values = tf.cast(gradient.indices, tf.int64), tf.ensure_shape(gradient.values, [None, *table.shape[1:]])
    receivers = tf.reshape((ids // each * devices)[:, None] + tf.range(devices, dtype=tf.int64), [-1])
    if devices > 1:
        ids, values = (tf.repeat(one, devices, axis=0) for one in (ids, values))
    post = Post(receivers)
    rows, values = post.send_ids(ids % each), post.send(values)
    rows, values = (tf.boolean_mask(one, rows != NOBODY) for one in (rows, values))
    return tf.IndexedSlices(values, rows, tf.constant(tuple(table.shape), tf.int64))


def _box_of(value: Gradient, box: Slice, dense_shape: tuple[int, ...]) -> Gradient:
    if not isinstance(value, tf.IndexedSlices):
        part = tf.slice(value, box.start, box.shape)
        return part if private.is_compiled() else tf.raw_ops.DeepCopy(x=part)  # a slice would keep all of it in memory
    rows = value.indices - box.start[0]
    is_mine = (rows >= 0) & (rows < box.shape[0])
    values = tf.slice(tf.boolean_mask(value.values, is_mine), (0, *box.start[1:]), (-1, *box.shape[1:]))
    return tf.IndexedSlices(values, tf.boolean_mask(rows, is_mine), tf.constant(dense_shape, rows.dtype))


def agreeing_on_overflow(optimizer: keras.Optimizer) -> Scope:
    """Makes LossScaleOptimizers agree, though each worker sees other gradients."""

    def check(stock: Function, gradients: list[Gradient]) -> tf.Tensor:
        return tf.equal(all_sum([tf.cast(~stock(gradients), tf.float32)])[0], 0)

    return Patch.CHECK_FINITE.around(check, on=optimizer)


class Update:
    def __init__(self, optimizer: keras.Optimizer) -> None:
        self._optimizer = optimizer
        trained = keras_optimizers.trained_by(optimizer)
        self._gathered = {self._key(one): shard for one in trained if (shard := _gathered(optimizer, one))}
        self._variables: list[keras.Variable] = []  # those that have gradients
        self._boxes: dict[int, tf.Tensor] = {}  # by the id of a replica's variable: the new value of its box
        if self._gathered and (whole := [v.path for v in optimizer.variables if v.ndim and not shard_of(v)]):
            raise UsageError(
                f"{type(optimizer).__name__} cannot be sharded, since it made {whole[0]} by its shape. Make slots with "
                "add_variable_from_reference or add_optimizer_variables"
            )

    def _key(self, variable: keras.Variable) -> object:
        return keras_optimizers.key_of(self._optimizer, variable)

    def installed(self) -> Scope:
        calls: dict[Patch, Function] = {Patch.BACKEND_APPLY: self._apply, Patch.CLIP: self._clip}
        if self._gathered:
            calls |= {Patch.UPDATE_ALL: self._update, Patch.UPDATE_ONE: self._update_one, Patch.AVERAGE: self._average}
        return around_each(calls, on=self._optimizer)

    def _apply(self, stock: Function, gradients: list[Gradient], variables: list[keras.Variable]) -> None:
        self._variables = list(variables)
        stock(gradients, variables)

    def _clip(self, stock: Function, gradients: list[Gradient]) -> list[Gradient]:
        """Where Keras makes a sparse gradient dense, this adds up its repeated rows, which has the same effect."""
        optimizer = self._optimizer
        if optimizer.clipnorm:
            norms = tf.unstack(tf.sqrt(self._squares(gradients)))
            factors = [optimizer.clipnorm / tf.maximum(norm, optimizer.clipnorm) for norm in norms]
        elif optimizer.global_clipnorm:
            limit, norm = optimizer.global_clipnorm, tf.sqrt(tf.reduce_sum(self._squares(gradients)))
            factors = [limit * tf.minimum(1 / norm, 1 / limit) + (norm - norm)] * len(gradients)  # NaN if infinite
            gradients = list(map(sparse.merged, gradients))
        else:
            return list(stock(gradients))
        return [tf.scalar_mul(tf.cast(f, g.dtype), g) for g, f in zip(gradients, factors, strict=True)]

    def _squares(self, gradients: list[Gradient]) -> tf.Tensor:
        """Gives the squared norm of each whole gradient. A box counts once, on any number of devices."""
        values = (one.values if isinstance(one, tf.IndexedSlices) else one for one in gradients)
        squares = tf.stack([tf.reduce_sum(tf.square(tf.cast(one, tf.float32))) for one in values])
        is_box = [bool(shard_of(one)) or self._key(one) in self._gathered for one in self._variables]
        devices = len(tf.distribute.get_strategy().extended.worker_devices)
        return tf.where(is_box, all_sum([squares])[0] / devices, squares)

    def _own_box(self, variable: keras.Variable) -> tf.Tensor:
        shard = self._gathered.get(self._key(variable))
        return tf.slice(variable.read_value(), *shard.box) if shard else variable

    def _update_one(
        self, stock: Function, gradient: Gradient, variable: keras.Variable, learning_rate: tf.Tensor
    ) -> None:
        if self._key(variable) not in self._gathered:
            stock(gradient, variable, learning_rate)
            return
        box = keras_optimizers.Box(self._key(variable), self._own_box(variable))
        stock(gradient, box, learning_rate)
        self._boxes[id(variable)] = box.value()

    def _update(
        self, stock: Function, gradients: list[Gradient], variables: list[keras.Variable], learning_rate: tf.Tensor
    ) -> None:
        stock(gradients, variables, learning_rate)
        gathered = [one for one in variables if self._key(one) in self._gathered]
        boxes = [self._boxes.pop(id(own(one))) for one in gathered]
        assign_gathered(gathered, boxes, [self._gathered[self._key(one)] for one in gathered])

    def _average(self, stock: Function, variables: list[keras.Variable]) -> None:
        stock([self._own_box(own(one)) for one in variables])
