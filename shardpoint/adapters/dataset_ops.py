"""The private interfaces for making a stage of a tf.data pipeline again, with other arguments."""

import contextlib
import random
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import tensorflow as tf
from tensorflow.python.data.ops import dataset_ops
from tensorflow.python.eager import context
from tensorflow.python.framework import op_def_registry
from tensorflow.python.ops import gen_dataset_ops

from shardpoint.adapters.patches import Function

Arguments = dict[str, Any]  # of an op, by name: its inputs and its attributes
Traced: TypeAlias = tf.types.experimental.ConcreteFunction

_SHUFFLED = 21  # numbers, which have more than 2**64 orders
_given_seeds = weakref.WeakKeyDictionary[tf.Graph, dict[int, int]]()  # by the number of ops before each


def handle_of(dataset: tf.data.Dataset) -> tf.Tensor:
    return dataset._variant_tensor


def with_handle(dataset: tf.data.Dataset, handle: tf.Tensor) -> tf.data.Dataset:
    """Gives a dataset with the same kind of elements. The first must outlive it, as it owns the Python functions."""
    return dataset if handle is handle_of(dataset) else dataset_ops._VariantDataset(handle, dataset.element_spec)


def arguments_of(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> Arguments:
    """Gives what `tf.raw_ops` needs to make an op like this one on other inputs. A function stands as its name."""
    definition, left, found = op.op_def, iter(inputs), Arguments()
    inferred = {name for one in definition.input_arg for name in (one.type_attr, one.number_attr, one.type_list_attr)}
    for one in definition.input_arg:
        if one.number_attr or one.type_list_attr:
            count = op.get_attr(one.number_attr) if one.number_attr else len(op.get_attr(one.type_list_attr))
            found[one.name] = [next(left) for _ in range(count)]
        else:
            found[one.name] = next(left)
    return found | {one.name: op.get_attr(one.name) for one in definition.attr if one.name not in inferred}


def has_state(op_type: str) -> bool:
    definition = op_def_registry.get(op_type)
    return definition is not None and bool(definition.is_stateful)


def traced(function: Callable[..., object], specs: Sequence[tf.TensorSpec]) -> Traced:
    """Traces a function as tf.data does those of its stages."""
    marked = tf.function(function, autograph=False, experimental_attributes={"_tf_data_function": True})
    return marked.get_concrete_function(*specs)


def random_pairs(seed: object, seed2: object) -> tf.Tensor:
    """Gives an endless dataset of two numbers each. Every iterator that is made of it gets other ones.

    They follow from the order of a small shuffle. `Dataset.random` with `rerandomize_each_iteration` would be simpler,
    but its iterator's state does not say what numbers the later iterators get.
    """

    def pairs(order: tf.Tensor) -> tf.Tensor:
        words = tf.bitcast(tf.fingerprint(order[None])[0], tf.int64)
        stream = tf.raw_ops.RandomDataset(seed=words, seed2=1, **_numbers([]))
        return tf.raw_ops.BatchDatasetV2(input_dataset=stream, batch_size=2, drop_remainder=True, **_numbers([2]))

    shuffled = tf.raw_ops.ShuffleDatasetV3(
        input_dataset=tf.raw_ops.RangeDataset(start=0, stop=_SHUFFLED, step=1, **_numbers([])),
        buffer_size=_SHUFFLED,
        seed=seed,
        seed2=seed2,
        seed_generator=gen_dataset_ops.dummy_seed_generator(),
        **_numbers([]),
    )
    orders = tf.raw_ops.BatchDatasetV2(
        input_dataset=shuffled, batch_size=_SHUFFLED, drop_remainder=True, **_numbers([_SHUFFLED])
    )
    function = traced(pairs, [tf.TensorSpec([_SHUFFLED], tf.int64)])
    endless = tf.raw_ops.FlatMapDataset(input_dataset=orders, other_arguments=[], f=function, **_numbers([2]))
    return tf.raw_ops.AssertCardinalityDataset(
        input_dataset=endless, cardinality=tf.data.INFINITE_CARDINALITY, **_numbers([2])
    )


def _numbers(shape: list[int]) -> Arguments:
    return {"output_types": [tf.int64], "output_shapes": [shape]}


def seeds_in(state: tf.Tensor) -> int:
    """Counts the stages for which an iterator's state says what seeds their next iterators get.

    A stage that was read to its end, as by a prefetch, is missing from the state.
    """
    return int(state.numpy().count(b"epoch_num_random_samples"))


def note_given_seed(stock: Function, op_seed: int | None) -> object:
    """Takes the calls of TensorFlow's `get_seed`, each of which is followed by the op that gets the seed."""
    if op_seed is not None and not tf.executing_eagerly():
        graph = tf.compat.v1.get_default_graph()
        _given_seeds.setdefault(graph, {})[graph.num_operations()] = op_seed
    return stock(op_seed)


def given_seeds(graph: tf.Graph, random_ops: Sequence[tf.Operation]) -> dict[str, int]:
    """Gives, by the name of an op, the seed that the program passed for it."""
    noted = _given_seeds.get(graph, {}).items()
    places = {op.name: place for place, op in enumerate(graph.get_operations())}
    following = ((next((op for op in random_ops if places[op.name] >= first), None), seed) for first, seed in noted)
    return {op.name: int(seed) for op, seed in following if op is not None}


def global_seed() -> int | None:
    return context.global_seed()  # type: ignore[no-any-return]


def seed_state() -> Any:
    """Gives all that decides the seeds of the next random ops, as JSON can hold it."""
    own = context.context()
    return [own._seed, own._rng.getstate()[1] if own._seed is not None else None]


@contextlib.contextmanager
def with_seed_state(state: Any) -> Iterator[None]:
    own, stream = context.context(), random.Random()
    before = own._seed, getattr(own, "_rng", None)
    if state[1]:
        stream.setstate((stream.VERSION, tuple(state[1]), None))
    own._seed, own._rng = state[0], stream
    try:
        yield
    finally:
        own._seed, own._rng = before
