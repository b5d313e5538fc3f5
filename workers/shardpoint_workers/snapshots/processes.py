"""Linux's process descriptors. Unlike a process id, one can never come to mean another process.

The system calls are made by number, since conda's builds of Python lack `os.pidfd_open` and `signal.pidfd_send_signal`.
psutil will not do: it calls a process dead once its main thread is, while the others may still hold a GPU.
"""

import ctypes
import os
import select
import signal

_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434  # on x86 and ARM alike


def descriptor_of(pid: int) -> int:
    return _call(_PIDFD_OPEN, pid, 0)


def kill(process: int) -> None:
    _call(_PIDFD_SEND_SIGNAL, process, signal.SIGKILL, 0, 0)


def has_exited(process: int) -> bool:
    poll = select.poll()
    poll.register(process, select.POLLIN)
    return bool(poll.poll(0))


def _call(*numbers: int) -> int:
    result: int = ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_long, numbers))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
