"""One contender's timings, in a process of its own. It takes its task as JSON, and prints its results as JSON."""

import json
import os
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks import contenders


def timed(*actions: Callable[[], object]) -> float:
    began = time.perf_counter()
    for action in actions:
        action()
    return time.perf_counter() - began


def memory(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1000


def peak_growth(*actions: Callable[[], object]) -> float:
    """In MB."""
    Path("/proc/self/clear_refs").write_text("5")
    before = memory("VmRSS")
    timed(*actions)
    return memory("VmHWM") - before


def warm_pages(scratch: str, size: int) -> None:
    """On a virtual machine a page's first use can cost more than all that is measured here."""
    with open(f"{scratch}/warm", "wb") as file:
        for _ in range(size >> 24):
            file.write(bytes(1 << 24))
    os.unlink(f"{scratch}/warm")


def main(name: str, shapes: list[list[int]], url: str, options: dict[str, str], stalls: bool, repeats: int) -> None:
    import numpy as np

    contender = getattr(contenders, name)([tuple(shape) for shape in shapes], url, options)
    size = 4 * sum(int(np.prod(shape)) for shape in shapes)
    step = statistics.median([timed(contender.step) for _ in range(6)][1:])
    contender.prepare()
    results = {
        "save memory": [peak_growth(contender.begin, contender.finish)],
        "restore memory": [peak_growth(contender.restore)],
    }

    def wait() -> None:
        time.sleep(1)

    for _ in range(repeats):
        measured = {}
        contender.step()
        for kind, before_step in ({"waiting": [wait], "busy": []} if stalls else {}).items():
            contender.prepare()
            warm_pages(options["scratch"], 2 * size)
            measured[kind] = timed(contender.begin, *before_step, contender.step) - step - len(before_step)
            contender.finish()
        contender.prepare()
        warm_pages(options["scratch"], 2 * size)
        measured["save"] = timed(contender.begin, contender.finish, contender.step) - step
        measured["restore"] = timed(contender.restore, contender.step) - step
        for kind, seconds in measured.items():
            results.setdefault(kind, []).append(seconds)
    print(json.dumps(results), flush=True)


if __name__ == "__main__":
    main(**json.load(sys.stdin))
    os._exit(0)
