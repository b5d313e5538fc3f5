"""The servers that tests share, and an environment in which nothing reaches beyond this machine."""

import gc
import os
import uuid

import pytest

from tests.support.offline import stay_offline

stay_offline()

from hypothesis import HealthCheck, settings  # noqa: E402

from tests.support.clouds import Container, GcsBucket, azurite_server, gcs_server  # noqa: E402
from tests.support.servers import Bucket, minio_server  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
# XLA_CPU has memory of its own, as an accelerator has. A worker sets the second flag for itself.
os.environ["TF_XLA_FLAGS"] = "--tf_xla_enable_xla_devices --tf_xla_enable_lazy_compilation=false"


def pytest_collection_finish():
    """As in a worker, the collector leaves alone what the imports have made."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_addoption(parser):
    parser.addoption("--device", help="make device:XLA_CPU:0 or GPU:0 the default device")


@pytest.fixture(autouse=True)
def _on_the_chosen_device(request):
    if not (device := request.config.getoption("--device")):
        yield
        return
    if "XLA" in device and (mark := request.node.get_closest_marker("not_on_xla")):
        pytest.skip(mark.args[0])
    from tests.support.tensorflow import default_device

    with default_device(device):
        yield


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with minio_server(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def bucket(minio):
    return Bucket.create(minio, f"b{uuid.uuid4().hex}")


@pytest.fixture(scope="session")
def azurite():
    with azurite_server() as server:
        yield server


@pytest.fixture
def container(azurite):
    return Container.create(azurite, f"c{uuid.uuid4().hex}")


@pytest.fixture(scope="session")
def gcs_emulator():
    with gcs_server() as server:
        yield server


@pytest.fixture
def gcs_bucket(gcs_emulator):
    return GcsBucket.create(gcs_emulator, f"g{uuid.uuid4().hex}")


@pytest.fixture(params=["disk", "bucket", "container", "gcs_bucket"], ids=["disk", "s3", "azure", "gcs"])
def place(request, tmp_path):
    """A folder's URL and its storage options, on each store that really runs here."""
    if request.param == "disk":
        return str(tmp_path), {}
    bucket = request.getfixturevalue(request.param)
    return bucket.url, bucket.options
