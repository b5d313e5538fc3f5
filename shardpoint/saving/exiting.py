"""A script that ends with a save under way waits for it, and fails if it does."""

import atexit
import concurrent.futures.thread  # noqa: F401  (its own exit hook must be older than ours, and so run later)
import os
import sys
import threading

from shardpoint.saving.saver import Saver

_unwaited: set[Saver] = set()
_failures: list[Exception] = []


def wait_at_exit(saver: Saver) -> None:
    _unwaited.add(saver)


def wait_now(saver: Saver) -> None:
    try:
        saver.wait()
    except Exception:
        _unwaited.discard(saver)
        raise
    _unwaited.discard(saver)


def _wait_for_all() -> None:
    for saver in list(_unwaited):
        try:
            saver.wait()
        except Exception as error:
            _failures.append(error)
            print(f"shardpoint: the last save failed: {error}", file=sys.stderr)


def _set_exit_status() -> None:
    if _failures:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)  # an exit hook has no other way to change it


def _leave_to_parent() -> None:
    """A forked child has none of the threads, so it would wait for ever."""
    for saver in _unwaited:
        saver.forget()
    _unwaited.clear()


# By the time that atexit runs, thread pools refuse new work, and an upload needs them.
threading._register_atexit(_wait_for_all)  # type: ignore[attr-defined]
atexit.register(_set_exit_status)
os.register_at_fork(after_in_child=_leave_to_parent)
