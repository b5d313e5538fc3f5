"""Whether this host can reach the servers of the workers."""

import asyncio
import os
from collections.abc import Sequence

CONNECT_SECONDS = 2.5  # which leaves room for one packet to be lost


def faults(addresses: Sequence[str]) -> dict[int, str]:

    async def fault(address: str) -> str | None:
        host, _, port = address.rpartition(":")
        try:
            _, writer = await asyncio.wait_for(asyncio.open_connection(host.strip("[]"), port), CONNECT_SECONDS)
        except OSError as error:
            return os.strerror(error.errno).lower() if error.errno else "no answer"
        writer.close()
        return None

    async def of_all() -> list[str | None]:
        return await asyncio.gather(*map(fault, addresses))

    return {position: why for position, why in enumerate(asyncio.run(of_all())) if why}
