"""Everything that the commands print: as plain text, with secrets masked."""

import contextlib
import logging
import os
import queue
import re
import sys
import threading
from collections.abc import Callable
from typing import NoReturn, TextIO

from shardpoint_orchestrator.config.secrets import redactor

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_SHOW_CURSOR = "\x1b[?25h"  # a progress bar hides it
_BACKLOG = 100_000  # lines


def printable(text: str) -> str:
    """Names come from files that anyone may have written, and must not drive the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], redactor.text(text))


class _Printer:
    """Prints on a thread of its own, so that a terminal or pipe that takes no more holds up nothing else."""

    def __init__(self) -> None:
        self.tasks: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self.is_hurried = False
        threading.Thread(target=self._work, name="shardpoint-print", daemon=True).start()

    def _work(self) -> None:
        while True:
            # The terminal may have hung up, or the pipe's reader be gone, to which rich answers with an exit.
            with contextlib.suppress(OSError, ValueError, SystemExit):
                self.tasks.get()()


_printer: _Printer | None = None
_exit: Callable[[int], NoReturn] = os._exit
_recorder: Callable[[str], None] | None = None


def print_in_background() -> None:
    global _printer
    _printer = _Printer()


def later(task: Callable[[], object]) -> None:
    """Does some printing, in its turn."""
    if _printer:
        _printer.tasks.put(task)
    else:
        task()


def is_backed_up() -> bool:
    return _printer is not None and _printer.tasks.qsize() > _BACKLOG


def hurry() -> None:
    """After a signal, the end of the process does not wait long for what is still to be printed."""
    if _printer:
        _printer.is_hurried = True


class _Masked:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._stream.write(redactor.text(text) if isinstance(text, str) else text)
        return len(text)


def mask_streams() -> None:
    """Masks the secrets in what a program prints in this process, and in its traceback."""
    sys.stdout, sys.stderr = _Masked(sys.stdout), _Masked(sys.stderr)


def end_as_python_does() -> None:
    """Lets a profiler or a debugger do its work after the command."""
    global _exit
    _exit = sys.exit


def end(code: int, patience: float = 5.0) -> NoReturn:
    """Ends the process once all is printed, without waiting for a thread that is still trying a store."""
    printed = threading.Event()

    def flush() -> None:
        try:
            for stream in (sys.stdout, sys.stderr):
                stream.write(_SHOW_CURSOR if _printer and stream.isatty() else "")
                stream.flush()
        finally:
            printed.set()

    with contextlib.suppress(OSError):
        later(flush)
    while not printed.wait(patience) and not (_printer and _printer.is_hurried):
        pass
    _exit(code)


def record_with(recorder: Callable[[str], None] | None) -> None:
    """Has it take all that is said from now on."""
    global _recorder
    _recorder = recorder


def record(text: str) -> None:
    if _recorder:
        _recorder(text)


def say(text: str) -> None:
    record(text)
    later(lambda: print(printable(text), flush=True))


def complain(text: str) -> None:
    record(text)
    later(lambda: print(printable(text), file=sys.stderr, flush=True))


def workers(count: int) -> str:
    return f"{count} worker" + "s" * (count != 1)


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
