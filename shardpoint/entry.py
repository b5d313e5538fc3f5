"""Running a training function in a worker, with all the patches that it needs."""

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Iterator

import keras
import tensorflow as tf

from shardpoint.adapters import cluster, keras_local, keras_preprocessing, tpu
from shardpoint.adapters.patches import Function, Patch
from shardpoint.assembly import Lasting
from shardpoint.data import source
from shardpoint.data.formats import tfrecords
from shardpoint.data.tfdata import stages
from shardpoint.errors import UsageError
from shardpoint.fit.local_keras import LocalKeras
from shardpoint.group.ties import Ties
from shardpoint.loop.boundary import Leave
from shardpoint.protocol.messages import Returned
from shardpoint.protocol.worker import Process
from shardpoint.recovery import Recovery
from shardpoint.run import Run
from shardpoint.updates.sharded_slots import Slots

_LIBRARIES = ("tensorflow", "keras", "tf_keras", "shardpoint")


def enter(function: Callable[[Run], object], strategy: tf.distribute.Strategy, process: Process, ties: Ties) -> None:
    """Runs a training function to its end, or to a signal or a restart. `ties` has what its module has learned."""
    patches = contextlib.ExitStack()
    recovery = Recovery(process, lasting := Lasting(strategy, process, ties, patches))
    if tpu.is_tpu(strategy):
        tpu.accept_lambdas(strategy)
    keras.utils.set_random_seed(lasting.config.seed)
    tfrecords.current_run.set((lasting.store, lasting.group.rank))
    source.readings.set(lasting.readings)
    try:
        with patches:
            _install(patches, recovery)
            if not process.is_standby and recovery.attempt().peers.settings.is_together:
                lasting.joining.connect()
            function(Run(recovery))
        recovery.require_no_lost_step()
        attempt = recovery.attempt("the function returns")
        attempt.fits.require_all_calls()
        if not attempt.loop.stage.has_begun:
            raise UsageError("the training function returned without a loop over run.batches or run.steps, or run.fit")
        attempt.loop.close()
        attempt.peers.keep_files(is_last=True)
    except Leave:
        recovery.attempt().peers.keep_files()
    except BaseException:
        if recovery.position:
            attempt = recovery.attempt()
            with contextlib.suppress(Exception):
                attempt.saving.finish_snapshot()  # it may be the last, and become the checkpoint
                attempt.peers.keep_files()
            if lasting.config.recovery.on_nan == "rollback":
                lasting.joining.end_loop()
                attempt.loop.require_finite()  # The exception may follow from NaN, as TerminateOnNaN's does.
        raise
    recovery.attempt().peers.ask(Returned())


def _install(patches: contextlib.ExitStack, recovery: Recovery) -> None:
    lasting, enter = recovery.lasting, patches.enter_context
    group = lasting.group
    patches.callback(lasting.joining.close)
    enter(Slots(group).installed())
    enter(keras_local.as_numbers())
    enter(lasting.writes.installed())
    enter(lasting.variables.installed())
    enter(stages.noted())
    enter(keras_preprocessing.noting_conversions())
    enter(cluster.noting_traces())
    enter(cluster.before_each_collective(group.strategy, group.ties.meet))
    warnings.filterwarnings("ignore", "`jit_compile=True` is not supported with a multi")  # run.fit honours it
    if lasting.settings.resumes:
        enter(lasting.postponed.installed())
    if max(lasting.settings.workers, lasting.config.workers.count.max) > 1:
        enter(lasting.parts.installed())
        enter(lasting.clock.installed(group.strategy))
        enter(_noting_questions(group.strategy, recovery))

    def meet() -> None:
        recovery.attempt("the function sets sharded weights").loop.meet()

    enter(LocalKeras(lasting.parts, meet, group).installed())


@contextlib.contextmanager
def _noting_questions(strategy: tf.distribute.Strategy, recovery: Recovery) -> Iterator[None]:
    """The strategy too can tell a program its rank, and the number of workers."""

    def replicas(stock: property) -> property:
        def read(asked: tf.distribute.Strategy) -> object:
            if asked is strategy and sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
                recovery.learn("reads num_replicas_in_sync", count=True)
            return stock.__get__(asked)

        return property(read)

    def distribute(stock: Function, *args: object, **kwargs: object) -> object:
        if recovery.lasting.group.ties.is_setting_up:
            recovery.learn("runs something on the replicas", rank=True, count=True)
        return stock(*args, **kwargs)

    # Not `around`, which would keep AutoGraph from converting the replicas' function.
    distributing = Patch.DISTRIBUTE.wrapped(lambda stock: functools.partial(distribute, stock), on=strategy.extended)
    with Patch.REPLICAS.wrapped(replicas, on=type(strategy)), distributing:
        yield
