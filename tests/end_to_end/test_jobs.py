"""Ray jobs, against a real head node with token authentication."""

import subprocess
from pathlib import Path

import pytest
from ray.job_submission import JobSubmissionClient

from tests.support.runs import BIN
from tests.support.servers import SECRET


@pytest.mark.timeout(600)
@pytest.mark.soak
def test_a_job_is_stopped_and_submitted_again_on_more_workers(project, cluster, bucket, uninterrupted):
    run = project(
        store=(bucket.url, bucket.options),
        checkpoint={"storage_options": {**bucket.options, "secret": "wrong"}, "every": "1h"},
    )
    (run.folder / ".gitignore").write_text("*.yaml\ndata/\n")
    (run.folder / "data").mkdir()
    with open(run.folder / "data/large", "wb") as file:
        file.truncate(5 << 30)
    del run.environment["RAY_ADDRESS"]
    submit, secret = ("submit", "--address", cluster.dashboard), f"checkpoint.storage_options.secret={SECRET}"
    client = JobSubmissionClient(cluster.dashboard)
    run.order({7: ["pause", 0]})
    with run.running(secret, command=submit):
        run.reaches(7)
        client.stop_job(run.log.split()[2].rstrip("."))
        run.says("Saving before leaving")
        run.release(7)
        first = run.exits(75)
    (saved,) = run.checkpoints()
    assert saved.step == max(note["step"] for note in run.notes("step")) + 1
    second = run.run(secret, "workers.count=3", command=submit)
    assert f"Resumed at step {saved.step} from s3://" in second
    assert "going from 2 workers to 3" in second
    assert run.examples() == uninterrupted.examples()
    assert "resume is never" in run.run(secret, "resume=never", command=submit, code=2)

    logs = [path.read_bytes() for path in (cluster.folder / "session_latest/logs").rglob("*") if path.is_file()]
    stored = bucket.fs.cat(bucket.fs.find(bucket.name)).values()
    assert not any(
        SECRET.encode() in data for data in [*logs, *stored, (first + second + repr(client.list_jobs())).encode()]
    )


def test_plain_ray_job_submit_never_saves_into_the_temporary_copy(project, cluster):
    run = project(checkpoint={"url": "runs/here"})
    command = [
        BIN / "ray",
        "job",
        "submit",
        "--address",
        cluster.dashboard,
        "--working-dir",
        run.folder,
        "--",
        "shardpoint",
        "run",
        "run.yaml",
    ]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert result.returncode
    assert "temporary copy" in result.stdout


def test_a_wrong_token_is_named(project, cluster):
    run = project()
    run.environment["RAY_AUTH_TOKEN"] = "0" * 64
    assert "RAY_AUTH_TOKEN" in run.run(command=("submit", "--address", cluster.dashboard), code=1)


@pytest.mark.soak
def test_the_files_that_a_job_writes_are_kept_with_its_run(project, cluster):
    run = project("writing", steps=None, workers={"count": 1})
    del run.environment["RAY_ADDRESS"]
    assert f"are kept in {run.url}/files" in run.run(command=("submit", "--address", cluster.dashboard))
    kept = sorted(path.relative_to(run.url).as_posix() for path in Path(run.url, "files").rglob("*.*"))
    assert kept == ["files/last.keras", "files/models/1.keras", "files/models/2.keras"]
