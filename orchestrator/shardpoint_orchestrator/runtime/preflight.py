"""What can be known before Ray starts."""

import contextlib
import logging
import re
from pathlib import Path

import shardpoint
from shardpoint.errors import DamagedError, UsageError
from shardpoint.format.records import Best, CheckpointEntry
from shardpoint.plan.rules import Rules
from shardpoint.protocol.config import Config, KeepBest
from shardpoint.protocol.messages import Check, InStore
from shardpoint.protocol.worker import is_in_job_copy
from shardpoint.runs.locations import locate
from shardpoint.runs.reader import read_manifest
from shardpoint.stores.store import Store

_PACKAGES = ("shardpoint", "shardpoint_workers", "shardpoint_orchestrator")
RELATIVE_IN_JOB = (
    "checkpoint.url is a relative path, and in a Ray job that means a temporary copy of the folder, which Ray deletes. "
    "Use a bucket, or an absolute path on a disk that all nodes mount"
)

logger = logging.getLogger("shardpoint")


def refuse_shadowing(folder: Path) -> None:
    """Ray puts a program's folders first on every worker's import path."""
    for name in _PACKAGES:
        for path in (folder / f"{name}.py", folder / name / "__init__.py"):
            if path.exists() and not path.samefile(shardpoint.__file__):
                raise UsageError(f"{path} would hide Shardpoint's own package {name} from the workers. Rename it")


def refuse_temporary(config: Config) -> None:
    if is_in_job_copy(config.checkpoint.url):
        raise UsageError(RELATIVE_IN_JOB)


def warn_of_variable(config: Config) -> None:
    """At the start of a URL it is refused. Further on it may be meant, and a run may lie there."""
    if found := re.search(r"\$([A-Za-z_]\w*)", config.checkpoint.url):
        logger.warning("checkpoint.url has %s in it as plain text. For the variable, write ${%s}", found[0], found[1])


def refuse_resume(config: Config, has_checkpoints: bool) -> None:
    if config.resume == "never" and has_checkpoints:
        raise UsageError(
            f"resume is never, and {config.checkpoint.url} has checkpoints. Give the run another checkpoint.url"
        )


def has_source(store: Store, head: CheckpointEntry) -> bool:
    """Tells whether a run reads data that may have changed since. Only its function can show whether it has."""
    with contextlib.suppress(DamagedError):
        progress = read_manifest(store, head.folder).progress
        return progress.examples is not None or progress.passes is not None
    return True


def warm_start(config: Config) -> Check | None:
    source = config.init_from
    if source is None:
        return None
    options = config.init_from_options
    located = locate(source.url, options)
    return Check(
        located.reader.catalog,
        InStore(located.url, options, located.prefix),
        Rules(True, tuple(source.include), source.rename, is_warm_start=True, grow=source.grow),
    )


def with_best_of_run(config: Config, before: Best | None) -> Config:
    """Gives the config the `keep.best` that the run has had, if it leaves that out."""
    keep = config.checkpoint.keep
    if before is None:
        return config
    if "best" not in keep.model_fields_set:
        keep = keep.model_copy(update={"best": KeepBest(**before.model_dump())})
    elif keep.best and (before.metric, before.mode) != (keep.best.metric, keep.best.mode or before.mode):
        logger.warning(
            "checkpoint.keep.best was the %s of %s. The config's wins, so the next save may remove the best by that",
            before.mode,
            before.metric,
        )
    return config.model_copy(update={"checkpoint": config.checkpoint.model_copy(update={"keep": keep})})
