"""`shardpoint run`: the checks that need no cluster, then the coordinator with all that it uses."""

import contextlib
import logging
import os
from pathlib import Path

from shardpoint.runs.writer import Writer
from shardpoint.stores.store import open_store
from shardpoint.training.protocol import Check
from shardpoint_orchestrator.config.file import ConfigFile
from shardpoint_orchestrator.config.keys import Config
from shardpoint_orchestrator.runtime import cluster, preflight
from shardpoint_orchestrator.runtime.display import Display
from shardpoint_orchestrator.runtime.signals import InterruptedRunError, Signals
from shardpoint_workers.function import suggestion

logger = logging.getLogger("shardpoint")

# What a worker on another node needs of the command's environment. It travels in a call, so no record of Ray's has it.
_FORWARDED = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL", "AWS_REGION",
              "AWS_DEFAULT_REGION", "AWS_EC2_METADATA_DISABLED", "AZURE_STORAGE_", "FSSPEC_", "TF_")  # fmt: skip


def launch(file: ConfigFile) -> None:
    signals = Signals()
    signals.install()
    config = file.resolve()
    os.environ.update(config.job.env_vars)
    for folder in (file.folder, Path.cwd()):
        preflight.refuse_shadowing(folder)
    preflight.refuse_temporary(config)
    checkpoint = config.checkpoint
    writer = Writer(
        open_store(checkpoint.url, checkpoint.storage_options), checkpoint.keep.retention(), checkpoint.fencing
    )
    view = writer.look()
    lineage = view.lineage()
    preflight.refuse_resume(config, bool(lineage))
    if view.record and lineage and not view.damaged and (view.record.finished or 0) >= config.steps:
        logger.info("%s has finished, at step %d. To train on, raise steps", writer.store.url, lineage[-1].step)
        return
    preflight.name_another_best(view.record.best if view.record else None, writer.retention.best)
    warm = None if lineage else preflight.warm_start(config)
    with cluster.connected(config.workers), Display(config.steps) as display:
        signals.install()
        _coordinate(file, config, writer, display, signals, warm, resumes=bool(lineage))


def _coordinate(
    file: ConfigFile,
    config: Config,
    writer: Writer,
    display: Display,
    signals: Signals,
    warm: Check | None,
    resumes: bool,
) -> None:
    # These import Ray, which had to wait for its environment.
    from shardpoint_orchestrator.runtime.committer import Committer
    from shardpoint_orchestrator.runtime.context import Context
    from shardpoint_orchestrator.runtime.coordinator import Coordinator
    from shardpoint_orchestrator.runtime.observer import Observer
    from shardpoint_orchestrator.runtime.reservations import Reservations

    forwarded = {name: value for name, value in os.environ.items() if name.startswith(_FORWARDED)}
    preload = ["shardpoint.stores.s3", "s3fs"] if config.checkpoint.url.startswith("s3") else []
    with contextlib.ExitStack() as stack:
        observer = stack.enter_context(Observer(writer.store, display))
        committer = stack.enter_context(contextlib.closing(Committer(writer, config, observer.committed)))
        pool = stack.enter_context(
            contextlib.closing(Reservations(config.workers, {**forwarded, **config.job.env_vars}, preload))
        )
        takes_snapshots = config.recovery.snapshot_every != "never"
        context = Context(file, config, writer, committer, pool, display, observer, signals, takes_snapshots)
        try:
            Coordinator(context, warm, resumes).run()
        except InterruptedRunError:
            saved = f"Step {context.saved_step} is saved" if context.saved_step >= 0 else "No step was done"
            logger.info("Interrupted. %s; the same command resumes", saved)
            raise
        best = config.checkpoint.keep.best
        if best and not any(best.metric in kept.metrics for kept in writer.record.lineage()):
            hint = suggestion(best.metric, sorted({name for kept in writer.record.lineage() for name in kept.metrics}))
            logger.warning("no best checkpoint was kept, as %s was never logged in the loop. %s", best.metric, hint)
        logger.info("Finished at step %d. The checkpoints are in %s", context.saved_step, writer.store.url)
