import functools
import uuid

import pytest

from tests.support.hosts import BRIDGE, Hosts, make_bridge
from tests.support.runs import Project
from tests.support.servers import Bucket, minio_server


@pytest.fixture(scope="session")
def bridge():
    make_bridge()


@pytest.fixture(scope="session")
def minio(bridge, tmp_path_factory):
    with minio_server(tmp_path_factory.mktemp("minio"), BRIDGE) as server:
        yield server


@pytest.fixture
def hosts(bridge):
    made = Hosts()
    yield made
    made.kill_all()


@pytest.fixture
def project(tmp_path, minio):
    bucket = Bucket.create(minio, f"b{uuid.uuid4().hex}")
    return functools.partial(Project, tmp_path, address=Hosts.address, store=(bucket.url, bucket.options))


@pytest.fixture(scope="session")
def uninterrupted(bridge, tmp_path_factory):
    """The ending of two workers on one host, for some params."""

    @functools.cache
    def ending(**params):
        reference = Project(tmp_path_factory.mktemp("uninterrupted"), params=params)
        reference.run()
        return reference.ending()

    return ending
