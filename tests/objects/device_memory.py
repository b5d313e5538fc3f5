"""A program that prints how much of a device's memory a save takes, over the size of the table that it saves.

Its arguments are the device and a folder. XLA_CPU keeps no count of its memory, so the process's count is taken. That
means something only in a process that does nothing else, and whose allocator gives back at once what is freed.
"""

import re
import sys
from pathlib import Path

import shardpoint
from shardpoint.adapters.handles import read_replica
from shardpoint.objects.tensors import fingerprint
from tests.support.tensorflow import tf, variables_on

ROWS, WIDTH = 100_000, 128


def memory_since_last_asked(device):
    if "GPU" in device:
        found = tf.config.experimental.get_memory_info(device)
        tf.config.experimental.reset_memory_stats(device)
        return found
    sizes = dict(re.findall(r"(VmRSS|VmHWM):\s*(\d+)", Path("/proc/self/status").read_text()))
    Path("/proc/self/clear_refs").write_text("5")
    return {"current": int(sizes["VmRSS"]) * 1024, "peak": int(sizes["VmHWM"]) * 1024}


def main(device, folder):
    with variables_on(device):
        table = tf.Variable(tf.zeros((ROWS, WIDTH)))
    with shardpoint.Checkpointer(folder) as checkpointer:
        for step, row in ((1, 1), (2, 7)):  # the first save makes the buffer on the host, and XLA compiles its ops
            table.scatter_add(tf.IndexedSlices(tf.ones((1, WIDTH)), tf.constant([row])))
            before = memory_since_last_asked(device)
            checkpointer.save(step, {"table": table})
            fingerprint(read_replica(table))
            checkpointer.wait()
        print((memory_since_last_asked(device)["peak"] - before["current"]) / (ROWS * WIDTH * 4))


if __name__ == "__main__":
    main(*sys.argv[1:])
