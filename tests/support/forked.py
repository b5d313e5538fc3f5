"""Many workers in little time: forks of one process that has imported TensorFlow, with no Ray and no saves.

It runs a function of tests/programs.
"""

import json
import multiprocessing
import subprocess
import sys
from multiprocessing.connection import wait
from types import SimpleNamespace

from shardpoint.format.manifest import Layout
from shardpoint.protocol import messages as m
from shardpoint.protocol.worker import ENDLESS, Settings
from shardpoint.run import Run, enter
from shardpoint_workers.function import load_function
from shardpoint_workers.messages import Devices
from shardpoint_workers.ports import ReservedPort
from shardpoint_workers.strategy import make_strategy
from tests.support.servers import ROOT


class Uncoordinated:
    def __init__(self, rank, barrier):
        self.rank, self._barrier = rank, barrier

    def ask(self, request):
        self._barrier.wait()
        replies = {m.Ready: m.Proceed(False, None, None), m.SyncRequest: m.Decision(), m.Parked: m.GoOn(leave=False)}
        return replies.get(type(request))

    def send(self, message):
        pass

    tell = answer_with = send
    asked = 0

    def must_sync(self, step, wanted):
        return False

    def buffers(self):
        return []


def work(function, rank, ports, devices, barrier, out):
    ports[rank].admit_server()
    addresses = [f"127.0.0.1:{port.number}" for port in ports]
    strategy = make_strategy(
        SimpleNamespace(devices=Devices(devices, threads=1), addresses=addresses, rank=rank, peer_timeout=99)
    )
    settings = Settings(Layout(workers=len(ports), devices=devices), f"{out}/run", {}, ENDLESS)
    enter(Run(strategy, Uncoordinated(rank, barrier), settings), function, {"out": out})


def main(reference, count, devices, out):
    function = load_function(reference, str(ROOT / "tests/programs"))
    context = multiprocessing.get_context("fork")
    ports, barrier = [ReservedPort() for _ in range(int(count))], context.Barrier(int(count))
    workers = [
        context.Process(target=work, args=(function, rank, ports, int(devices), barrier, out), daemon=True)
        for rank in range(int(count))
    ]
    for worker in workers:
        worker.start()
    while (alive := [one.sentinel for one in workers if one.is_alive()]) and not any(one.exitcode for one in workers):
        wait(alive)
    sys.exit(any(one.exitcode for one in workers))


def forked(reference, folder, count, devices=1):
    """Gives each worker's one note."""
    folder.mkdir(exist_ok=True)
    subprocess.run([sys.executable, "-m", __name__, reference, str(count), str(devices), folder], cwd=ROOT, check=True)
    return [json.loads((folder / f"notes-{rank}.jsonl").read_text()) for rank in range(count)]


if __name__ == "__main__":
    main(*sys.argv[1:])
