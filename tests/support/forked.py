"""Many workers in little time: forks of one process that has imported TensorFlow, with no Ray and no saves.

It runs a function of tests/programs.
"""

import json
import multiprocessing
import subprocess
import sys
from multiprocessing.connection import wait

from shardpoint.adapters import cluster, gather_order
from shardpoint.group.strategy import make_strategy
from shardpoint.protocol import messages as m
from shardpoint.protocol.config import Config
from shardpoint.protocol.worker import Settings
from shardpoint_workers.alone import Alone
from shardpoint_workers.function import load_function
from shardpoint_workers.network.ports import ReservedPort
from tests.support.servers import ROOT


class Uncoordinated(Alone):
    feed = None

    def __init__(self, rank, ports, barrier, config):
        self.rank, self._barrier = rank, barrier
        self._addresses = {seat: f"127.0.0.1:{port.number}" for seat, port in enumerate(ports)}
        self.strategy = make_strategy(config, rank, self._addresses[rank], threads=1)

    def connect(self):
        if len(self._addresses) > 1:
            cluster.take_place(self.strategy, self.rank, len(self._addresses))
            cluster.connect(self.strategy, self._addresses, attempt=1)
        self._barrier.wait()
        return gather_order.follow_replicas(self.strategy)

    def ask(self, request):
        self._barrier.wait()
        replies = {m.Ready: m.Proceed(False, None, None), m.SyncRequest: m.Decision(), m.Parked: m.GoOn(leave=False)}
        return replies.get(type(request))

    def send(self, message):
        pass

    tell = send

    def must_sync(self, step, wanted):
        return False


def work(function, rank, ports, devices, barrier, out):
    ports[rank].admit_server()
    config = Config(
        train="a:b", checkpoint={"url": f"{out}/run"}, workers={"count": len(ports), "cpu_devices": devices}
    )
    worker = Uncoordinated(rank, ports, barrier, config)
    worker.enter(lambda run: function(run, out), worker.strategy, Settings(config, len(ports)))


def main(reference, count, devices, out):
    function = load_function(f"tests.programs.{reference}", str(ROOT))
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
