"""Where `cache(path)` writes. TensorFlow lets one process write a cache, and its lock file outlives a kill."""

import contextlib
import fcntl
import glob
import itertools
import os

import tensorflow as tf


class CacheFiles:
    """Holds a prefix that begins with the path, and that no other live process writes, for as long as it exists.

    The prefix names the worker and the number of workers, since each may cache another part of the data.
    """

    def __init__(self, path: str, rank: int, workers: int) -> None:
        self._held = contextlib.ExitStack()
        self.prefix = own = f"{path}-worker-{rank}-of-{workers}"
        if "://" not in path:
            os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
            places = itertools.chain([own], (f"{own}-also-{number}" for number in itertools.count(1)))
            self.prefix = next(filter(self._take, places))
        # A spare place was last used by whoever found the first one taken, perhaps for other data.
        for pattern in ("_[0-9]*", *[".index", ".data-*"] * (self.prefix != own)):
            for left in tf.io.gfile.glob(glob.escape(self.prefix) + pattern):
                tf.io.gfile.remove(left)

    def _take(self, prefix: str) -> bool:
        file = self._held.enter_context(open(f"{prefix}.in-use", "w"))  # noqa: SIM115
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def __del__(self) -> None:
        self._held.close()


def is_complete(path: str) -> bool:
    return bool(tf.io.gfile.exists(f"{path}.index"))
