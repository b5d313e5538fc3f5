"""From 11 workers on, TensorFlow's own order of a group is not that of the ranks."""

import numpy as np
import pytest

import shardpoint
from tests.support.forked import forked
from tests.support.runs import Project


def assert_alike(few, many, devices=1):
    replicas = len(many) * devices
    for note in many:
        assert note["all_gather"] == note["gather"] == [n for n in range(replicas) for _ in range(n + 1)]
        assert note["one_for_each_worker"] == list(range(0, replicas, devices))
        assert note["gradient_error"] < 1e-5
        np.testing.assert_allclose(note["loss"], few[0]["loss"], rtol=1e-5)
        for expected, found in zip(few[0]["weights"][1:], note["weights"][1:], strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-6)
    tables = (np.concatenate([note["weights"][0] for note in notes])[:29] for notes in (few, many))
    np.testing.assert_allclose(*tables, atol=1e-6)


@pytest.mark.soak
def test_twelve_processes_give_what_two_give(tmp_path):
    assert_alike(*(forked("many:in_order", tmp_path / str(count), count) for count in (2, 12)))


@pytest.mark.soak
@pytest.mark.parametrize(("count", "devices"), [(12, 1), (11, 2)])
def test_many_workers_give_and_store_what_two_do(tmp_path, cluster, count, devices):
    def trained(name, **workers):
        run = Project(tmp_path / name, "many:in_order", cluster.address, steps=None, workers={"cpus": 0.25, **workers})
        with run.running() as command:
            assert command.wait(1500) == 0, run.log
        return run

    few, many = trained("few", count=2), trained("many", count=count, cpu_devices=devices)
    assert_alike(few.ending(), many.ending(), devices)
    expected, found = (shardpoint.open_checkpoint(one.url) for one in (few, many))
    weights = [key for key in expected if "/optimizer/" in key or "/_operations/" in key]
    assert len(weights) >= 8
    for key in weights:
        np.testing.assert_allclose(found[key][...], expected[key][...], atol=1e-6, err_msg=key)
