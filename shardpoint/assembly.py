"""Putting the parts of a worker together: those that last as long as its process, and those of one attempt."""

import contextlib
import functools
import weakref
from concurrent.futures import Future
from typing import Any

import keras
import tensorflow as tf

from shardpoint.adapters import tf_keras_models
from shardpoint.callbacks.rates import Rates
from shardpoint.data.source import Consumer
from shardpoint.fit.calls import FitCalls
from shardpoint.fit.epochs import Fit
from shardpoint.fit.kept import Copier
from shardpoint.fit.local_keras import tf_keras_alone
from shardpoint.format.manifest import Layout
from shardpoint.group.rank import Rank
from shardpoint.group.ties import Ties
from shardpoint.group.workers import Group
from shardpoint.loop.boundary import Loop
from shardpoint.loop.custom import CustomLoop
from shardpoint.loop.equal import EqualReplicas
from shardpoint.loop.export import Exporter
from shardpoint.loop.joining import Joining
from shardpoint.loop.logs import StepLogs
from shardpoint.loop.nan_check import NanCheck
from shardpoint.loop.position import Position
from shardpoint.loop.postponed import Postponed
from shardpoint.loop.restoring import Restored, Roots
from shardpoint.loop.saving import Saving
from shardpoint.loop.seeds import GlobalStreams
from shardpoint.loop.timing import StepClock
from shardpoint.loop.tracking import Tracker
from shardpoint.loop.variables import StrategyVariables
from shardpoint.loop.writes import Writes
from shardpoint.objects.pages import Trimmer
from shardpoint.protocol.worker import Feed, Peers, Process, Settings
from shardpoint.stores.store import open_store
from shardpoint.updates.branches import Branches
from shardpoint.updates.parts import Parts
from shardpoint.updates.sharded_variables import ShardedVariables


def _rank(strategy: tf.distribute.Strategy, number: int, settings: Settings) -> Rank:
    # The coordinator knows only the chips that a worker has, and some TPU chips have two cores.
    layout = Layout(workers=settings.workers, devices=len(strategy.extended.worker_devices))
    return Rank(number, layout, settings.covers[number] if settings.covers else None)


class Lasting:
    """Holds the parts that know the program's objects, or that its traces refer to."""

    def __init__(
        self, strategy: tf.distribute.Strategy, process: Process, ties: Ties, exits: contextlib.ExitStack
    ) -> None:
        number, self.settings = process.expected
        self.config = config = self.settings.config
        self._exits, self._has_tf_keras = exits, False
        self.group = group = Group(strategy, _rank(strategy, number, self.settings), ties)
        self.store = open_store(config.checkpoint.url, config.checkpoint.storage_options)
        self.roots, self.first_rates = Roots({}, {}), Rates()
        self.postponed, self.streams, self.parts = Postponed(group), GlobalStreams(group, exits), Parts(group)
        self.writes = Writes(self.roots.everything, strategy, self.streams, config.recovery.on_untracked == "error")
        self.variables, self.sharded = StrategyVariables(strategy, self.streams), ShardedVariables(group, config.seed)
        self.equal, self.branches = EqualReplicas(group), Branches(group)
        self.joining = Joining(process, group, self.roots, self.streams, self.writes, self.variables)
        ties.learn(count=bool(config.recovery.afresh_on_resize))  # A survivor could not start anything afresh.
        self.readings, self.trimmer, self.clock = weakref.WeakSet[Future[Any]](), Trimmer(), StepClock()

    def admit_tf_keras(self, model: keras.Model) -> None:
        self.writes.ignore(tf_keras_models.counters(model))
        if not self._has_tf_keras:
            self._has_tf_keras = True
            self._exits.enter_context(tf_keras_alone(self.group.strategy))

    def consumer(self, feed: Feed | None) -> Consumer:
        config = self.config
        cores = tf.config.threading.get_intra_op_parallelism_threads() or max(int(config.workers.cpus), 1)
        return Consumer(
            self.group, config.seed, config.recovery.afresh_on_resize, config.workers.may_resize, cores, feed
        )


class Attempt:
    """Holds the parts that a survivor makes anew, so that it restores and begins its loop just as a newcomer does."""

    def __init__(self, lasting: Lasting, peers: Peers) -> None:
        self.peers, settings, config, group, roots = peers, peers.settings, lasting.config, lasting.group, lasting.roots
        streams, writes, equal, joining = lasting.streams, lasting.writes, lasting.equal, lasting.joining
        group.rank = _rank(group.strategy, peers.rank, settings)
        joining.begin_attempt(peers)
        lasting.parts.attach(peers)
        consumer, copier = lasting.consumer(peers.feed), Copier(group)
        self.position = position = Position(settings, peers)
        self.logs = logs = StepLogs(group, config.checkpoint.keep.best_metric)
        self.restored = restored = Restored(roots, group, lasting.store, lasting.postponed, consumer.afresh)
        nan_check = NanCheck(roots.everything, is_on=config.recovery.on_nan != "continue")
        self.saving = Saving(
            roots.everything, config, group.rank, peers, lasting.store, position, logs, nan_check, writes
        )
        self.loop = loop = Loop(
            config,
            peers,
            position,
            logs,
            restored,
            self.saving,
            nan_check,
            streams,
            writes,
            joining,
            group.ties,
            lasting.trimmer,
            lasting.clock,
        )
        self.tracker = tracker = Tracker(roots, config, group, position, restored, loop, joining, lasting.first_rates)
        new_fit = functools.partial(Fit, consumer, tracker, position, logs, loop, equal, copier, joining)
        self.fits = FitCalls(new_fit, tracker, position, restored, loop, streams, copier, joining)
        self.custom = CustomLoop(config, consumer, tracker, position, logs, loop, equal)
        self.exporter = Exporter(settings, group, loop, lasting.sharded)
