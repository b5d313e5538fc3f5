"""What a node takes of the command's environment."""

import os

import pytest

from shardpoint_workers.environment import Forwarded

KEYS = {"AWS_ACCESS_KEY_ID": "command", "AWS_SECRET_ACCESS_KEY": "secret"}
TEMPORARY = {**KEYS, "AWS_SESSION_TOKEN": "expires"}


@pytest.fixture
def node(monkeypatch, tmp_path):
    def adopted(command, given=None, profiles="", **own):
        (tmp_path / ".aws").mkdir(exist_ok=True)
        (tmp_path / ".aws/credentials").write_text(profiles)
        base = {"HOME": str(tmp_path), "AWS_EC2_METADATA_DISABLED": "true"}
        monkeypatch.setattr(os, "environ", {**base, **own})
        Forwarded.of(command, given or {}).adopt()
        return {name: value for name, value in os.environ.items() if name not in base}

    return adopted


def test_each_clouds_variables_arrive_and_no_others(node):
    wanted = {
        "AWS_PROFILE": "team",
        "AWS_CA_BUNDLE": __file__,
        "GOOGLE_APPLICATION_CREDENTIALS": __file__,
        "GOOGLE_CLOUD_PROJECT": "p",
        **dict.fromkeys(["AZURE_CLIENT_ID", "AZURE_CLIENT_SECRET", "AZURE_TENANT_ID", "AZURE_STORAGE_SAS_TOKEN"], "a"),
    }
    assert node({**wanted, "PATH": "/bin", "AWS_WEB_IDENTITY_TOKEN_FILE": __file__}, profiles="[team]") == wanted


def test_what_the_node_lacks_a_file_for_or_has_itself_is_left_out(node):
    command = {"AWS_PROFILE": "team", "AWS_CA_BUNDLE": "/absent", "AZURE_CLIENT_ID": "a", "AZURE_CLIENT_SECRET": "b"}
    assert node(command, AZURE_CLIENT_ID="own") == {"AZURE_CLIENT_ID": "own"}


def test_a_session_token_is_a_last_resort_unless_the_config_gives_it(node):
    own = "[default]\naws_access_key_id = own\naws_secret_access_key = own"
    assert node(TEMPORARY) == node(TEMPORARY, TEMPORARY, profiles=own) == TEMPORARY
    assert node(TEMPORARY, profiles=own) == {}
    assert node(KEYS, profiles=own, AWS_SESSION_TOKEN="of other keys") == KEYS


def test_the_settings_of_training_and_of_devices_arrive_but_a_node_keeps_its_own_network_and_chips(node):
    names = ["KERAS_BACKEND", "XLA_FLAGS", "NCCL_DEBUG", "NCCL_SOCKET_IFNAME", "LIBTPU_INIT_ARGS", "TPU_NAME"]
    command = dict.fromkeys([*names, "TPU_WORKER_ID", "PJRT_DEVICE", "NEXT_PLUGGABLE_DEVICE_USE_C_API"], "command")
    own = {"NCCL_SOCKET_IFNAME": "own", "TPU_WORKER_ID": "own"}
    assert node(command, KERAS_BACKEND="jax", **own) == command | own


def test_the_commands_region_wins_under_either_name(node):
    assert node({"AWS_REGION": "eu-west-1"}, AWS_DEFAULT_REGION="us-east-1") == {"AWS_REGION": "eu-west-1"}


def test_tensorflows_settings_travel_and_other_tools_secrets_do_not(node):
    settings = dict.fromkeys(
        ["TF_CPP_MIN_LOG_LEVEL", "TF_USE_LEGACY_KERAS", "TF_DATA_AUTOTUNE", "GOOGLE_CLOUD_PROJECT"], "1"
    )
    others = ["TF_VAR_db", "TF_TOKEN_app_terraform_io", "TF_CLI_ARGS_plan", "TF_HTTP_PASSWORD", "TF_API_TOKEN"]
    others += ["TF_ENCRYPTION", "GOOGLE_API_KEY", "GOOGLE_CREDENTIALS"]
    assert node({**settings, **dict.fromkeys(others, "secret")}) == settings
    assert node({"TF_VAR_db": "a"}, {"TF_VAR_db": "a"}) == {"TF_VAR_db": "a"}
