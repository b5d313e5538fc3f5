"""Importing the training module in a standby, so that a recovery need not wait for the work at its top level.

The import pauses where it first runs a TensorFlow op, touches its devices or threads, or looks up TF_CONFIG. It goes on
once the strategy is made, and then sees what it would see in any other worker.
"""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from shardpoint.adapters.patches import Function, Patch

_RESUMING = "shardpoint-strategy"  # how the name of that thread begins


class Pause:
    """`resume` makes the strategy, for which it may have to wait. It is called once at most."""

    def __init__(self, resume: Callable[[], object]) -> None:
        self._resume, self._hooks, self._lock = resume, contextlib.ExitStack(), threading.Lock()
        self._is_armed = False

    def begin(self, then: Callable[[], None] = lambda: None) -> None:
        """`then` is called after `resume`, on the thread that has paused."""

        def after_pause(stock: Function) -> Function:
            def call(*args: object, **kwargs: object) -> object:
                self.end()
                return stock(*args, **kwargs)

            return call

        def look_up(stock: Function, environment: object, name: str) -> object:
            return (after_pause(stock) if name == "TF_CONFIG" else stock)(environment, name)

        self._is_armed, self._then = True, then
        self._hooks.enter_context(Patch.SET_UP.wrapped(after_pause))
        self._hooks.enter_context(Patch.THREADS.wrapped(lambda stock: stock.setter(after_pause(stock.fset))))
        self._hooks.enter_context(Patch.ENVIRONMENT.around(look_up))

    def end(self) -> None:
        """Any thread may call it, as the module may have started some."""
        if threading.current_thread().name.startswith(_RESUMING):
            return
        with self._lock:
            if self._is_armed:
                self._is_armed = False
                with self._hooks, ThreadPoolExecutor(1, _RESUMING) as thread:  # outside any scope that the module is in
                    thread.submit(self._resume).result()
                self._then()
