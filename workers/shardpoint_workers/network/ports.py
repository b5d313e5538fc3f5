"""A port for TensorFlow's server that no other worker on the node can draw meanwhile."""

import contextlib
import random
import socket
import sys

# Above Ray's ports and below those that the kernel hands out, so that nothing else is given one by chance.
PORTS = range(20_000, 32_000)


class ReservedPort:
    """Holds a socket that is bound and does not listen. Keep it until TensorFlow has bound the port too.

    On Linux, a socket may share a port if both it and the holder allow reuse. TensorFlow's does, and that of another
    worker that looks for a port does not.
    """

    def __init__(self, ports: range = PORTS) -> None:
        self._socket = socket.socket()
        for number in random.SystemRandom().sample(ports, len(ports)):
            with contextlib.suppress(OSError):
                self._socket.bind(("", number))
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                self.number = number
                return
        raise OSError(f"every port from {ports[0]} to {ports[-1]} is in use")

    def admit_server(self) -> None:
        if sys.platform != "linux":  # where the port cannot be shared
            self._socket.close()
