"""One entry of the training function, from its import and the strategy's set-up to what it failed with."""

import contextlib
import dataclasses
import functools
import gc
import os
import sys
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, NoReturn

import keras

from shardpoint.adapters import cluster, gather_order, private
from shardpoint.adapters.keras_preprocessing import noting_conversions
from shardpoint.adapters.patches import Function, Patch
from shardpoint.data.tfdata import stages
from shardpoint.entry import enter
from shardpoint.errors import ShardpointError
from shardpoint.format.manifest import Layout
from shardpoint.group.rank import Rank
from shardpoint.group.strategy import make_strategy, write_config
from shardpoint.group.ties import Ties
from shardpoint.objects.randomness import python_held, unseeded
from shardpoint.protocol.messages import Average, Failed, Halted, Standing
from shardpoint.protocol.worker import Settings
from shardpoint_workers import drilling
from shardpoint_workers.failures import failure_of
from shardpoint_workers.function import bind_params, load_function, unpickled
from shardpoint_workers.host import Host
from shardpoint_workers.lines import Line
from shardpoint_workers.messages import Assignment, Program, Role
from shardpoint_workers.network.loopback import confined
from shardpoint_workers.ray_data import repeatable
from shardpoint_workers.retries import Kinds, kinds_named
from shardpoint_workers.standby.effects import Effects
from shardpoint_workers.standby.pause import Pause


def connect(strategy: Any, assignment: Assignment) -> None:
    if private.has_server(strategy):
        cluster.connect(strategy, assignment.addresses, assignment.attempt)


class Entry:
    """Is what the library knows as its Process."""

    expected: tuple[int, Settings]

    def __init__(self, program: Program, host: Host) -> None:
        self._program, self._host = program._replace(folder=os.path.abspath(program.folder)), host
        self._made, self._pause, self._ties = Future[Any](), Pause(self._strategy), Ties()
        self._effects = Effects(host.line, lambda: host.is_assigned)  # before the program has imported anything
        self._retried: Kinds = ()
        self._sent: Callable[..., Any] | None = None  # the function, if it has come by value
        self._placed: Line | None = None
        self._placing, self._connecting = threading.RLock(), threading.Lock()
        self._is_seeded = self._is_guarded = self._is_ours = self._has_entered = False
        host.fits = self._fits

    @property
    def is_standby(self) -> bool:
        return not self._host.is_assigned

    def _role(self) -> Role:
        return self._host.role or self._host.line("its import first needs TensorFlow").assignment.role

    def _fits(self, role: Role) -> bool:
        expected = self._role()
        standing = self._ties.standing(Rank(expected.rank, Layout(workers=expected.settings.workers, devices=1)))
        return standing.fits(role.rank, role.settings.workers)

    def _strategy(self) -> Any:
        if not self._made.done():
            with self._host.imports.interrupted(), python_held():
                try:
                    self._made.set_result(self._new_strategy(self._role()))
                except BaseException as error:
                    self._made.set_exception(error)
        return self._made.result()

    def _new_strategy(self, role: Role) -> Any:
        config, host = role.settings.config, self._host
        host.port.admit_server()
        is_confined = role.is_private and config.workers.count.max > 1
        with confined(host.port.number) if is_confined else contextlib.nullcontext():
            self._is_ours = True
            strategy = make_strategy(config, role.seat, host.address, role.threads)
            self._is_ours = False
        if private.has_server(strategy):
            cluster.take_place(strategy, role.rank, role.settings.workers)
            host.lines.abort = self._abort
        return strategy

    def _abort(self) -> None:
        with self._connecting:
            cluster.abort()

    def _look_up(self, stock: Function, environment: object, name: str) -> object:
        if name == "TF_CONFIG" and not (self._is_ours or self._ties.has_looped):
            self.peers("the program reads TF_CONFIG")
            self._ties.learn(rank=True, count=True)
        return stock(environment, name)

    def _guard(self) -> None:
        """A standby with a role goes on past the making of its strategy. From there on it must leave no trace."""
        if self._host.role and not self._is_guarded:
            self._is_guarded = True
            self._effects.begin()

    def _load(self) -> Callable[..., Any]:
        """The seeds come first, so that a split at the top of the module is the same in every process."""
        if not self._is_seeded:
            keras.utils.set_random_seed(self._program.seed)
            unseeded.install(self._program.seed)
            repeatable.when_imported(self._program.seed)
            self._is_seeded = True
        with self._host.imports.timed(), stages.noted(), noting_conversions(), cluster.noting_traces():
            if self._program.pickled:
                self._sent = self._sent or unpickled(self._program.pickled, self._program.folder, self._program.code)
                return self._sent
            return load_function(self._program.function, self._program.folder)

    def run(self, is_ahead: bool) -> None:
        """It returns only on a failure. At any other end the coordinator ends the process."""
        host = self._host
        with Patch.ENVIRONMENT.around(self._look_up):
            if is_ahead and not self._import_ahead():
                host.has_failed_ahead = True  # If it is needed all the same, it tries again and reports what fails.
                host.line("its import fails")
            failed = self._train()
        host.has_failed_ahead = self.is_standby
        self._report(host.line("the function fails"), failed)

    def _import_ahead(self) -> bool:
        try:
            if role := self._host.role:
                self._host.priority.lower()
                self._host.fetch_files(role.settings.config)
            self._pause.begin(then=self._guard)
            self._load()
        except BaseException:
            return False
        gc.freeze()
        return True

    def _train(self) -> Failed:
        try:
            if not self._host.role:
                self._host.line("the function begins")
            self._pause.end()
            role, strategy = self._role(), self._strategy()  # first, as importing the user's module may run an op
            self.expected = role.rank, self._settings(role)
            function, config = self._load(), role.settings.config
            self._retried = kinds_named(config.recovery.retry_on, sys.modules.get(config.train.partition(":")[0]))
            params = bind_params(function, config.params)
            self._has_entered = True
            enter(lambda run: function(run, **params), strategy, self, self._ties)
        except BaseException as error:
            return self._failure(error)
        return Failed(ShardpointError("the coordinator answered a worker that had ended"))

    def _settings(self, role: Role) -> Settings:
        return dataclasses.replace(role.settings, folder=self._program.folder)

    def _failure(self, error: BaseException) -> Failed:
        has_peers = bool(self._placed and self._placed.settings.workers > 1)
        return failure_of(error, self._retried, has_peers, self._program.function)

    def _report(self, line: Line, failed: Failed, is_waiting: bool = False) -> None:
        is_joining = not (line.settings.is_together or line.has_stood)
        line.report(dataclasses.replace(failed, is_waiting=is_waiting, is_joining=is_joining))

    def peers(self, where: str) -> Line:
        line = self._host.line(where)
        with self._placing:
            if line is not self._placed:
                self._placed, line.settings, strategy = line, self._settings(line.assignment.role), self._strategy()
                if line.settings.trial:
                    line.after_step = functools.partial(drilling.after_step, line, self._ties, line.attempt == 1)
                self._is_ours = True
                write_config(line.rank, list(line.assignment.addresses.values()))
                self._is_ours = False
                if private.has_server(strategy):
                    cluster.take_place(strategy, line.rank, line.settings.workers)
            if self._has_entered:
                self._has_entered = False
                line.send(self._host.imports.message())
        return line

    def connect(self) -> Hashable:
        line, strategy = self.peers(""), self._strategy()
        with self._connecting:
            connect(strategy, line.assignment)
        if line.settings.workers > 1:
            line.ask(Average({}))  # so that no worker calls a peer that is still in its old group
        return gather_order.follow_replicas(strategy)

    def suspect_peer(self, error: BaseException) -> bool:
        failed = self._failure(error)
        if is_suspect := failed.may_be_a_peer and failed.is_passing and not failed.retry:
            self._report(self.peers(""), failed, is_waiting=True)
        return is_suspect

    def wait_for_halt(self) -> None:
        self.peers("").wait_for_halt()

    def leave(self, standing: Standing) -> None:
        line = self.peers("")
        line.close()
        line.send(Halted(standing))

    def give_up(self, reason: str) -> NoReturn:
        self._host.has_failed_ahead = self.is_standby
        self.peers(reason).report(Failed(ShardpointError(reason), is_joining=True))
        while True:
            threading.Event().wait()
