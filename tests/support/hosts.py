"""Several hosts on one machine, each with its own address, processes and /dev/shm, on a bridge with no route out."""

import json
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support.runs import BIN
from tests.support.servers import wait_until

BRIDGE = "10.77.0.1"  # the tests' own address
NUMBERS = range(1, 6)


def ip(command, host=None):
    subprocess.run([*(host.wrapper if host else ()), "ip", *command.split()], check=True)


def make_bridge():
    links = json.loads(subprocess.check_output(["ip", "-json", "link"]))
    if any("UP" in link["flags"] and link["ifname"] != "lo" for link in links):
        pytest.fail("these tests need a network of their own: run `make test-cluster` as root")
    for command in ("link set lo up", "link add br0 type bridge", f"addr add {BRIDGE}/24 dev br0"):
        ip(command)
    ip("link set br0 address 02:77:00:00:00:00 up")


class Host:
    def __init__(self, number, shm):
        self.number, self.name, self.address = number, f"h{number}", f"{BRIDGE}{number}"
        self.folder = Path(tempfile.mkdtemp(prefix="host"))
        names = [f"{BRIDGE}{n} h{n}" for n in NUMBERS]
        (self.folder / "hosts").write_text("\n".join(["127.0.0.1 localhost", *names, ""]))
        folder = shlex.quote(str(self.folder))
        boot = f"""hostname {self.name} && mount -t tmpfs -o size={shm} shm /dev/shm && mount --bind {folder} /mnt &&
            mount --bind /mnt/hosts /etc/hosts && touch /mnt/up && while :; do sleep 1000 & wait; done"""
        spaces = ["--net", "--mount", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
        self._outer = subprocess.Popen(["unshare", *spaces, "bash", "-c", boot], stderr=subprocess.DEVNULL)
        wait_until((self.folder / "up").exists, self.name, 20)
        (self._init,) = psutil.Process(self._outer.pid).children()
        settings = ["TMPDIR=/mnt", "RAY_TMPDIR=/mnt", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=1", "RAY_worker_niceness=0"]
        self.wrapper = ["nsenter", f"--target={self._init.pid}", "-n", "-m", "-u", "-p", "--wd=.", "env", *settings]

        self._link = f"v{self._init.pid}"
        ip(f"link add {self._link} type veth peer name eth0 address 02:77:00:00:00:0{number} netns {self._init.pid}")
        ip(f"link set {self._link} master br0 up")
        for command in ("link set lo up", f"addr add {self.address}/24 dev eth0", "link set eth0 up"):
            ip(command, self)
        for other in (0, *NUMBERS):  # so that a silent host gives time-outs, as it does behind a router
            self.reach(other)

    def reach(self, number, can=True):
        """Whether its packets arrive at a host. 0 is the tests' own, where the store is."""
        hardware = f"02:77:00:00:00:0{number}" if can else "02:77:ff:ff:ff:ff"
        ip(f"neigh replace {BRIDGE}{number or ''} lladdr {hardware} dev eth0 nud permanent", self)

    def go_silent(self):
        ip(f"link set {self._link} nomaster")

    def start_ray(self, *options, **environment):
        common = [f"--node-ip-address={self.address}", "--object-store-memory=80000000"]
        quiet = {"RAY_raylet_start_wait_time_s": "60", "RAY_enable_worker_prestart": "0", **environment}
        with open(self.folder / "ray.log", "a") as log:
            command = [*self.wrapper, BIN / "ray", "start", *common, *options]
            return subprocess.Popen(command, stdout=log, stderr=log, env={**os.environ, **quiet})

    def kill(self):
        if self._outer.poll() is None:
            self._init.kill()
            self._outer.wait()
            subprocess.run(["ip", "link", "delete", self._link], capture_output=True)
            shutil.rmtree(self.folder, ignore_errors=True)


class Hosts(dict):
    """By number. Host 1 is the head, and has no room for a worker."""

    address = f"{BRIDGE}1:6379"

    def start_head(self, *options, **environment):
        self[1] = Host(1, "1g")
        options = "--head", "--port=6379", "--num-cpus=0", "--include-dashboard=false", *options
        self._await({1: self[1].start_ray(*options, **environment)})

    def join(self, *numbers, shm="1g", cpus=1):
        self.update({number: Host(number, shm) for number in numbers})
        self._await({n: self[n].start_ray(f"--address={self.address}", f"--num-cpus={cpus}") for n in numbers})

    def _await(self, starts):
        for number, start in starts.items():
            assert start.wait(200) == 0, (self[number].folder / "ray.log").read_text()

    def kill_all(self):
        for host in self.values():
            host.kill()
