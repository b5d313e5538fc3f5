"""Everything that the commands print: as plain text, with secrets masked."""

import logging
import re
import sys

from shardpoint_orchestrator.config.secrets import redactor

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Names come from files that anyone may have written, and must not drive the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], redactor.text(text))


def say(text: str) -> None:
    print(printable(text), flush=True)


def complain(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.2f} TB"


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING:
            say(record.getMessage())
        else:
            complain(f"warning: {record.getMessage()}")


def print_log() -> None:
    logger = logging.getLogger("shardpoint")
    logger.handlers, logger.propagate = [_Handler()], False
    logger.setLevel(logging.INFO)
