"""A real MinIO on loopback."""

import contextlib
import os
import socket
import subprocess
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
KEY, SECRET = "test-access-key", "s3cr3t-Zq8vN2xLw4"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, what, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


def answers(url):
    with contextlib.suppress(OSError), urllib.request.urlopen(url, timeout=5):
        return True
    return False


@contextlib.contextmanager
def minio_server(folder, host="127.0.0.1"):
    """Gives its endpoint."""
    program = ROOT / ".tools/minio/bin/minio"
    assert program.exists(), "MinIO is not installed: run `make setup`"
    address = f"{host}:{free_port()}"
    quiet = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_API_REQUESTS_MAX": "1000"}
    environment = {**os.environ, **quiet, "MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
    command = [program, "server", "--quiet", "--address", address, folder]
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: answers(f"http://{address}/minio/health/cluster"), "MinIO")
            yield f"http://{address}"
        finally:
            process.kill()


@dataclass
class Bucket:
    name: str
    endpoint: str

    @classmethod
    def create(cls, endpoint, name):
        bucket = cls(name, endpoint)
        bucket.fs.mkdir(name)
        return bucket

    @property
    def url(self):
        return f"s3://{self.name}"

    @property
    def options(self):
        return {"endpoint_url": self.endpoint, "key": KEY, "secret": SECRET}

    @property
    def fs(self):
        import s3fs

        return s3fs.S3FileSystem(**self.options, use_listings_cache=False)
