"""Real runs: the real command, on real Ray clusters."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

import shardpoint
from tests.support.cli import COMMAND
from tests.support.servers import ROOT, free_port, wait_until

BIN = Path(sys.executable).parent
PROGRAMS = ROOT / "tests/programs"


@dataclass
class Cluster:
    address: str
    dashboard: str
    metrics: str
    folder: Path
    pid: int


@contextlib.contextmanager
def head_node():
    """`ray start --head`, with more logical CPUs than there are, and GPUs and TPUs that are only numbers."""
    port, dashboard, metrics = free_port(), free_port(), free_port()
    with tempfile.TemporaryDirectory(
        prefix="ray", dir="/tmp", ignore_cleanup_errors=True
    ) as folder:  # short, for its sockets
        options = {
            "port": port,
            "dashboard-port": dashboard,
            "num-cpus": 6,
            "num-gpus": 4,
            "temp-dir": folder,
            "resources": '{"TPU": 4}',
        }
        options |= {
            "object-store-memory": 200 << 20,
            "dashboard-agent-listen-port": free_port(),
            "ray-client-server-port": free_port(),
        }
        options |= {"metrics-export-port": metrics, "min-worker-port": 0, "max-worker-port": 0}
        command = [BIN / "ray", "start", "--head", "--block", *(f"--{name}={value}" for name, value in options.items())]
        environment = {
            **os.environ,
            "PATH": f"{BIN}:{os.environ['PATH']}",
            "RAY_prestart_worker_first_driver": "0",
            "RAY_enable_worker_prestart": "0",
        }
        with (
            open(Path(folder, "head.log"), "w") as log,
            subprocess.Popen(
                command, env=environment, stdout=log, stderr=log, cwd=folder, start_new_session=True
            ) as head,
        ):
            try:
                wait_until(
                    lambda: head.poll() is not None or "Ray runtime started" in Path(log.name).read_text(), "Ray"
                )
                assert head.poll() is None, Path(log.name).read_text()
                yield Cluster(
                    f"127.0.0.1:{port}",
                    f"http://127.0.0.1:{dashboard}",
                    f"http://127.0.0.1:{metrics}/metrics",
                    Path(folder),
                    head.pid,
                )
            finally:
                end_all(descendants(head.pid))


def descendants(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    return []


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def titled(processes, title):
    """Those of our own processes that are Ray actors of a class."""
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            found += [process] * "".join(process.cmdline()).startswith(f"ray::{title}")
    return found


def snapshots_held(processes):
    """How many buffers each keeper among these has open, if any."""
    counts = {}
    for keeper in titled(processes, "Keeper"):
        with contextlib.suppress(OSError):
            files = {os.readlink(link) for link in Path(f"/proc/{keeper.pid}/fd").iterdir()}
            counts[keeper] = sum(file.startswith("/dev/shm/#") for file in files)
    return {keeper: count for keeper, count in counts.items() if count}


def shared_bytes(coordinator):
    """Of the snapshots that its keepers hold."""
    sizes = {}
    for keeper in titled(descendants(coordinator.pid), "Keeper"):
        for link in Path(f"/proc/{keeper.pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                if os.readlink(link).startswith("/dev/shm/#"):
                    sizes[link.stat().st_ino] = link.stat().st_size
    return sum(sizes.values())


def end_all(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def reference(function):
    """Finds the module of a function that is named without one."""
    modules = (path.stem for path in PROGRAMS.glob("*.py") if f"\ndef {function}(run" in path.read_text())
    return function if ":" in function else f"{next(modules)}:{function}"


class Project:
    """A user's folder, with a config and the modules of tests/programs in it."""

    package = "programs."

    def __init__(self, folder, function="everything", address=None, store=None, **config):
        self.folder, self.out = folder / "project", folder / "out"
        self.folder.mkdir(parents=True)
        self.out.mkdir()
        shutil.copytree(PROGRAMS, self.folder / "programs", ignore=shutil.ignore_patterns("__pycache__"))
        self.url, self.options = store or (str(folder / "run"), {})
        self.config = self.folder / "run.yaml"
        values = {
            "train": self.package + reference(function),
            "steps": 30,
            "workers": {"count": 2},
            **config,
        }
        values["params"] = {"out": str(self.out), **config.get("params", {})}
        values["checkpoint"] = {
            "url": self.url,
            "storage_options": self.options,
            "every": 10,
            **config.get("checkpoint", {}),
        }
        values["recovery"] = {"standby": False, **config.get("recovery", {})}
        self.config.write_text(json.dumps(values, indent=1))
        self.environment = {**os.environ, **({"RAY_ADDRESS": address} if address else {})}
        self.process, self._log = None, folder / "log"
        self.order({})

    def order(self, orders):
        (self.out / "orders.new").write_text(json.dumps(orders))
        (self.out / "orders.new").replace(self.out / "orders.json")

    @contextlib.contextmanager
    def running(self, *overrides, command=("run",), wrapper=()):
        arguments = [*wrapper, COMMAND, *command, self.config, *(f"--set={override}" for override in overrides)]
        with open(self._log, "w") as log:
            self.process = subprocess.Popen(
                arguments, env=self.environment, stdout=log, stderr=log, cwd=self.folder, start_new_session=True
            )
        try:
            yield self.process
        finally:
            end_all(descendants(self.process.pid) if self.process.poll() is None else [])
            self.process.wait()

    @property
    def log(self):
        return self._log.read_text()

    def exits(self, code=0):
        assert self.process.wait(300) == code, self.log
        return self.log

    def run(self, *overrides, code=0, command=("run",)):
        with self.running(*overrides, command=command):
            return self.exits(code)

    def until(self, condition, what):
        def check():
            has_ended = self.process.poll() is not None
            result = condition()
            assert result or not has_ended, f"it ended before {what}:\n{self.log}"
            return result

        return wait_until(check, what)

    def says(self, text, times=1):
        self.until(lambda: self.log.count(text) >= times, repr(text))

    def reaches(self, step):
        """The step of an order."""
        self.until((self.out / f"done-{step}").exists, f"step {step}")

    def release(self, step):
        (self.out / f"go-{step}").touch()

    def signal_group(self, number=signal.SIGTERM):
        os.killpg(self.process.pid, number)

    def notes(self, kind):
        lines = (line for path in self.out.glob("notes-*.jsonl") for line in path.read_text().splitlines(keepends=True))
        found = (json.loads(line) for line in lines if line.endswith("\n"))
        return sorted((note for note in found if note["kind"] == kind), key=lambda note: note["time"])

    def last(self, kind):
        """Of each worker of the latest attempt."""
        notes = self.notes(kind)
        by_rank = {note["rank"]: note for note in notes}
        return [by_rank[rank] for rank in range(notes[-1]["workers"])]

    def ending(self):
        return [{key: value for key, value in note.items() if key not in ("time", "pid")} for note in self.last("end")]

    def examples(self):
        """What each step saw the last time that it was done, with the seeds."""
        steps = {}
        for note in self.notes("step"):
            shares = steps.setdefault(note["step"], {})
            steps[note["step"]] = {
                **(shares if shares.get("of") == note["workers"] else {}),
                "of": note["workers"],
                note["rank"]: note["examples"],
            }
        return [
            [item for rank in range(steps[step]["of"]) for item in steps[step].get(rank, ())] for step in sorted(steps)
        ]

    def checkpoints(self):
        return shardpoint.checkpoints(self.url, storage_options=self.options)


def counted_head(run):
    """Its step, having checked that its weights and its Python state are of that step."""
    stored, step = shardpoint.open_checkpoint(run.url, storage_options=run.options), run.checkpoints()[-1].step
    assert (stored["module/weights/.ATTRIBUTES/VARIABLE_VALUE"][...] == step).all()
    assert stored["state/.ATTRIBUTES/py_state"][...].item() == b'{"n": %d}' % (1000 + step)
    return step


def is_finite(run):
    stored = shardpoint.open_checkpoint(run.url, storage_options=run.options)
    return all(
        np.isfinite(one[...]).all() for key, one in stored.items() if one.dtype.kind == "f" and "best" not in key
    )
