"""One entry of the training function, from its import and the strategy's set-up to what it failed with."""

import contextlib
import dataclasses
import functools
import gc
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import keras

from shardpoint.adapters.keras_preprocessing import noting_conversions
from shardpoint.data.tfdata import stages
from shardpoint.entry import enter
from shardpoint.errors import ShardpointError
from shardpoint.group.strategy import make_strategy
from shardpoint.objects.randomness import python_held, unseeded
from shardpoint.protocol.messages import Failed
from shardpoint.protocol.worker import Peers
from shardpoint_workers.failures import failure_of
from shardpoint_workers.function import bind_params, load_function
from shardpoint_workers.imports import Imports
from shardpoint_workers.messages import Assignment, Program
from shardpoint_workers.network.loopback import confined
from shardpoint_workers.ray_data import repeatable
from shardpoint_workers.retries import Kinds, kinds_named
from shardpoint_workers.standby.pause import Pause


class Entry:
    def __init__(self, program: Program, wait_for_assignment: Callable[[], Assignment], imports: Imports) -> None:
        self._program = program._replace(folder=os.path.abspath(program.folder))
        self._assignment, self._imports = functools.cache(wait_for_assignment), imports
        self._made, self._pause = Future[Any](), Pause(self._strategy)
        self._is_seeded = False

    def _strategy(self) -> Any:
        if not self._made.done():
            with self._imports.interrupted(), python_held():
                try:
                    given = self._assignment()
                    port = int(given.addresses[given.rank].rpartition(":")[2])
                    with confined(port) if given.is_private and len(given.addresses) > 1 else contextlib.nullcontext():
                        strategy = make_strategy(given.settings.config, given.addresses, given.rank, given.threads)
                    self._made.set_result(strategy)
                except BaseException as error:
                    self._made.set_exception(error)
        return self._made.result()

    def _load(self) -> Callable[..., Any]:
        """The seeds come first, so that a split at the top of the module is the same in every process."""
        if not self._is_seeded:
            keras.utils.set_random_seed(self._program.seed)
            unseeded.install(self._program.seed)
            repeatable.when_imported(self._program.seed)
            self._is_seeded = True
        with self._imports.timed(), stages.noted(), noting_conversions():
            return load_function(self._program.function, self._program.folder)

    def import_ahead(self) -> bool:
        """Gives whether it worked. If not, `train` tries again and reports what fails."""
        try:
            self._pause.begin()
            self._load()
        except BaseException:
            return False
        gc.freeze()
        return True

    def train(self, peers: Peers) -> Failed:
        """It returns only on a failure. At any other end the coordinator ends the process."""
        retried: Kinds = ()
        try:
            self._pause.end()
            settings = dataclasses.replace(self._assignment().settings, folder=self._program.folder)
            strategy = self._strategy()  # first, as importing the user's module may run an op
            function = self._load()
            retried = kinds_named(
                settings.config.recovery.retry_on, sys.modules.get(settings.config.train.partition(":")[0])
            )
            peers.send(self._imports.message())
            params = bind_params(function, settings.config.params)
            enter(lambda run: function(run, **params), strategy, peers, settings)
        except BaseException as error:
            return failure_of(error, retried, has_peers=len(self._assignment().addresses) > 1)
        return Failed(ShardpointError("the coordinator answered a worker that had ended"))
