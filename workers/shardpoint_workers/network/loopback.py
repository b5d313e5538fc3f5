"""Keeping other hosts out of TensorFlow's server, which listens on all interfaces whatever it is told."""

import contextlib
import ipaddress
import os
import socket
import threading
from collections.abc import Iterator

from shardpoint.errors import UsageError
from shardpoint.stores.threads import in_background

_LOOK_SECONDS = 0.002


@contextlib.contextmanager
def confined(port: int) -> Iterator[None]:
    """The block must start the server. A thread looks for the socket meanwhile, so that it is never open for long."""

    def watch() -> None:
        while not (_confine(port) or has_ended.wait(_LOOK_SECONDS)):
            pass

    has_ended = threading.Event()
    in_background(watch)
    try:
        yield
    finally:
        has_ended.set()
    try:
        if not _confine(port):
            raise OSError(f"nothing listens on port {port}")
    except (OSError, AttributeError) as error:  # only Linux has these calls
        raise UsageError(
            f"TensorFlow's server cannot be closed to other hosts here: {error}. Use one worker, with cpu_devices or "
            "gpus for more replicas. On a network that you trust, you can also start Ray yourself and set RAY_ADDRESS"
        ) from error


def _confine(port: int) -> bool:
    """Gives whether the server is listening. A stranger who got in before that was bound to loopback is cut off."""
    is_listening = False
    for found in _sockets(port):
        if found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            if not found.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16):
                found.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
            is_listening = True
            continue
        with contextlib.suppress(OSError):
            if not ipaddress.ip_address(found.getpeername()[0].removeprefix("::ffff:")).is_loopback:
                found.shutdown(socket.SHUT_RDWR)
    return is_listening


def _sockets(port: int) -> Iterator[socket.socket]:
    for name in os.listdir("/proc/self/fd"):
        try:
            descriptor = os.dup(int(name)) if os.readlink(f"/proc/self/fd/{name}").startswith("socket:") else None
        except OSError:  # it has just been closed
            continue
        if descriptor is None:
            continue
        try:
            found = socket.socket(fileno=descriptor)
        except OSError:
            os.close(descriptor)
            continue
        with found:
            if found.family in (socket.AF_INET, socket.AF_INET6) and found.getsockname()[1] == port:
                yield found
