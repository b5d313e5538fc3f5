"""Configs as people really save and type them."""

import json
from datetime import timedelta
from pathlib import Path

import jsonschema
import pytest
from ruamel.yaml import YAML

from shardpoint.errors import UsageError
from shardpoint.protocol.config import json_schema
from shardpoint_orchestrator.config.file import ConfigFile
from tests.support.cli import shardpoint
from tests.support.servers import ROOT

CLEAN = """\
train: m:f
params: {rate: 0.001, country: "no", note: "é"}
steps: 10000
workers:
  count: 100
checkpoint:
  url: s3://bucket/run
  storage_options: {anon: false, secret: "007123"}
  every: 5400s
  keep: {last: 3}
  fencing: false
"""


@pytest.fixture
def resolve(tmp_path):
    def resolve(text, *overrides):
        (tmp_path / "c.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return ConfigFile.read(tmp_path / "c.yaml", overrides).resolve()

    return resolve


TYPED = [
    ("0.001", "1e-3"),
    ("10000", "1e4"),
    ("10000", "10_000"),
    ("10000", '"1e4"'),
    ("count: 100", 'count: "100"'),
    ("count: 100", "count: {min: 100, max: 100}"),
    ("count: 100", "count: ${COUNT}"),
    ('"no"', "no"),
    ("fencing: false", "fencing: off"),
    ("anon: false", "anon: no"),
    ('"007123"', "007123"),
    ("5400s", "1h30m"),
    ("5400s", "90m"),
    ("5400s", "1.5 h"),
    ("{last: 3}", "~"),
    ("{last: 3}", ""),
    ("workers:\n  count: 100", "x-base: &base {count: 100}\nworkers:\n  <<: *base"),
    ("\n", "\r\n"),
    ("\n", "   # a remark\n"),
    ("train", "---\ntrain"),
]


@pytest.mark.parametrize(("clean", "typed"), TYPED)
def test_other_spellings_mean_the_same(resolve, monkeypatch, clean, typed):
    monkeypatch.setenv("COUNT", "100")
    assert resolve(CLEAN.replace(clean, typed)).model_dump_json() == resolve(CLEAN).model_dump_json()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_byte_order_mark(resolve, encoding):
    assert resolve(("\ufeff" + CLEAN).encode(encoding)) == resolve(CLEAN)


def test_the_values_are_what_was_meant(resolve):
    config = resolve(CLEAN)
    assert config.params == {"rate": 0.001, "country": "no", "note": "é"}
    assert (config.checkpoint.every, config.checkpoint.fencing) == (timedelta(minutes=90), False)
    assert config.checkpoint.storage_options == {"anon": False, "secret": "007123"}


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))
MISTAKES = [
    (CLEAN + "steps: 5\n", r"c\.yaml:12: steps is repeated from .*c\.yaml:3"),
    (CLEAN.replace("every", "evry"), r"c\.yaml:9: checkpoint\.evry: .* Did you mean every\?"),
    (CLEAN.replace("  fencing", "fencing"), r"c\.yaml:11: fencing: .* Did you mean checkpoint\.fencing\?"),
    (CLEAN.replace("  count", "\tcount"), r"c\.yaml:5: .*spaces, not tabs"),
    (CLEAN.replace("train: ", "train:\xa0"), "no-break space"),
    ("", r"c\.yaml:1: it is empty"),
    ("- a", "not a set of"),
    (CLEAN.replace("s3://bucket", "${NOT_SET}"), r"c\.yaml:7: checkpoint\.url: .*NOT_SET is not set"),
    (CLEAN.replace('"007123"', "${SECRET}"), r'c\.yaml:8: .*"\$\{NAME\}" in quotes'),
    (BOMB, r"c\.yaml:\d+: its aliases expand too far"),
    ("a: &a [*a]", "refer to themselves"),
    ("a: " + "[" * 3000, "nested too deeply"),
    (CLEAN.replace("m:f", "m.py"), r"c\.yaml:1: train: should be module:function"),
    (CLEAN.replace("10000", "true"), "steps: should be a number"),
    (CLEAN.replace("10000", "10,000"), "steps: should be a valid integer"),
    (CLEAN.replace("5400s", "10 parsecs"), "every: should be auto, a number of steps, or a duration"),
    (CLEAN.replace("count: 100", "count: {min: 3, max: 2}"), "min should be at most max"),
    (CLEAN.replace("count: 100", "count: 2\n  tpus: 4"), "count of 1 with tpus"),
    (CLEAN.replace("count: 100", "count: 1\n  tpus: 3"), "tpus: should be 1, 2, 4 or 8"),
    (CLEAN.replace("count: 100", "count: 1\n  gpus: 1\n  cpu_devices: 2"), "only one of gpus, tpus and cpu_devices"),
    (CLEAN.replace("train: m:f\n", ""), "train: this key is required"),
    (CLEAN.encode("latin-1"), "Save it as UTF-8"),
]


@pytest.mark.parametrize(("text", "message"), MISTAKES, ids=[message for _, message in MISTAKES])
def test_mistakes_are_refused_with_their_place_and_cause(resolve, text, message):
    with pytest.raises(UsageError, match=message):
        resolve(text)


def test_overrides(resolve, tmp_path):
    config = resolve(
        CLEAN,
        "workers.count=3",
        "params.note=a: b #c",
        "params.sizes=[1, 2]",
        "checkpoint.url=runs/a",
        "init_from.url=~/b@best",
    )
    assert (config.workers.count.max, config.params["note"], config.params["sizes"]) == (3, "a: b #c", [1, 2])
    assert (config.checkpoint.url, config.init_from.url) == (f"{tmp_path}/runs/a", f"{Path.home()}/b@best")
    with pytest.raises(UsageError, match=r"--set workers\.cont: .*Did you mean count"):
        resolve(CLEAN, "workers.cont=3")


def test_the_command_masks_secrets_and_its_output_is_a_config(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "from-the-environment")
    (tmp_path / "c.yaml").write_text(CLEAN)
    sets = (
        "params.hub=Bearer ${HF_TOKEN}",
        "checkpoint.storage_options.token=from-the-flag",
        "init_from=ftp://me:pa55word@host/a",
        "params.mirrors=[{token: Zq9}]",
    )
    printed = shardpoint("config", tmp_path / "c.yaml", *(f"--set={s}" for s in sets)).stdout
    assert not any(secret in printed for secret in ("007123", "from-the", "pa55word", "Zq9"))
    (tmp_path / "again.yaml").write_text(printed)
    assert shardpoint("config", tmp_path / "again.yaml").stdout == printed
    assert "steps: should be" in shardpoint("run", tmp_path / "c.yaml", "--set", "steps=0", code=2).stderr


def test_the_shipped_schema_is_current_and_takes_the_shipped_configs():
    schema = json.loads((ROOT / "configs/schema.json").read_text())
    assert schema == json_schema()
    for path in [
        *(ROOT / "configs").glob("*.yaml"),
        ROOT / "orchestrator/shardpoint_orchestrator/cli/templates/run.yaml",
    ]:
        jsonschema.validate(YAML(typ="safe").load(path), schema)
        assert ConfigFile.read(path).check_unexpanded()["train"]
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(YAML(typ="safe").load(CLEAN.replace("every", "evry")), schema)


@pytest.mark.parametrize("name", ["shardpoint.py", "shardpoint_workers.py"])
@pytest.mark.parametrize("command", [["run"], ["submit", "--address", "http://127.0.0.1:1"]])
def test_a_module_that_would_hide_ours_is_refused_by_name(tmp_path, name, command):
    (tmp_path / "c.yaml").write_text(CLEAN)
    (tmp_path / name).touch()
    assert name in shardpoint(*command, "c.yaml", cwd=tmp_path, code=2).stderr


@pytest.mark.parametrize(
    ("reference", "source", "warning"),
    [
        ("m:train", "def train(run): ...", None),
        ("m:train", "\ufefftry:\r\n    from elsewhere import fit as train\r\nfinally:\r\n    pass", None),
        ("m:train", "from elsewhere import *", None),
        ("plain.inner.m:train", "train = print", None),
        ("json:loads", "", None),
        ("m:trian", "def train(run):\n    trian = 1", "has no function trian. Did you mean train?"),
        ("m:train", "def train(run)", "cannot be imported: expected ':' (m.py, line 1)"),
        ("n:train", "", "there is no module n in"),
        ("m.inner:train", "", "there is no module m.inner in"),
        ("plain:train", "", "plain is a folder"),
    ],
)
def test_config_warns_of_a_function_that_it_cannot_find_and_runs_none_of_it(tmp_path, reference, source, warning):
    (tmp_path / "plain/inner").mkdir(parents=True)
    for folder in (tmp_path, tmp_path / "plain/inner"):
        (folder / "m.py").write_text(f"{source}\nraise SystemExit(9)", "utf-8")
    (tmp_path / "c.yaml").write_text(CLEAN.replace("m:f", reference))
    result = shardpoint("config", tmp_path / "c.yaml")
    assert json.loads(result.stdout)["train"] == reference
    assert (warning in result.stderr and "c.yaml:1: train: " in result.stderr) if warning else not result.stderr


def test_a_long_list_is_no_alias(tmp_path):
    (tmp_path / "run.yaml").write_text(f"train: a:b\ncheckpoint: {{url: x}}\nparams: {{ids: {[1] * 100_001}}}")
    assert len(ConfigFile.read(tmp_path / "run.yaml").resolve().params["ids"]) == 100_001


def test_a_slip_in_a_url_is_refused_with_its_line(tmp_path):
    (tmp_path / "run.yaml").write_text("train: a:b\ncheckpoint:\n  url: $HOME/runs")
    with pytest.raises(UsageError, match=r"run.yaml:3: checkpoint.url: .* written \$\{HOME\}"):
        ConfigFile.read(tmp_path / "run.yaml").resolve()
