"""The coordinator's part in a resume: a snapshot if there is one, else the newest good checkpoint, else a new run."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shardpoint.errors import DamagedError, ShardpointError
from shardpoint.format.manifest import PREFIX, Manifest, Progress
from shardpoint.runs.exchange import PeerError
from shardpoint.runs.reader import CheckpointReader
from shardpoint.runs.resume import resume
from shardpoint.runs.writer import Writer
from shardpoint.training.protocol import LOAD, Check, InStore
from shardpoint_orchestrator.config.keys import Config
from shardpoint_orchestrator.runtime.group import WorkerLostError
from shardpoint_orchestrator.runtime.preflight import refuse_resume

logger = logging.getLogger("shardpoint")

Ask = Callable[[Any], list[ShardpointError | None]]  # gives an order to all workers, and waits for how each fared


@dataclass(frozen=True)
class Start:
    source: str  # "new", "warm start", "checkpoint" or "snapshot"
    manifest: Manifest | None = None  # where it is the run's own state
    where: str = ""

    @property
    def progress(self) -> Progress | None:
        return self.manifest.progress if self.manifest else None


class _AllWorkers:
    def __init__(self, ask: Ask, config: Config) -> None:
        self._ask, self._checkpoint = ask, config.checkpoint
        self.manifest: Manifest | None = None

    def check(self, bundle: CheckpointReader, folder: str) -> None:
        self.order(
            Check(bundle.catalog, InStore(self._checkpoint.url, self._checkpoint.storage_options, f"{folder}/{PREFIX}"))
        )
        self.manifest = bundle.manifest

    def load(self) -> None:
        self.order(LOAD)

    def order(self, order: Any) -> None:
        """All go on or all fall back. Damage that one worker finds is damage for all; a failed read is none."""
        failures = [failure for failure in self._ask(order) if failure]
        if failures:
            raise min(failures, key=lambda f: (not isinstance(f, DamagedError), isinstance(f, PeerError)))


def start(ask: Ask, writer: Writer, config: Config, snapshot: Check | None, warm: Check | None) -> Start:
    workers = _AllWorkers(ask, config)
    if snapshot:
        try:
            workers.order(snapshot)
            workers.load()
            return Start("snapshot", snapshot.catalog.manifest, "memory")
        except DamagedError as error:
            if not writer.record.checkpoints:  # a new run needs variables that nothing has been loaded into
                raise WorkerLostError(str(error)) from None
            logger.warning("%s. Going back to the last checkpoint", error)
    is_first = not writer.has_claimed
    kept = resume(writer, workers)
    refuse_resume(config, has_checkpoints=is_first and kept is not None)
    if kept:
        return Start("checkpoint", workers.manifest, writer.store.url_of(kept.folder))
    if warm and config.init_from:
        workers.order(warm)
        workers.load()
        return Start("warm start", None, config.init_from.url)
    return Start("new")


def name_changes(before: Progress, seed: int, params: dict[str, Any]) -> None:
    if before.seed not in (None, seed):
        logger.warning(
            "the seed was %d and is now %d. The config's wins, so examples come in another order; seed: %d keeps it",
            before.seed,
            seed,
            before.seed,
        )
    for name in sorted({*before.params, *params}) if before.seed is not None else ():
        was, now = (repr(given[name]) if name in given else "not set" for given in (before.params, params))
        if was != now:
            logger.warning(
                "params.%s was %s and is now %s. The function gets the new value, but a tracked variable keeps its "
                "stored one unless it is assigned after run.track", name, was, now,
            )  # fmt: skip
