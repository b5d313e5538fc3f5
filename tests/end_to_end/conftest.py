import functools

import pytest
from ray.cluster_utils import Cluster

from tests.support.runs import Project, head_node


@pytest.fixture(scope="session")
def cluster():
    with head_node() as head:
        yield head


@pytest.fixture
def project(tmp_path, cluster):
    return functools.partial(Project, tmp_path, address=cluster.address)


@pytest.fixture(scope="session")
def uninterrupted(tmp_path_factory, cluster):
    """Thirty steps on two workers, which every other way of getting there is compared with."""
    reference = Project(tmp_path_factory.mktemp("uninterrupted"), address=cluster.address)
    for name in ("workers.py", "orchestrator.py"):  # names that a project may well have
        (reference.folder / name).write_text("raise ImportError('this is the project, not Shardpoint')")
    reference.run()
    return reference


@pytest.fixture
def nodes():
    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000, "health_check_failure_threshold": 3}
    cluster = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False, "_system_config": quick})
    yield cluster
    cluster.shutdown()
