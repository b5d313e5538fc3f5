"""A worker's start on a GPU, as far as that can be seen without one."""

import subprocess
import sys

from shardpoint_workers.snapshots.keeper import SnapshotKeeper
from tests.support.servers import wait_until

WITH_A_LISTED_GPU = """
from unittest.mock import MagicMock
import tensorflow as tf
from tensorflow.python.eager import context
from shardpoint.protocol.config import Config
from shardpoint.group.strategy import make_strategy

if not tf.config.list_physical_devices("GPU"):
    gpu = context.PhysicalDevice("/physical_device:GPU:0", "GPU")
    context.context()._physical_devices.append(gpu)
    context.context()._memory_growth_map[gpu] = None
    tf.distribute.MultiWorkerMirroredStrategy = lambda **options: (context.ensure_initialized(), MagicMock())[1]
gpus = tf.config.list_physical_devices("GPU")
make_strategy(Config(train="a:b", checkpoint={"url": "run"}, workers={"gpus": len(gpus)}), 0, "", None)
for gpu in gpus:
    tf.config.experimental.set_memory_growth(gpu, True)
"""


def test_the_usual_lines_for_memory_growth_do_not_raise():
    ended = subprocess.run([sys.executable, "-c", WITH_A_LISTED_GPU], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr


def test_a_keeper_tells_when_the_earlier_workers_have_exited(monkeypatch):
    for name in ("os.pidfd_open", "signal.pidfd_send_signal"):  # conda's Python has neither
        monkeypatch.delattr(name, raising=False)
    keeper = SnapshotKeeper()
    holder = [sys.executable, "-c", "memory = b'1' * (1 << 30); print(flush=True); input()"]
    with subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        worker.stdout.readline()
        keeper.watch_over(2, worker.pid)
        keeper.end_workers(1)
        keeper.end_workers(2, spared=[worker.pid])
        assert keeper.have_exited() and worker.poll() is None
        keeper.end_workers(2)
        wait_until(keeper.have_exited, "the exit")
        assert worker.poll() == -9


def test_a_keeper_does_not_wait_for_a_worker_that_is_gone_already():
    keeper = SnapshotKeeper()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as worker:
        keeper.watch_over(1, worker.pid)
    keeper.watch_over(2, worker.pid)
    keeper.end_workers(2)
    assert keeper.have_exited()
