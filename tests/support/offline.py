"""Turns off every call that Ray, botocore and the experiment trackers would make beyond this machine."""

import atexit
import os
import secrets
import shutil
import tempfile
from pathlib import Path


def stay_offline():
    """Before Ray is imported. Child processes inherit it."""
    home = Path(tempfile.mkdtemp(prefix="shardpoint-home-"))
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    for name in [
        name
        for name in os.environ
        if name.startswith(("AWS_", "AZURE_", "GOOGLE_", "RAY_")) or name.lower().endswith("_proxy")
    ]:
        del os.environ[name]
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.update(
        HOME=str(home),
        AWS_EC2_METADATA_DISABLED="true",
        NO_GCE_CHECK="true",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        MLFLOW_DISABLE_TELEMETRY="true",
        WANDB_MODE="offline",
        WANDB_ERROR_REPORTING="false",
        TPU_NAME="none",
        TPU_WORKER_ID="0",
        TPU_ACCELERATOR_TYPE="v4-8",
        TPU_TOPOLOGY="2x2x1",
    )
