"""Placement is tested with Ray's logical resources. Training needs the real devices, and is skipped without them."""

import queue

import pytest
import ray

from shardpoint.protocol.config import Workers
from shardpoint.runs.retention import Retention
from shardpoint.runs.writer import Writer
from shardpoint.stores.store import open_store
from shardpoint_orchestrator.runtime.cluster import ray_private
from shardpoint_orchestrator.runtime.cluster.keepers import Keepers
from shardpoint_orchestrator.runtime.cluster.reservations import Reservations, Standbys
from shardpoint_orchestrator.runtime.threads import TaskQueue
from shardpoint_workers.environment import Forwarded
from shardpoint_workers.messages import Program
from tests.support.runs import Project
from tests.support.tensorflow import tf

GPUS, TPUS = (len(tf.config.list_physical_devices(kind)) for kind in ("GPU", "TPU"))


@pytest.fixture
def driver(cluster, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    with ray.init(cluster.address, log_to_driver=False):
        yield


@pytest.mark.parametrize(
    ("kind", "count", "each", "variable"), [("gpus", 2, 2, "CUDA_VISIBLE_DEVICES"), ("tpus", 1, 2, "TPU_VISIBLE_CHIPS")]
)
def test_each_worker_sees_its_own_accelerators(driver, tmp_path, kind, count, each, variable):
    events = queue.SimpleQueue()
    lane = TaskQueue(events.put)
    keepers = Keepers(Writer(open_store(str(tmp_path)), Retention()), 0, lane, events.put)
    standbys = Standbys(Forwarded({}, {}), [], Program("train:train", str(tmp_path), 0, {}), None)
    pool = Reservations(Workers(count=count, **{kind: each}), standbys, keepers, lane, events.put)
    lane.submit(pool.open)
    try:
        while len(events.get(timeout=120).ready) < count:
            pass
        environments = [bundle.site.accelerators for bundle in pool.bundles.values()]
    finally:
        lane.submit(pool.close)
        lane.close(60)
    visible = [environment[variable].split(",") for environment in environments]
    assert list(map(len, visible)) == [each] * count
    assert len({number for own in visible for number in own}) == count * each
    assert ("TPU_VISIBLE_DEVICES" in environments[0]) == (kind == "tpus")
    bounds = [environments[0].get(name) for name in ("TPU_CHIPS_PER_HOST_BOUNDS", "TPU_HOST_BOUNDS")]
    assert bounds == (["1,2,1", "1,1,1"] if kind == "tpus" else [None, None])


def test_rays_private_calls_are_where_we_expect(driver):
    assert ray_private.draining_nodes() == set()
    assert ray_private.is_driver() and not ray_private.can_grow()


@pytest.mark.skipif(GPUS > 0, reason="TensorFlow has a GPU here")
def test_a_gpu_that_tensorflow_cannot_use_is_an_error(project):
    assert "Ray gave this worker 1 GPUs, and TensorFlow can use 0" in project("devices", workers={"gpus": 1}).run(
        code=2
    )


@pytest.mark.skipif(TPUS > 0, reason="TensorFlow has a TPU here")
def test_a_tensorflow_without_tpu_kernels_is_an_error(project):
    assert "install Shardpoint's [tpu] extra" in project("devices", workers={"tpus": 1}).run(code=2)


@pytest.mark.parametrize(
    "workers",
    [pytest.param({"count": 2}, marks=pytest.mark.soak), {"count": 2, "gpus": 1}, {"count": 1, "gpus": 2}],
    ids=["cpus", "2 by 1", "1 by 2"],
)
def test_an_embedding_in_bfloat16_survives_a_kill_and_resumes_from_a_bucket(tmp_path, bucket, workers):
    """Each save compares the replicas. The state is large enough for the workers to share the reading of it."""
    if "gpus" in workers and GPUS < 2:
        pytest.skip("it needs 2 GPUs")
    run = Project(tmp_path, "on_accelerators", store=(bucket.url, bucket.options), steps=12, workers=workers)
    run.order({5: ["die", 0]})
    assert "Recovered" in run.run()
    before = run.ending()
    assert "Resumed at step 12" in run.run("steps=13")
    assert [note["weights"] for note in run.last("start")] == [note["weights"] for note in before]


@pytest.mark.parametrize(
    ("kind", "count", "each"), [("gpus", 1, 1), ("gpus", 2, 1), ("gpus", 1, 2), ("tpus", 1, TPUS or 1)]
)
def test_training_on_accelerators_resumes_on_cpus(tmp_path, kind, count, each):
    if count * each > (GPUS if kind == "gpus" else TPUS):
        pytest.skip(f"it needs {count * each} {kind}")
    run = Project(tmp_path / "devices", "devices", steps=1, workers={"count": count, kind: each})
    run.run()
    assert [[kind[:3].upper() in device for device in note["devices"]] for note in run.ending()] == [
        [True] * each
    ] * count
    run = Project(tmp_path / "training", workers={"count": count, kind: each})
    run.order({12: ["die", 0]})
    run.run()
    before = run.ending()[0]
    run.run(f"workers.{kind}=0", "steps=31")
    assert run.ending()[0]["total"] == before["total"] + 20
