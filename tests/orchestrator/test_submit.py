from pathlib import Path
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


def test_hidden_files_keys_and_links_out_stay_behind_unless_they_are_included(tmp_path, monkeypatch, caplog):
    def send(address, command, environment):
        top = Path(environment["working_dir"])
        sent[:] = sorted(path.relative_to(top).as_posix() for path in top.rglob("*") if path.is_file())
        return None, "job"

    folder, sent = tmp_path / "project", []
    secret = [".ssh/id", ".aws/credentials", ".netrc", ".env.production", "a/.env", "a/server.PEM", "id_ed25519"]
    for name in [*secret, "m.py", "a/data.txt", "credentials/reader.py", ".config/a", ".config/b", "../out/data"]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("x")
    (folder / "account.json").write_text('{"private_key": "-----BEGIN PRIVATE KEY-----"}')
    (folder / "c.yaml").write_text("train: m:f\ncheckpoint: {url: 's3://b/a'}\n")
    for name, target in {"out": "../out", "outer": "../out/data", "to-hidden": ".netrc", "inner": "a/data.txt"}.items():
        (folder / name).symlink_to(target)
    monkeypatch.setattr(submit, "_send", send)
    caplog.set_level("INFO", "shardpoint")
    submit.submit_job(folder / "c.yaml", [], "http://127.0.0.1:1", False)
    usual = ["a/data.txt", "c.yaml", "credentials/reader.py", "inner", "m.py", "shardpoint-overrides.json"]
    assert sent == usual
    assert all(text in caplog.text for text in (".ssh/ (hidden)", "account.json (a key file)", "out/ (a link out of"))
    submit.submit_job(folder / "c.yaml", ["job.includes=[.config/a, out, '*.PEM', a]"], "http://127.0.0.1:1", False)
    assert sent == sorted([*usual, ".config/a", "out/data", "a/server.PEM"])
    with pytest.raises(UsageError, match=r"job\.includes has \.cnofig, which matches no file"):
        submit.submit_job(folder / "c.yaml", ["job.includes=.cnofig"], "http://127.0.0.1:1", False)
