"""Optimizers that hold a box of each slot: of a sharded variable, or of every weight after run.shard_optimizer."""

import contextlib
import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from shardpoint.adapters import keras_objects, keras_optimizers, private
from shardpoint.adapters.patches import Function, Patch, around_each
from shardpoint.errors import UsageError
from shardpoint.format.dtypes import Array
from shardpoint.group.collectives import gather_boxes, outside_scope
from shardpoint.group.workers import Group
from shardpoint.objects.resources import Shard, mark, shard_of, slots_placement

logger = logging.getLogger("shardpoint")

_BY_ELEMENT = {"SGD", "RMSprop", "Adam", "AdamW", "Adadelta", "Adagrad", "Adamax", "Nadam", "Ftrl", "Lion"}
_WHOLE_TENSOR_RULES = (keras.optimizers.Lamb, keras.optimizers.Adafactor, keras.optimizers.Muon)
_NO_CLIPPING = dict.fromkeys(["clipnorm", "global_clipnorm", "gradient_accumulation_steps"])


def shard_optimizer(optimizer: keras.Optimizer) -> None:
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise UsageError(f"run.shard_optimizer takes a Keras 3 optimizer, and not a {type(optimizer).__name__}")
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    if hasattr(inner, "optimizers"):
        raise UsageError("run.shard_optimizer cannot take a MultiOptimizer. Give it each optimizer in that instead")
    if keras_optimizers.is_sharded(inner):
        return
    if inner.built:
        raise UsageError(f"{inner.name} has made its slots. Call run.shard_optimizer before the optimizer is built")
    if any(kind.__name__ == "ScheduleFreeAdamW" for kind in type(inner).__mro__):
        raise UsageError("ScheduleFreeAdamW cannot be sharded, since it swaps whole weights with its slots")
    _require_rule_by_element(inner)
    keras_optimizers.set_sharded(inner)


def _require_rule_by_element(optimizer: keras.Optimizer, must_be_sure: bool = True) -> None:
    kind = type(optimizer)
    if kind.__module__.startswith("keras.") and kind.__name__ in _BY_ELEMENT:
        return
    try:
        is_fit = not isinstance(optimizer, _WHOLE_TENSOR_RULES) and _updates_parts_alike(optimizer)
    except Exception as error:
        problem = (
            f"it is not known whether {kind.__name__} can update a part of a tensor, as trying a copy of it failed"
        )
        if must_be_sure:
            raise UsageError(f"{problem}: {error!r}. Give it a get_config with all its arguments") from error
        logger.warning("%s", problem)
        return
    if not is_fit:
        raise UsageError(
            f"{kind.__name__} needs a whole tensor for an update, so it cannot be sharded or train a sharded variable. "
            "Adam, AdamW, SGD, RMSprop and other rules that go element by element can"
        )


def _updates_parts_alike(optimizer: keras.Optimizer) -> bool:
    """Tries copies of an optimizer of the user's own: on one tensor, and on its quarters."""
    first, *gradients = np.random.default_rng(0).normal(0, range(1, 7), (4, 4, 6)).astype(np.float32)

    def trained(parts: int) -> Array:
        def split(whole: Array) -> list[tf.Tensor]:
            return [tf.constant(one) for rows in np.split(whole, parts) for one in np.split(rows, parts, 1)]

        copy = type(optimizer).from_config({**optimizer.get_config(), **_NO_CLIPPING, "learning_rate": 0.1})
        variables = [keras.Variable(one, name="weight") for one in split(first)]
        for gradient in gradients:
            copy.apply(split(gradient), variables)
        return np.block([[one.numpy() for one in variables[row * parts :][:parts]] for row in range(parts)])

    with keras_objects.born_at_once():
        return bool(outside_scope(lambda: np.allclose(trained(1), trained(2), rtol=1e-5, atol=1e-6)))


class Slots:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._made = Counter[str]()  # slots, by the name of their weight's shard

    def gathered_shard(self, optimizer: keras.Optimizer, variable: keras.Variable) -> Shard | None:
        shape, workers = tuple(variable.shape), self._group.rank.layout.workers
        is_updated = not getattr(variable, "overwrite_with_gradient", False)
        if not (keras_optimizers.is_sharded(optimizer) and shape and workers > 1 and is_updated) or shard_of(variable):
            return None
        placement = slots_placement(shape, workers)
        return Shard(placement, placement.box(self._group.rank.number))

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        calls: dict[Patch, Function] = {
            Patch.BUILD: self._build,
            Patch.ADD_VARIABLE: self._add_variable,
            Patch.ADD_SLOT: self._add_slot,
            Patch.GRADIENT_SUM: self._sum_as_keras_does,
            Patch.OVERWRITE: self._overwrite,
            Patch.SAVE_SLOTS: self._save,
        }
        Slots.current = self
        try:
            with around_each(calls):
                yield
        finally:
            Slots.current = None

    current: "Slots | None" = None  # of the run in this process

    def _build(self, stock: Function, optimizer: keras.Optimizer, variables: keras.Variable) -> None:
        shards = [shard for variable in variables if (shard := shard_of(variable))]
        if shards and keras_optimizers.innermost(optimizer) == [optimizer]:
            _require_rule_by_element(optimizer, must_be_sure=not all(shard.is_table for shard in shards))
        stock(optimizer, variables)

    def _add_variable(
        self, stock: Function, optimizer: keras.Optimizer, *args: object, **kwargs: object
    ) -> keras.Variable:
        """Every worker gives a slot the same first value, so none needs worker 0's."""
        with tf.init_scope(), private.without_broadcast(keras_optimizers.strategy_of(optimizer)):
            return stock(optimizer, *args, **kwargs)

    def _add_slot(
        self,
        stock: Function,
        optimizer: keras.Optimizer,
        reference_variable: keras.Variable,
        *args: object,
        **kwargs: object,
    ) -> keras.Variable:
        with contextlib.ExitStack() as stack:
            if gathered := self.gathered_shard(optimizer, reference_variable):

                def of_box(add: Function, **given: object) -> keras.Variable:
                    return add(**{**given, "shape": gathered.box.shape})

                stack.enter_context(keras_objects.born_at_once())
                stack.enter_context(Patch.ADD_VARIABLE.around(of_box, on=optimizer))
            slot = stock(optimizer, reference_variable, *args, **kwargs)
        if (shard := gathered or shard_of(reference_variable)) and not keras_objects.is_unborn(slot):
            self._made[shard.name] += 1
            mark(slot, shard._replace(name=shard.name and f"slot {self._made[shard.name]} of {shard.name}"))
        return slot

    def _sum_as_keras_does(self, stock: Function, optimizer: keras.Optimizer, pairs: Any) -> object:
        pairs = list(pairs)
        if keras_optimizers.is_sharded(optimizer) or any(shard_of(variable) for _, variable in pairs):
            raise UsageError(
                f"{optimizer.name} is sharded or has a sharded variable, so only run.minimize or run.fit can apply it"
            )
        return stock(optimizer, pairs)

    def _overwrite(self, stock: Function, optimizer: keras.Optimizer, variables: list[keras.Variable]) -> None:
        """Gives the weights their moving average. Every worker must get here."""
        if not any(self.gathered_shard(optimizer, variable) for variable in variables):
            stock(optimizer, variables)
            return
        pairs = [
            pair for pair in zip(variables, keras_optimizers.averages(optimizer), strict=True) if pair[1] is not None
        ]

        def in_replica() -> None:
            values = [own(average).read_value() for _, average in pairs]
            shards = [self.gathered_shard(optimizer, variable) for variable, _ in pairs]
            assign_gathered([variable for variable, _ in pairs], values, shards)

        if tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context():
            in_replica()
        else:
            with (strategy := keras_optimizers.strategy_of(optimizer)).scope():
                strategy.extended.call_for_each_replica(in_replica)

    def _save(self, stock: Function, optimizer: keras.Optimizer, store: object) -> None:
        if keras_optimizers.is_sharded(optimizer) and self._group.rank.layout.workers > 1:
            logger.warning("a file that Keras writes has no state of a sharded optimizer. The run's checkpoints do")
        else:
            stock(optimizer, store)


def own(variable: keras.Variable) -> tf.Variable:
    return private.own_component(keras_objects.backend_variable(variable))


def assign_gathered(variables: list[keras.Variable], values: list[tf.Tensor], shards: list[Shard | None]) -> None:
    """Assigns in a replica. Where there is a shard, the value is this worker's box."""
    sharded = [(one, value, shard) for one, value, shard in zip(variables, values, shards, strict=True) if shard]
    gather_boxes(
        [value for _, value, _ in sharded],
        [shard.placement for _, _, shard in sharded],
        lambda number, whole: own(sharded[number][0]).assign(whole, read_value=False),
    )
    for variable, value, shard in zip(variables, values, shards, strict=True):
        if shard is None:
            own(variable).assign(value, read_value=False)
