"""A scheduler's signals and Ctrl-C as a request to save and leave, and a second Ctrl-C as one to leave at once."""

import os
import signal
import threading
from collections.abc import Callable

from shardpoint_orchestrator import output

INTERRUPTED, ABORTED = 75, 130


class InterruptedRunError(Exception):
    """The run has left before its end, and its state is saved."""

    def __init__(self, was_asked: bool) -> None:
        self.was_asked = was_asked  # by `shardpoint stop` or by a newer command, so it must not be started again


class Signals:
    """A thread of its own hears them, since Python's handlers wait for a main thread that may be stuck."""

    def __init__(self) -> None:
        self._numbers = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            self._numbers.add(signal.SIGHUP)
        self.listener: Callable[[], None] = self._leave_before_training
        self.before_leaving: Callable[[], None] = lambda: None
        self._source, self._sink = os.pipe()
        os.set_blocking(self._sink, False)
        threading.Thread(target=self._listen, name="shardpoint-signals", daemon=True).start()

    def install(self) -> None:
        """Must be called again after ray.init, which installs a handler of its own."""
        signal.set_wakeup_fd(self._sink)
        for number in self._numbers:
            signal.signal(number, lambda *_: None)

    def _listen(self) -> None:
        is_first = True
        while True:
            number = os.read(self._source, 1)[0]
            if number == signal.SIGINT and not is_first:
                output.complain("Leaving at once. The same command resumes from the last checkpoint")
                output.end(ABORTED, patience=0.5)
            if number in self._numbers:
                is_first = False
                output.hurry()
                self.listener()

    def _leave_before_training(self) -> None:
        output.say("Interrupted. No step was done; the same command resumes")
        self.before_leaving()
        output.end(INTERRUPTED, patience=0.5)
