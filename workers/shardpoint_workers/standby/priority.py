"""A standby's low priority. It has one only where it may take that back, which Linux allows few processes."""

import contextlib
import os
import sys
import threading

from shardpoint.stores.threads import in_background

_LOWEST = 19


class Priority:
    def __init__(self) -> None:
        self._usual: int | None = None  # while it is low
        self._is_needed, self._lock = False, threading.Lock()

    def lower(self) -> None:
        """Holds for the calling thread, and for those that it starts."""
        with self._lock:
            if sys.platform == "linux" and not self._is_needed and in_background(_can_rise).result():
                self._usual = os.getpriority(os.PRIO_PROCESS, 0)
                os.setpriority(os.PRIO_PROCESS, 0, _LOWEST)

    def restore(self) -> None:
        with self._lock:
            usual, self._usual, self._is_needed = self._usual, None, True
        seen = set[int]()
        while usual is not None and (threads := set(map(int, os.listdir("/proc/self/task"))) - seen):
            seen |= threads  # one of them may start another meanwhile
            for thread in threads:
                with contextlib.suppress(ProcessLookupError):
                    os.setpriority(os.PRIO_PROCESS, thread, usual)


def _can_rise() -> bool:
    usual = os.getpriority(os.PRIO_PROCESS, 0)
    os.setpriority(os.PRIO_PROCESS, 0, _LOWEST)
    try:
        os.setpriority(os.PRIO_PROCESS, 0, usual)
    except PermissionError:
        return False
    return True
