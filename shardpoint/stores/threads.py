"""Threads for transfers, and for work that must give way to training."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

REMOTE_THREADS = 8
LOCAL_THREADS = min(8, os.cpu_count() or 1)


def give_way() -> None:
    """Lowers this thread's priority. Not to the lowest: a starved thread that holds the GIL stalls the step."""
    if sys.platform == "linux":  # elsewhere a priority is the whole process's
        with contextlib.suppress(OSError):
            thread = threading.get_native_id()
            os.setpriority(os.PRIO_PROCESS, thread, os.getpriority(os.PRIO_PROCESS, thread) + 10)


def in_parallel(function: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """Works like map. After a failure nothing more starts, and nothing is still running when it is raised."""
    if len(items) <= 1:
        return [function(item) for item in items]
    pool = ThreadPoolExecutor(threads, "shardpoint-transfer")
    try:
        try:
            results = pool.map(function, items)
        except RuntimeError:  # early releases of Python 3.12 start no thread once the script has ended
            pool.shutdown(cancel_futures=True)
            results = map(function, items)
        return list(results)
    finally:
        pool.shutdown(cancel_futures=True)


def in_background(work: Callable[[], R], name: str = "shardpoint-work", daemon: bool = True) -> Future[R]:
    """Unlike a pool's thread, a daemon that is stuck on a store does not keep the process from ending."""
    future: Future[R] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=name, daemon=daemon).start()
    return future
