"""One entry of the training function, from its import and the strategy's set-up to what it failed with."""

import dataclasses
import functools
import gc
import os
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import tensorflow as tf

import shardpoint
from shardpoint.entry import enter
from shardpoint.errors import ShardpointError, TrainingError, plain
from shardpoint.group.strategy import make_strategy
from shardpoint.protocol.messages import Failed
from shardpoint.protocol.worker import Peers
from shardpoint_workers.ahead import Pause
from shardpoint_workers.function import bind_params, load_function
from shardpoint_workers.hints import with_hint
from shardpoint_workers.imports import Imports
from shardpoint_workers.messages import Assignment, Program
from shardpoint_workers.retries import Kinds, kinds_named, reason_to_retry
from shardpoint_workers.sources import Sources

_FROM_A_LOST_PEER = (
    tf.errors.UnavailableError,
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
    tf.errors.InternalError,
    tf.errors.UnknownError,
)


class Entry:
    def __init__(self, program: Program, wait_for_assignment: Callable[[], Assignment], imports: Imports) -> None:
        self._program = program._replace(folder=os.path.abspath(program.folder))
        self._assignment, self._imports = functools.cache(wait_for_assignment), imports
        self._made, self._pause = Future[Any](), Pause(self._strategy)

    def _strategy(self) -> Any:
        if not self._made.done():
            with self._imports.interrupted():
                try:
                    given = self._assignment()
                    self._made.set_result(
                        make_strategy(given.settings.config, given.addresses, given.rank, given.threads)
                    )
                except BaseException as error:
                    self._made.set_exception(error)
        return self._made.result()

    def import_ahead(self) -> bool:
        """Gives whether it worked. If not, `train` tries again and reports what fails."""
        try:
            self._pause.begin()
            with self._imports.timed():
                load_function(*self._program)
        except BaseException:
            return False
        gc.freeze()
        return True

    def train(self, peers: Peers, sources: Sources) -> Failed:
        """It returns only on a failure. At any other end the coordinator ends the process."""
        retried: Kinds = ()
        try:
            self._pause.end()
            settings = dataclasses.replace(self._assignment().settings, folder=self._program.folder)
            strategy = self._strategy()  # first, as importing the user's module may run an op
            with self._imports.timed():
                function = load_function(*self._program)
            retried = kinds_named(
                settings.config.recovery.retry_on, sys.modules.get(settings.config.train.partition(":")[0])
            )
            peers.send(sources.newly_imported())
            peers.send(self._imports.message())
            params = bind_params(function, settings.config.params)
            enter(lambda run: function(run, **params), strategy, peers, settings)
        except ShardpointError as error:
            return Failed(plain(error))
        except BaseException as error:
            in_python = "Traceback (most recent call last)" in getattr(error, "message", "")  # from a py_function
            from_op = isinstance(error, tf.errors.OpError) and len(self._assignment().addresses) > 1
            is_refused = "does not support datatype" in str(error)  # by a GPU's all-reduce, as an InternalError
            is_passing = isinstance(error, _FROM_A_LOST_PEER) and not (in_python or is_refused)
            text = f"the training function raised:\n{with_hint(_traceback(error))}"
            return Failed(TrainingError(text), from_op, is_passing, retry=reason_to_retry(error, retried))
        return Failed(ShardpointError("the coordinator answered a worker that had ended"))


def _traceback(error: BaseException) -> str:
    """From the user's first frame on."""
    ours = (str(Path(__file__).parent) + os.sep, str(Path(shardpoint.__file__).parent) + os.sep, "<frozen")
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(ours):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()
