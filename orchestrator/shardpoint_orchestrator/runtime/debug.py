"""`shardpoint run --debug`, as far as it needs no TensorFlow. The real run is only read."""

import importlib
import logging
import os
import secrets
import tempfile

from shardpoint.errors import ConfigKeyError, UsageError
from shardpoint.protocol.config import Checkpoint, Workers
from shardpoint.protocol.messages import Check, InStore
from shardpoint.protocol.worker import Settings, Trial
from shardpoint.runs.locations import locate
from shardpoint.runs.log import read_log
from shardpoint.stores.store import open_store
from shardpoint_orchestrator.config.file import ConfigFile
from shardpoint_orchestrator.runtime import preflight
from shardpoint_orchestrator.runtime.display import Display

logger = logging.getLogger("shardpoint")


def debug(file: ConfigFile) -> None:
    config = file.resolve()
    os.environ.update(config.job.env_vars)
    url, options = config.checkpoint.url, config.checkpoint.storage_options
    lineage = read_log(open_store(url, options)).lineage() if config.resume != "never" else []
    if lineage:
        located = locate(url, options)
        start: Check | None = Check(located.reader.catalog, InStore(located.url, options, located.prefix))
    else:
        start = preflight.warm_start(config)
    origin = f"step {lineage[-1].step} of {url}" if lineage else "the start"
    logger.info("Debugging on 1 worker, from %s. Checkpoints and exports go to a temporary folder", origin)
    with tempfile.TemporaryDirectory(prefix="shardpoint-debug-") as folder:
        checkpoint: Checkpoint = config.checkpoint.model_copy(update={"url": folder, "storage_options": {}})
        workers = config.workers.model_copy(update={"count": Workers().count})
        config = config.model_copy(update={"checkpoint": checkpoint, "workers": workers})
        settings = Settings(config, 1, secrets.token_hex(16), str(file.folder), bool(lineage), trial=Trial())
        display = Display(config.steps, has_bar=False)  # which would draw over a debugger's prompt
        try:
            importlib.import_module("shardpoint_workers.debugging").debug(settings, start, display.step)
        except ConfigKeyError as error:
            raise UsageError(f"{file.origin(error.key)}: {error}") from None
    logger.info("The function has returned. %s is as it was", url)
