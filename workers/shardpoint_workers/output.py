"""Sending what the training function prints to the coordinator. What native code prints is only in the logs."""

import contextlib
import io
import logging
import os
import sys
from collections.abc import Callable
from typing import Any

from shardpoint.protocol.messages import Logged, Printed
from shardpoint_workers.mailbox import Mailbox

_OF_EACH_REGROUP = "Enabling collective ops after program startup"


class _Lines(io.RawIOBase):
    """Sends each line as soon as it has ended. It stays open, so that a script may wrap it in a stream of its own."""

    def __init__(self, mailbox: Callable[[], Mailbox], descriptor: int) -> None:
        self._mailbox, self._descriptor, self._partial = mailbox, descriptor, b""
        self.name = "<stderr>" if descriptor == 2 else "<stdout>"

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def close(self) -> None:
        pass

    def write(self, data: Any) -> int:
        self._mailbox().has_printed, data = True, bytes(data)
        with contextlib.suppress(OSError):  # a full disk must not end the training
            os.write(self._descriptor, data)
        *lines, partial = (self._partial + data).split(b"\n")
        self._partial = partial.rpartition(b"\r")[2]  # a progress bar that redraws itself
        for line in lines:
            self._mailbox().send(Printed(line.decode(errors="replace"), to_stderr=self._descriptor == 2))
        return len(data)


class _Forward(logging.Handler):
    def __init__(self, mailbox: Callable[[], Mailbox]) -> None:
        super().__init__()
        self._mailbox = mailbox

    def emit(self, record: logging.LogRecord) -> None:
        self._mailbox().send(Logged(record.levelno, record.getMessage()))


def forward_output(mailbox: Callable[[], Mailbox]) -> None:
    """`mailbox` gives that of the current attempt."""
    for name in ("tensorflow", "absl"):
        noisy = logging.getLogger(name)
        noisy.handlers, noisy.propagate = [logging.StreamHandler(sys.stderr)], False
        noisy.addFilter(lambda record: not str(record.msg).startswith(_OF_EACH_REGROUP))
    ours = logging.getLogger("shardpoint")
    ours.handlers, ours.propagate = [_Forward(mailbox)], False
    ours.setLevel(logging.INFO)
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(_Lines(mailbox, descriptor), "utf-8", "backslashreplace", write_through=True)
        for descriptor in (1, 2)
    )


def flush_output() -> None:
    """Sends what a stream of the script's own still holds. The process is killed, so Python's exit does not."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
