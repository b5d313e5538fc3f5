"""Emulators of Azure Blob Storage and Google Cloud Storage, on loopback."""

import base64
import contextlib
import json
import os
import socket
import subprocess
import sys
import urllib.request
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.servers import ROOT, SECRET, free_port, wait_until

ACCOUNT, ACCOUNT_KEY = "tests", base64.b64encode(SECRET.encode()).decode()


def _listens(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


@contextlib.contextmanager
def _serving(command, **environment):
    port, quiet = free_port(), subprocess.DEVNULL
    with subprocess.Popen(
        [*command, str(port)], env={**os.environ, **environment}, stdout=quiet, stderr=quiet
    ) as server:
        try:
            wait_until(lambda: server.poll() is not None or _listens(port), command[0])
            assert server.poll() is None, f"{command} did not start"
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def azurite_server():
    program = ROOT / ".tools/azurite/node_modules/.bin/azurite-blob"
    if not program.exists():
        pytest.skip("Azurite is not installed: install Node.js, and run `make setup`")
    flags = ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--silent"]
    command = [program, *flags, "--blobHost", "127.0.0.1", "--blobPort"]
    return _serving(command, AZURITE_ACCOUNTS=f"{ACCOUNT}:{ACCOUNT_KEY}")


def gcs_server():
    return _serving([sys.executable, "-P", ROOT / "tests/support/gcs_emulator.py"])


@dataclass
class Container:
    """Its options have a SAS for this container's blobs, and no right over the account."""

    name: str
    endpoint: str

    @classmethod
    def create(cls, endpoint, name):
        cls(name, endpoint).client.create_container()
        return cls(name, endpoint)

    @property
    def url(self):
        return f"az://{self.name}"

    @property
    def client(self):
        from azure.storage.blob import ContainerClient

        key = {"account_name": ACCOUNT, "account_key": ACCOUNT_KEY}
        return ContainerClient(f"{self.endpoint}/{ACCOUNT}", self.name, key)

    @property
    def options(self):
        from azure.storage.blob import generate_container_sas

        expiry = datetime.now(UTC) + timedelta(days=1)
        sas = generate_container_sas(ACCOUNT, self.name, ACCOUNT_KEY, permission="rcwdl", expiry=expiry)
        return {"connection_string": f"BlobEndpoint={self.endpoint}/{ACCOUNT};SharedAccessSignature={sas}"}


@dataclass
class GcsBucket:
    name: str
    endpoint: str

    @classmethod
    def create(cls, endpoint, name):
        body, headers = json.dumps({"name": name}).encode(), {"Content-Type": "application/json"}
        urllib.request.urlopen(urllib.request.Request(f"{endpoint}/storage/v1/b", body, headers)).close()
        return cls(name, endpoint)

    @property
    def url(self):
        return f"gs://{self.name}"

    @property
    def options(self):
        return {"token": "anon", "project": "tests", "endpoint_url": self.endpoint}
