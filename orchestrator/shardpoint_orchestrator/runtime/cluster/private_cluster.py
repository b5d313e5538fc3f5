"""A Ray cluster of one machine that lasts as long as its standard input is open.

It runs in a session of its own, so that a signal to the command's process group leaves the workers alive to save.
"""

import os
import signal
import sys

import ray


def main() -> None:
    address_out = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    try:
        context = ray.init(
            address="local",
            num_cpus=int(sys.argv[1]),
            include_dashboard=False,
            object_store_memory=256 << 20,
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
