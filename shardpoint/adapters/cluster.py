"""Making a MultiWorkerMirroredStrategy without peers, and giving it one group of peers after another.

A process keeps its variables, its port and its task number. Each group gets a new executor of collectives.
"""

import contextlib
import functools
import json
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.distribute.cross_device_utils import INSTANCE_KEY_START_NUMBER
from tensorflow.python.eager import context

from shardpoint.adapters import graphs
from shardpoint.adapters.patches import Function, Patch
from shardpoint.format.dtypes import Array

_NOWHERE = "127.0.0.1:1"  # the address of a task that is never called
_KEY_RANGES, _KEY_SPACING = 128, 1 << 23  # The keys are int32, so half of them remain for an attempt to count up.

_SIDE_GROUPS = 1 << 24  # the first key of groups that are not the strategy's
_SIDE_SECONDS = 6 * 3600.0  # after which their collectives fail

_placed = weakref.WeakSet[Any]()  # the strategies of a run's workers
_traced = weakref.WeakSet[Any]()  # every tf.function that has a trace


def task_number(seat: int) -> int:
    """TensorFlow orders a ring by its tasks' names as text. These numbers have the order of the seats as text too."""
    return int(f"{len(str(seat))}{seat}")


@contextlib.contextmanager
def alone(seat: int, address: str) -> Iterator[None]:
    """A strategy that is made within the block starts its server, and neither waits for peers nor watches them."""
    task = task_number(seat)
    cluster = {"worker": [*[_NOWHERE] * task, address]}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": task}})
    with (
        Patch.COORDINATION.around(lambda *args, **kwargs: None, on=context.context()),
        Patch.HEALTH.wrapped(lambda _: False),
    ):
        yield
    del os.environ["TF_CONFIG"]


def take_place(strategy: tf.distribute.Strategy, rank: int, workers: int) -> None:
    """Has all that is traced from now on be for this rank among so many workers."""
    _placed.add(extended := strategy.extended)
    extended._num_workers, extended._id_in_cluster, extended._is_chief = workers, rank, not rank
    for group in (extended._cross_device_ops, extended._host_cross_device_ops):
        for holder in (group, *group._launchers):
            holder._group_size = workers * len(group._launchers)


def connect(strategy: tf.distribute.Strategy, addresses: Mapping[int, str], attempt: int) -> None:
    """Takes each member's address by its seat. No op may be running, or call a peer that has not done this."""
    current = context.context()
    server = current._collective_ops_server_def
    tasks = server.cluster.job[0].tasks
    tasks.clear()
    tasks.update({task_number(seat): address for seat, address in addresses.items()})
    server.default_session_config.experimental.collective_group_leader = f"/job:worker/replica:0/task:{min(tasks)}"
    current.clear_kernel_cache()  # whose kernels hold the old executor
    current.enable_collective_ops(server)
    keys, first = strategy.extended._collective_keys, attempt % _KEY_RANGES * _KEY_SPACING
    for by_device in keys._instance_key_table.values():
        by_device.update(dict.fromkeys(by_device, INSTANCE_KEY_START_NUMBER))
    stock = functools.partial(type(keys).get_instance_key, keys)
    Patch.KEY.keep(lambda _: lambda group, device: first + stock(group, device), on=keys)


def is_of_a_run(strategy: tf.distribute.Strategy) -> bool:
    return strategy.extended in _placed


def place_in(strategy: tf.distribute.Strategy) -> tuple[int, int]:
    """Gives this worker's rank, which is 0 for the chief, and the number of workers."""
    return strategy.extended._id_in_cluster, strategy.extended._num_workers


def sum_on_hosts(strategy: tf.distribute.Strategy, words: Array, group: int, instance: int) -> Array:
    """Sums over the workers in a group apart from the strategy's, so any one thread may use it beside the training.

    An instance always has the same shape.
    """
    with tf.init_scope(), tf.device(f"{strategy.extended._worker_device}/device:CPU:0"):
        total = tf.raw_ops.CollectiveReduceV2(
            input=words, group_size=place_in(strategy)[1], group_key=_SIDE_GROUPS + group, instance_key=instance,
            ordering_token=[], merge_op="Add", final_op="Id", communication_hint="ring", timeout_seconds=_SIDE_SECONDS,
        )  # fmt: skip
    return np.asarray(total)


def abort() -> None:
    """Fails each collective that runs, and each that follows before the next `connect`. Any thread may call it."""
    context.context().abort_collective_ops(tf.errors.UNAVAILABLE, "the group of workers has ended")


@contextlib.contextmanager
def before_each_collective(strategy: tf.distribute.Strategy, call: Callable[[], None]) -> Iterator[None]:
    """That includes those of a traced function, which draws their keys when it is called."""

    def wrap(stock: Function) -> object:
        def next_key() -> object:
            if tf.executing_eagerly():
                call()
            return stock()

        return next_key

    groups = (getattr(strategy.extended, name, None) for name in ("_cross_device_ops", "_host_cross_device_ops"))
    with contextlib.ExitStack() as stack:
        for launcher in (one for group in groups for one in getattr(group, "_launchers", ())):
            stack.enter_context(Patch.COLLECTIVE.wrapped(wrap, on=launcher))
        yield


def noting_traces() -> contextlib.AbstractContextManager[None]:
    def wrap(stock: Function) -> object:
        def initialize(function: object, *args: object, **kwargs: object) -> object:
            _traced.add(function)
            return stock(function, *args, **kwargs)

        return initialize

    return Patch.FIRST_TRACE.wrapped(wrap)


def forget_traces(all_of_them: bool) -> None:
    """Has tf.functions trace again, as in a new process. They keep the variables that they have made.

    Otherwise it spares those with no variable, collective or random op, such as a tokenizer's.
    """
    for function in list(_traced):
        found = (trace.graph for trace in function._function_cache.values())
        if all_of_them or any(
            one._weak_variables or one.deferred_external_captures or graphs.draws(one) for one in found
        ):
            function._function_cache.clear()
