"""How a training function writes down what each worker saw, and how it is told to fail."""

import hashlib
import json
import os
import signal
import threading
import time
from pathlib import Path

import keras
import numpy as np


def local(variable):
    value = variable.value if isinstance(variable, keras.Variable) else variable
    return np.asarray(getattr(value, "_values", [value])[0])


def digest(variables):
    return hashlib.sha256(b"".join(local(variable).tobytes() for variable in variables)).hexdigest()[:16]


def in_this_process(owner, name, replacement):
    """Where threads stand in for processes, the replacement holds only for those of the caller's."""
    stock, process = getattr(owner, name), _process()
    setattr(owner, name, lambda *args: (replacement if _process() is process else stock)(*args))


def _process():
    return getattr(threading.current_thread(), "actor", None)


def hang(*_):
    while not getattr(_process(), "is_dead", False):
        time.sleep(0.05)
    raise OSError("the process is gone")


class Notes:
    """`out/orders.json` maps a step to what one worker does before it, once."""

    def __init__(self, run, out):
        self.run, self.out = run, Path(out)

    def write(self, kind, **fields):
        with open(self.out / f"notes-{self.run.rank}.jsonl", "a") as file:
            common = {"rank": self.run.rank, "workers": self.run.world_size, "step": self.run.step, "pid": os.getpid()}
            file.write(json.dumps({"kind": kind, "time": time.time(), **common, **fields}) + "\n")

    def obey(self, within=""):
        """An order for another place within the step has that before its number."""
        orders = json.loads((self.out / "orders.json").read_text())
        action, rank = orders.get(f"{within}{self.run.step}", (None, None))
        time.sleep(orders.get("seconds a step", 0))
        done = self.out / f"done-{self.run.step}"
        if rank != self.run.rank or (done.exists() and action != "always die"):
            return None
        self.write("order", action=action)
        done.touch()
        if action in ("die", "always die", "freeze"):
            os.kill(os.getpid(), signal.SIGSTOP if action == "freeze" else signal.SIGKILL)
        if action == "raise":
            raise ValueError(f"a bug, beside {os.environ.get('MY_TOKEN')}")
        while action == "pause" and not (self.out / f"go-{self.run.step}").exists():
            time.sleep(0.02)
        if action in ("save", "stop"):
            getattr(self.run, action)()
        if action == "block writes":  # as on a hard NFS mount whose server is gone
            in_this_process(os, "fsync", hang)
        return action
