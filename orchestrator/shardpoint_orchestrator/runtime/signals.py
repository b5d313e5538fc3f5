"""SIGTERM and Ctrl-C as a request to save and leave."""

import signal
from types import FrameType


class InterruptedRunError(Exception):
    """A signal ended the run, and no finished step is unsaved."""


class Signals:
    def __init__(self) -> None:
        self.received = False

    def install(self) -> None:
        """Again after ray.init, which installs a handler of its own."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.received and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = True
