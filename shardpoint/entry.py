"""Putting the parts of a worker together, and running a training function on them."""

import contextlib
import functools
import warnings
from collections.abc import Callable

import keras
import tensorflow as tf

from shardpoint.adapters import keras_local, keras_preprocessing, tpu
from shardpoint.data.formats import tfrecords
from shardpoint.data.source import Consumer
from shardpoint.data.tfdata import stages
from shardpoint.errors import UsageError
from shardpoint.fit.calls import FitCalls
from shardpoint.fit.epochs import Fit
from shardpoint.fit.kept import Copier
from shardpoint.fit.local_keras import LocalKeras
from shardpoint.format.manifest import Layout
from shardpoint.group.rank import Rank
from shardpoint.group.workers import Group
from shardpoint.loop.boundary import Leave, Loop
from shardpoint.loop.custom import CustomLoop
from shardpoint.loop.equal import EqualReplicas
from shardpoint.loop.export import Exporter
from shardpoint.loop.logs import StepLogs
from shardpoint.loop.nan_check import NanCheck
from shardpoint.loop.position import Position
from shardpoint.loop.postponed import Postponed
from shardpoint.loop.restoring import Restored, Roots
from shardpoint.loop.saving import Saving
from shardpoint.loop.seeds import GlobalStreams
from shardpoint.loop.tracking import Tracker
from shardpoint.loop.writes import Writes
from shardpoint.protocol.messages import Returned
from shardpoint.protocol.worker import Peers, Settings
from shardpoint.run import Run
from shardpoint.stores.store import open_store
from shardpoint.updates.parts import Parts
from shardpoint.updates.sharded_slots import Slots
from shardpoint.updates.sharded_variables import ShardedVariables


def enter(
    function: Callable[[Run], object], strategy: tf.distribute.Strategy, peers: Peers, settings: Settings
) -> None:
    """Runs a training function to its end, or to a signal or a resize."""
    config, patches, roots = settings.config, contextlib.ExitStack(), Roots({}, {})
    # The coordinator knows only the chips that a worker has, and some TPU chips have two cores.
    layout = Layout(workers=settings.workers, devices=len(strategy.extended.worker_devices))
    group = Group(strategy, Rank(peers.rank, layout, settings.covers[peers.rank] if settings.covers else None))
    store = open_store(config.checkpoint.url, config.checkpoint.storage_options)
    cores = tf.config.threading.get_intra_op_parallelism_threads() or max(int(config.workers.cpus), 1)
    afresh = config.recovery.afresh_on_resize
    consumer = Consumer(group, config.seed, afresh, config.workers.may_resize, cores, peers.feed)
    position, logs = Position(settings, peers), StepLogs(group, config.checkpoint.keep.best_metric)
    postponed, streams, parts = Postponed(group), GlobalStreams(group, patches), Parts(strategy, peers)
    restored = Restored(roots, group, store, postponed, afresh)
    nan_check = NanCheck(roots.everything, is_on=config.recovery.on_nan != "continue")
    writes = Writes(roots.everything, strategy, streams, refuses=config.recovery.on_untracked == "error")
    saving = Saving(roots.everything, config, group.rank, peers, store, position, logs, nan_check, writes)
    loop = Loop(config, peers, position, logs, restored, saving, nan_check, streams, writes)
    tracker, sharded = Tracker(roots, config, group, position, restored, loop), ShardedVariables(group, config.seed)
    equal, copier = EqualReplicas(group), Copier(group)
    new_fit = functools.partial(Fit, consumer, tracker, position, logs, loop, equal, copier, writes)
    fits = FitCalls(new_fit, tracker, position, restored, loop, streams, copier)
    custom = CustomLoop(config, consumer, tracker, position, logs, loop, equal)
    exporter = Exporter(settings, group, loop, sharded)

    if tpu.is_tpu(strategy):
        tpu.accept_lambdas(strategy)
    keras.utils.set_random_seed(config.seed)
    tfrecords.current_run.set((store, group.rank))
    try:
        with patches:
            patches.enter_context(Slots(group.rank).installed())
            patches.enter_context(keras_local.as_numbers())
            patches.enter_context(writes.installed())
            patches.enter_context(stages.noted())
            patches.enter_context(keras_preprocessing.noting_conversions())
            warnings.filterwarnings("ignore", "`jit_compile=True` is not supported with a multi")  # run.fit honours it
            if settings.resumes:
                patches.enter_context(postponed.installed())
            if layout.workers > 1:
                patches.enter_context(parts.installed())
            patches.enter_context(LocalKeras(parts, loop.meet, layout.replicas).installed())
            function(Run(settings, group, position, logs, tracker, loop, custom, fits, sharded, exporter))
        fits.require_all_calls()
        if not loop.stage.has_begun:
            raise UsageError("the training function returned without a loop over run.batches or run.steps, or run.fit")
        loop.close()
        peers.keep_files(is_last=True)
    except Leave:
        peers.keep_files()
    except BaseException:
        with contextlib.suppress(Exception):
            saving.finish_snapshot()  # it may be the last, and become the checkpoint
            peers.keep_files()
        if config.recovery.on_nan == "rollback":
            loop.require_finite()  # the exception may follow from NaN, as TerminateOnNaN's does. A rollback cures both
        raise
    peers.ask(Returned())
