"""Whether this host can reach the servers of the workers."""

import asyncio
import contextlib
import os
from collections.abc import Sequence

from shardpoint.protocol.messages import NO_ANSWER

CONNECT_SECONDS = 2.5  # which leaves room for one packet to be lost
_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])  # with an empty frame of settings


def faults(addresses: Sequence[str]) -> dict[int, str]:
    """A server answers a greeting whatever its Python is doing. For a frozen process only the kernel would accept."""

    async def greet(host: str, port: str) -> None:
        reader, writer = await asyncio.open_connection(host, port)
        with contextlib.closing(writer):
            writer.write(_GREETING)
            await reader.read(1)

    async def fault(address: str) -> str | None:
        host, _, port = address.rpartition(":")
        try:
            await asyncio.wait_for(greet(host.strip("[]"), port), CONNECT_SECONDS)
        except OSError as error:
            return os.strerror(error.errno).lower() if error.errno else NO_ANSWER
        return None

    async def of_all() -> list[str | None]:
        return await asyncio.gather(*map(fault, addresses))

    return {position: why for position, why in enumerate(asyncio.run(of_all())) if why}
