"""Sending what the training function prints to the coordinator. TensorFlow's own noise stays in Ray's logs."""

import io
import logging
import sys

from shardpoint.protocol.messages import Logged, Printed
from shardpoint_workers.mailbox import Mailbox


class _Lines(io.TextIOBase):
    encoding = "utf-8"

    def __init__(self, mailbox: Mailbox, to_stderr: bool) -> None:
        self._mailbox, self._to_stderr, self._partial = mailbox, to_stderr, ""

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 2 if self._to_stderr else 1

    def write(self, text: str) -> int:
        self._mailbox.has_printed = True
        *lines, partial = (self._partial + text).split("\n")
        self._partial = partial.rpartition("\r")[2]  # a progress bar that redraws itself
        for line in lines:
            self._mailbox.send(Printed(line, self._to_stderr))
        return len(text)


class _Forward(logging.Handler):
    def __init__(self, mailbox: Mailbox) -> None:
        super().__init__()
        self._mailbox = mailbox

    def emit(self, record: logging.LogRecord) -> None:
        self._mailbox.send(Logged(record.levelno, record.getMessage()))


def forward_output(mailbox: Mailbox) -> None:
    for name in ("tensorflow", "absl"):
        noisy = logging.getLogger(name)
        noisy.handlers, noisy.propagate = [logging.StreamHandler(sys.stderr)], False
    ours = logging.getLogger("shardpoint")
    ours.handlers, ours.propagate = [_Forward(mailbox)], False
    ours.setLevel(logging.INFO)
    sys.stdout, sys.stderr = _Lines(mailbox, to_stderr=False), _Lines(mailbox, to_stderr=True)
