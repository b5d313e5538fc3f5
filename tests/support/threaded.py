"""The real command, machine, workers, loop and keepers in the tests' own process, with no Ray cluster.

Only three things stand in: the actors of actors.py, a cluster that has one reservation on each node, and the strategy.
Several workers can sum with `strategy.reduce`, and have no other collective. A lone one can do anything.
"""

import contextlib
import itertools
import linecache
import logging
import os
import sys
import threading
from collections import defaultdict
from concurrent.futures import wait
from importlib.machinery import SourceFileLoader
from types import SimpleNamespace
from unittest import mock

import numpy as np

from shardpoint.adapters import patches
from shardpoint.errors import ShardpointError
from shardpoint.loop import seeds
from shardpoint.saving.capture import Plan
from shardpoint.stores.local import LocalBackend
from shardpoint.stores.threads import in_background
from shardpoint.updates.sharded_slots import Slots
from shardpoint_orchestrator import output
from shardpoint_orchestrator.cli.main import main
from shardpoint_orchestrator.machine import events as e
from shardpoint_orchestrator.runtime import launch, loop
from shardpoint_orchestrator.runtime.cluster import connection
from shardpoint_orchestrator.runtime.cluster.keepers import Holder
from shardpoint_orchestrator.runtime.cluster.reservations import Bundle, Reservations
from shardpoint_workers import training, worker
from shardpoint_workers.capture import Output
from shardpoint_workers.mailbox import Mailbox
from shardpoint_workers.sites import Site
from shardpoint_workers.snapshots import memory
from shardpoint_workers.snapshots.keeper import SnapshotKeeper
from tests.support import actors
from tests.support.actors import Actor
from tests.support.runs import Project
from tests.support.tensorflow import mirrored, replacing, tf


class Keeper(SnapshotKeeper):
    def watch_over(self, attempt, pid):
        """The process is the tests' own, and must not be killed."""

    def check_routes(self, addresses):
        return {}


class Nodes(Reservations):
    """A test calls `add`, `remove` and `drain`, which take the number of a node."""

    def __init__(self, count, standbys, keepers, tasks, post):
        self.keepers, self._standbys, self._tasks, self._post, self._count = keepers, standbys, tasks, post, count
        self.bundles, self._numbers, self._draining, self.workers = {}, itertools.count(), frozenset(), []

    def open(self):
        self._add_nodes(self._count)

    def _add_nodes(self, count):
        for number in itertools.islice(self._numbers, count):
            node = f"node {number}"
            self.bundles[number] = Bundle(number, None, None, site=Site(node, node, {}))
            self.keepers._ready.add(Holder(number, Actor(Keeper(), node), node))
        self._update()

    def _update(self):
        ready = tuple(e.Reservation(n, n, one.site.node, one.site.host, True) for n, one in self.bundles.items())
        self._post(e.ReservationsChanged(ready, False, f"there are {len(ready)} nodes"))

    def _remove(self, number):
        del self.bundles[number]
        self.keepers._ready.remove(keeper := self.keepers.holders()[number])
        for actor in (keeper.actor, *(one for one in self.workers if one.node == keeper.node)):
            actor.kill()
        keeper.actor.thing.release(sys.maxsize, ())
        self._update()

    def add(self):
        self._tasks.submit(self._add_nodes, 1)

    def remove(self, number):
        self._tasks.submit(self._remove, number)

    def drain(self, number):
        self._draining |= {f"node {number}"}
        self._post(e.Draining(self._draining))

    def parts(self, number):
        return self.keepers.holders()[number].actor.thing.parts(0)

    def take_standby(self, bundle):
        self.workers.append(Actor(worker.Worker(self._standbys.environment, []), bundle.site.node))
        return self.workers[-1]

    def place(self, place):
        pass

    def tick(self):
        pass

    def close(self):
        for number in list(self.bundles):
            self._remove(number)


class Sums:
    """Gives each worker a strategy whose `reduce` waits for the values of the others in its attempt."""

    def __init__(self):
        self._values, self._changed = defaultdict(dict), threading.Condition()

    def strategy(self, config, seat, address, threads):
        if config.workers.count.max == 1:
            return mirrored(config.workers.cpu_devices)
        strategy = type("OwnStrategy", (tf.distribute.MirroredStrategy,), {})(["CPU:0"])  # whose class is patched

        def reduce(op, value, axis):
            actors.stand_still_if_dead()
            line, count = strategy.line, strategy.line.settings.workers
            with self._changed:
                values = self._values[line.attempt, next(strategy.turns)]
                values[line.rank] = strategy.experimental_local_results(value)[0]
                self._changed.notify_all()
                while len(values) < count and not line.is_halted:
                    self._changed.wait(0.05)
                    if actors.current().is_dead:
                        break
            actors.stand_still_if_dead()
            if len(values) < count:
                raise tf.errors.UnavailableError(None, None, "the group has ended")
            return tf.add_n([values[other] for other in sorted(values)])

        strategy.reduce = reduce
        return strategy

    def connect(self, strategy, assignment):
        strategy.line, strategy.turns = actors.current().thing._lines.current, itertools.count()


def _only_while_alive(stock):
    def call(*args):
        with actors.current().lock:
            if actors.current().is_dead:
                raise OSError("the process is gone")
            return stock(*args)

    return call


class ThreadedProject(Project):
    """`nodes` is the number that the cluster starts with. By default there is one for each worker."""

    package = "tests.programs."

    def __init__(self, folder, function, nodes=None, **config):
        super().__init__(folder, function, **config)
        self._count, self.nodes, self._signals = nodes, None, SimpleNamespace(install=lambda: None)

    def _cluster(self, workers, *rest):
        self.nodes = Nodes(self._count or workers.count.max, *rest)
        return self.nodes

    def signal_group(self):
        self._signals.listener()

    @contextlib.contextmanager
    def _as_one_process(self, arguments, codes):
        def undone_at_the_end(stock):  # a killed worker takes back none of its patches
            return lambda *args: (left.append(made := stock(*args)), made)[1]

        left, logger, sums = [], logging.getLogger("shardpoint"), Sums()
        stand_ins = (
            actors.in_place_of_ray(),
            mock.patch.dict(os.environ, RAY_ADDRESS="local"),
            mock.patch.multiple(sys, argv=["shardpoint", *map(str, arguments)], path=list(sys.path)),
            mock.patch.object(linecache, "updatecache", linecache.updatecache),
            mock.patch.object(sys, "meta_path", list(sys.meta_path)),
            mock.patch.object(SourceFileLoader, "get_code", SourceFileLoader.get_code),
            mock.patch.multiple(logger, handlers=[], propagate=True),
            mock.patch.multiple(output, end=codes.append, print_in_background=lambda: None),
            mock.patch.multiple(
                worker, gc=mock.Mock(), forward_output=lambda mailbox: None, capture_output=lambda: Output(0, 0)
            ),
            mock.patch.object(launch, "Signals", lambda: self._signals),
            mock.patch.object(connection, "connected", contextlib.nullcontext),
            mock.patch.object(loop, "Reservations", self._cluster),
            mock.patch.multiple(
                training,
                make_strategy=sums.strategy,
                connect=sums.connect,
                write_config=mock.Mock(),
                confined=contextlib.nullcontext,
            ),
            # The threads share one environment and one set of random streams.
            mock.patch.object(training.Entry, "_look_up", lambda entry, stock, *args: stock(*args)),
            mock.patch.object(seeds, "_print", int),
            replacing(Mailbox, "must_sync", actors.after_a_look),
            replacing(memory._Buffer, "reserve", _only_while_alive),
            replacing(memory._Buffer, "complete", _only_while_alive),
            replacing(patches, "_replacing", undone_at_the_end),
            # The programs replace these, as they would in a process of their own.
            mock.patch.object(np.random, "default_rng", np.random.default_rng),
            mock.patch.object(os, "fsync", os.fsync),
            mock.patch.object(LocalBackend, "open", LocalBackend.open),
            mock.patch.object(Plan, "__init__", Plan.__init__),
        )
        with open(self._log, "w", buffering=1) as log, contextlib.ExitStack() as stack:
            for stand_in in (contextlib.redirect_stdout(log), contextlib.redirect_stderr(log), *stand_ins):
                stack.enter_context(stand_in)
            try:
                yield
            finally:
                for patch in reversed(left):
                    patch.__exit__(None, None, None)
                Slots.current = None
                logger.setLevel(logging.NOTSET)
                tf.random.set_seed(None)

    @contextlib.contextmanager
    def running(self, *overrides, command=("run",)):
        codes = []
        with self._as_one_process([*command, self.config, *(f"--set={one}" for one in overrides)], codes):
            ended = in_background(main)
            self.process = SimpleNamespace(
                poll=lambda: codes[0] if codes else None, wait=lambda seconds: (ended.result(seconds), codes[0])[1]
            )
            try:
                yield self.process
            finally:
                if not ended.done():
                    self.nodes._post(e.Request(ShardpointError("the test has ended")))
                    wait([ended], 60)
