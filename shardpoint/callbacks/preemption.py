"""Hearing a scheduler's signal during a plain `model.fit`."""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, ClassVar, NoReturn

_SAVED_AND_INTERRUPTED = 75


class Preemption:
    """Only the main thread can take signals. SIGUSR1 and SIGUSR2 are left to a program that handles them."""

    _before: ClassVar[dict[int, Any]] = {}  # the program's handlers, while any fit's are in their place

    def __init__(self) -> None:
        self.number: int | None = None  # of the signal that has come

    def listen(self, is_fit: Callable[[FrameType], bool]) -> None:
        """A fit that raises calls no hook. So a signal looks whether its frame is still on the stack."""

        def hear(number: int, frame: FrameType | None) -> None:
            if any(is_fit(one) for one, _ in traceback.walk_stack(frame)):
                self.number = number
            else:
                self.stop_listening()
                signal.raise_signal(number)

        self.number = None
        self.stop_listening()
        if threading.current_thread() is threading.main_thread():
            free = [one for one in (signal.SIGUSR1, signal.SIGUSR2) if signal.getsignal(one) == signal.SIG_DFL]
            self._before.update({number: signal.signal(number, hear) for number in (signal.SIGTERM, *free)})

    def stop_listening(self) -> None:
        while self._before and threading.current_thread() is threading.main_thread():
            number, handler = self._before.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def leave(self, where: str) -> NoReturn:
        """The program's own handler gets its turn, now that the state is safe."""
        self.stop_listening()
        print(f"shardpoint: interrupted. {where} is saved, and the same command resumes", file=sys.stderr, flush=True)
        if self.number is not None and callable(handler := signal.getsignal(self.number)):
            handler(self.number, None)
        raise SystemExit(_SAVED_AND_INTERRUPTED)


class _Fork(threading.local):
    """A child has the fit on its stack too, and would outlive the SIGTERM by which a multiprocessing pool ends it.

    The signals wait until it has the program's handlers back, since Python drops one that comes earlier.
    """

    def before(self) -> None:
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, list(Preemption._before))

    def in_parent(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def in_child(self) -> None:
        Preemption().stop_listening()
        self.in_parent()


_fork = _Fork()
os.register_at_fork(before=_fork.before, after_in_parent=_fork.in_parent, after_in_child=_fork.in_child)
