"""Hearing a scheduler's signal during a plain `model.fit`."""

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
