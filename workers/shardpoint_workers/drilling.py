"""A worker's part in `shardpoint drill`: noting the program's Python numbers, dying and leaving at given steps."""

import json
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator, Mapping

import numpy as np

from shardpoint.group.ties import Ties
from shardpoint.protocol.messages import Average, LeaveWanted
from shardpoint.protocol.worker import Peers
from shardpoint.runs.log import read_log
from shardpoint.stores.store import open_store
from shardpoint_workers.frames import frame_at

_DEPTH, _ITEMS = 2, 1000  # of the containers and objects that are looked into


def after_step(peers: Peers, ties: Ties, is_first_attempt: bool, step: int) -> bool:
    """Tells whether the worker wants a sync point."""
    trial, config = peers.settings.trial, peers.settings.config
    assert trial is not None
    if not peers.rank:
        notes = {"numbers": dict(_python_numbers(config.train)), "has_own_numbers": ties.has_own_numbers}
        store = open_store(config.checkpoint.url, config.checkpoint.storage_options)
        store.write(f"notes/{step}.json", json.dumps(notes).encode())
        while 1 < step == trial.kill_after and not read_log(store).lineage():  # That save shows the state before.
            time.sleep(0.05)
    if step == trial.kill_after and is_first_attempt:
        peers.ask(Average({}))  # so that none is left to keep its Python values
        os.kill(os.getpid(), signal.SIGKILL)
    if step == trial.leave_after:
        peers.send(LeaveWanted())
    return step == trial.leave_after


def _python_numbers(train: str) -> Iterator[tuple[str, int | float]]:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        code = frame.f_code
        if frame_at(code.co_filename, 0, code.co_name, train).is_own:
            for place, values in ((frame.f_globals["__name__"], frame.f_globals), (code.co_name, frame.f_locals)):
                for name, value in list(values.items()):
                    found = () if name.startswith("__") else _within(name, value, train, _DEPTH)
                    yield from ((f"`{path}` in {place}", number) for path, number in found)


def _within(path: str, value: object, train: str, depth: int) -> Iterator[tuple[str, int | float]]:
    file = getattr(sys.modules.get(type(value).__module__), "__file__", None)
    is_record = type(value).__name__ == "SimpleNamespace" or (file and frame_at(file, 0, "", train).is_own)
    items: list[tuple[str, object]] = []
    if isinstance(value, int | float | np.integer | np.floating):
        yield path, int(value) if isinstance(value, int | np.integer) else float(value)
    elif isinstance(value, dict | list) and len(value) <= _ITEMS:
        pairs = value.items() if isinstance(value, Mapping) else enumerate(value)
        items = [(f"{path}[{key!r}]", one) for key, one in list(pairs)]
    elif is_record:
        items = [(f"{path}.{name}", one) for name, one in list(getattr(value, "__dict__", {}).items())]
    for name, one in items if depth else ():
        yield from _within(name, one, train, depth - 1)
