"""Nothing that a run stores or prints gives a secret away."""

import shutil

import pytest

from shardpoint.format.names import without_credentials
from shardpoint_orchestrator.config.secrets import Redactor, secrets_in
from tests.support import cli
from tests.support.servers import ROOT

SECRET = "Zq9x7Lm2Pw4"


@pytest.mark.parametrize(
    "params",
    [
        *({name: SECRET} for name in ("db_pwd", "pwd", "dbPwd", "auth", "passphrase", "accesskey", "hf_token_2")),
        {"url": f"https://a.blob.example/c/f?sv=2024&sig={SECRET}&sp=r"},
        {"url": f"https://b.example/f?X-Amz-Signature={SECRET}"},
        {"url": f"https://{SECRET}@host/repo.git"},
        {"url": f"https://{SECRET}:x-oauth-basic@host/repo.git"},
        {"url": f"postgresql://me:a@{SECRET}@host/db"},
        {"dbpwd": SECRET},
        {"hftoken": SECRET},
        {"command": f"fetch --password {SECRET} -v"},
        {"header": f"Authorization: Basic {SECRET}"},
        {"url": f"https://host/api?code={SECRET}"},
        {"url": f"redis://{SECRET}@host"},
        {"db": f"Server=a;Uid=me;Pwd={SECRET};"},
        {"headers": [f"Authorization: Bearer {SECRET}abc"]},
        {"hub": f"hf_{SECRET * 3}"},
    ],
    ids=str,
)
def test_a_secret_is_masked(params):
    redactor = Redactor()
    redactor.learn(secrets_in(params))
    assert SECRET not in f"{redactor.data(params)} {redactor.text(f'cannot open {params}')}"


def test_ordinary_values_are_not_masked():
    values = {"PWD": "/home/me/work", "tokenizer": "bert-base", "max_tokens": 1000000, "author": "somebody"}
    values |= {"url": "abfs://container@account.example/run?versionId=123456", "repo": "ssh://git@host/repo"}
    redactor = Redactor()
    redactor.learn(secrets_in(values))
    assert redactor.data(values) == values


def test_a_run_stores_no_param_and_still_names_one_that_has_changed(project):
    run = project("counting", steps=2, workers={"count": 1})
    run.run()
    stored = b"".join(path.read_bytes() for path in (run.folder.parent / "run").rglob("*") if path.is_file())
    assert str(run.out).encode() not in stored
    log = run.run("steps=3", "params.swallows=true")
    assert ("params.swallows has changed" in log, "params.out" in log) == (True, False)


def test_the_params_of_a_stored_run_are_neither_shown_nor_copied(tmp_path):
    shutil.copytree(ROOT / "tests/stored/format-1-rounds", tmp_path / "old")
    assert "not-a-real-password" not in cli.shardpoint("inspect", tmp_path / "old", "--json").stdout
    cli.shardpoint("copy", tmp_path / "old", tmp_path / "new")
    (manifest,) = (tmp_path / "new").glob("*/manifest.json")
    assert ("db_pwd" in manifest.read_text(), "not-a-real" in manifest.read_text()) == (True, False)


def test_the_stored_list_of_files_has_no_credentials():
    listing = "01 https://me:pw@host/a.parquet?sig=x\n02 /data/b?.parquet\n03 s3://bucket/c@1"
    assert without_credentials(listing) == "01 https://host/a.parquet\n02 /data/b?.parquet\n03 s3://bucket/c@1"
