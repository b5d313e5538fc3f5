"""A Ray cluster of one machine that lasts as long as its standard input is open.

It runs in a session of its own, so that a signal to the command's process group leaves the workers alive to save.
"""

import os
import shutil
import signal
import sys

import ray

# Ray Data needs CPUs that the workers do not hold, and room for its blocks. Snapshots need most of the shared memory.
_SPARE_CPUS = 2
_LEAST_STORE_BYTES, _MOST_STORE_BYTES = 256 << 20, 2 << 30


def main() -> None:
    address_out = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for number in (signal.SIGUSR1, signal.SIGUSR2):  # A scheduler may send these to every process of a job.
        signal.signal(number, signal.SIG_IGN)
    held = int(sys.argv[1])
    shared = shutil.disk_usage("/dev/shm").total if os.path.isdir("/dev/shm") else 0
    try:
        context = ray.init(
            address="local",
            num_cpus=held + max((os.cpu_count() or 1) - held, _SPARE_CPUS),
            include_dashboard=False,
            object_store_memory=min(max(shared // 8, _LEAST_STORE_BYTES), _MOST_STORE_BYTES),
            log_to_driver=False,
        )
        print(context.address_info["gcs_address"], file=address_out, flush=True)
        sys.stdin.read()
    except Exception as error:
        print(error, file=sys.stderr, flush=True)
    finally:
        os.killpg(0, signal.SIGKILL)  # nothing in the cluster has anything to save


if __name__ == "__main__":
    main()
