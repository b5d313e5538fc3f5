"""What can be known of the files in deploy/ without a cluster or a container engine."""

import os
import re
import shlex
import subprocess
import tomllib

import pytest
from packaging.requirements import Requirement
from ruamel.yaml import YAML

from shardpoint_orchestrator.config.file import ConfigFile
from tests.support.servers import ROOT


def test_the_job_has_all_that_its_config_needs(monkeypatch):
    job = YAML(typ="safe").load(ROOT / "deploy/rayjob.yaml")["spec"]
    for name, value in YAML(typ="safe").load(job["runtimeEnvYAML"])["env_vars"].items():
        monkeypatch.setenv(name, value)
    _, _, path, flag, *options = shlex.split(job["entrypoint"])
    assert flag == "--exit-zero-on-stop"  # or KubeRay would start a stopped run again
    config = ConfigFile.read(ROOT / path.removeprefix("/app/"), options[1::2]).resolve()

    (group,) = job["rayClusterSpec"]["workerGroupSpecs"]
    pod = group["template"]["spec"]
    (container,) = pod["containers"]
    assert job["rayClusterSpec"]["enableInTreeAutoscaling"]
    assert config.workers.count.max == group["maxReplicas"]
    assert config.workers.gpus == container["resources"]["limits"]["nvidia.com/gpu"]
    variables = {one["name"]: one["value"] for one in container["env"]}
    assert 30 < float(variables["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"]) < pod["terminationGracePeriodSeconds"]


def test_the_image_copies_what_exists_and_what_the_job_runs():
    copies = [line.split()[1:] for line in re.findall(r"^COPY .*", (ROOT / "deploy/Dockerfile").read_text(), re.M)]
    assert all((ROOT / source).exists() for *sources, _ in copies for source in sources)
    assert {"/app/configs", "/app/examples"} <= {target for *_, target in copies}


def test_the_image_finds_the_driver_where_gke_mounts_it():
    assert re.search(r"^ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64", (ROOT / "deploy/Dockerfile").read_text(), re.M)


def test_every_dependency_has_a_lower_bound_and_the_tpu_library_an_upper_one():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = [*project["dependencies"], *(one for extra in project["optional-dependencies"].values() for one in extra)]
    bounds = {one.name: {bound.operator for bound in one.specifier} for one in map(Requirement, listed)}
    assert [name for name, operators in bounds.items() if ">=" not in operators] == []
    assert "<" in bounds["libtpu"]


@pytest.mark.parametrize(("number", "code", "requeues"), [("USR1", 75, True), ("TERM", 75, False), ("USR1", 1, False)])
def test_the_slurm_script_requeues_a_run_that_has_saved_for_the_time_limit(tmp_path, number, code, requeues):
    stand_ins = {
        "shardpoint": f"trap 'sleep 0.1; exit {code}' USR1 TERM; kill -{number} $PPID; while :; do sleep 0.02; done",
        "scontrol": 'echo "$@"',
    }
    for name, text in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{text}\n")
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    job = subprocess.run(["bash", ROOT / "deploy/slurm.sbatch"], env=environment, capture_output=True, text=True)
    assert (job.returncode, job.stdout) == (code, "requeue 7\n" * requeues)
