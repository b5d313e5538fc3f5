from types import SimpleNamespace

import pytest

from shardpoint.errors import UsageError
from shardpoint_orchestrator.cli import submit


def test_what_cannot_work_as_a_job_is_refused_before_it_is_sent(tmp_path):
    config = tmp_path / "c.yaml"
    config.write_text("train: m:f\nsteps: ${ON_THE_CLUSTER}\ncheckpoint: {url: runs/a}\n")
    with open(tmp_path / "data.bin", "wb") as file:
        file.truncate(3 << 30)
    with pytest.raises(UsageError, match=r"c\.yaml:3: checkpoint\.url is a relative path"):
        submit.submit_job(config, [], "http://127.0.0.1:1", True)
    with pytest.raises(UsageError, match=r"data\.bin \(3\.22 GB\).*job\.excludes"):
        submit.submit_job(config, ["checkpoint.url=s3://b/a"], "http://127.0.0.1:1", True)


def test_a_lost_log_stream_is_taken_up_again(capsys):
    class Client:
        connections = 0

        async def tail_job_logs(self, job_id):
            self.connections += 1
            yield "one\ntw" if self.connections == 1 else "one\ntwo\n"
            raise ConnectionError

        def get_job_info(self, job_id):
            if self.connections == 1:
                raise ConnectionError
            return SimpleNamespace(status=SimpleNamespace(is_terminal=lambda: True), driver_exit_code=3)

        def get_job_logs(self, job_id):
            return "one\ntwo\nthree\n"

    assert submit._follow(Client(), "job") == 3
    assert capsys.readouterr().out == "one\ntwo\nthree\n"
