"""How much memory the machine, and any container that this process is in, have left.

Pages in /dev/shm count against both, whatever room the file system itself has.
"""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path("/")
_USABLE_SHARE = 0.9  # Ray ends workers from 95% on


class Memory(NamedTuple):
    """Holds a limit on memory, in bytes. `used` leaves out cached files, which the kernel can drop."""

    limit: int
    used: int
    shared: int  # the part of `used` that is shared memory

    @property
    def room(self) -> float:
        return _USABLE_SHARE * self.limit - self.used


def require_room(size: int, total: int = 0) -> None:
    """Raises OSError unless `size` more bytes of shared memory fit now, and `total` bytes of it fit in all."""
    for memory in _limits():
        if size > memory.room or total > memory.room + memory.shared:
            raise OSError(
                f"{memory.used / 1e6:,.0f} MB are in use of the {memory.limit / 1e6:,.0f} MB of memory that the "
                f"container or machine has, and they need {max(size, total) / 1e6:,.0f} MB"
            )


def _figures(path: Path) -> dict[str, int]:
    return {name: int(number) for name, number in re.findall(r"^(\w+):?\s+(\d+)", path.read_text(), re.MULTILINE)}


def _limits() -> Iterator[Memory]:
    machine = {name: 1024 * number for name, number in _figures(ROOT / "proc/meminfo").items()}
    yield Memory(machine["MemTotal"], machine["MemTotal"] - machine["MemAvailable"], machine["Shmem"])
    for line in (ROOT / "proc/self/cgroup").read_text().splitlines():
        _, controllers, own = line.split(":", 2)
        if not controllers:  # version 2 of cgroups
            yield from _of_cgroups("", own, "memory.max", "memory.current", "")
        elif "memory" in controllers.split(","):
            yield from _of_cgroups("memory", own, "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


def _of_cgroups(mount: str, own: str, limit: str, usage: str, prefix: str) -> Iterator[Memory]:
    """A container sees only some of its cgroup's ancestors, and one without a limit has "max" or no such file."""
    for cgroup in (Path(own), *Path(own).parents):
        folder = ROOT / "sys/fs/cgroup" / mount / cgroup.relative_to("/")
        with contextlib.suppress(OSError, ValueError):
            stat = _figures(folder / "memory.stat")
            cached = stat[f"{prefix}active_file"] + stat[f"{prefix}inactive_file"]
            most, used = (int((folder / name).read_text()) for name in (limit, usage))
            yield Memory(most, used - cached, stat.get(f"{prefix}shmem", 0))


def resident(pid: int | str = "self", figure: str = "VmRSS") -> int:
    """Gives the bytes that a process has in memory, or 0 if that cannot be seen."""
    with contextlib.suppress(OSError):
        return 1024 * _figures(Path(f"/proc/{pid}/status")).get(figure, 0)
    return 0
