"""What the config means for the machine, and for each worker."""

import os
from collections.abc import Sequence
from datetime import timedelta

from shardpoint.plan.snapshots import cover
from shardpoint.protocol.config import Config
from shardpoint.protocol.messages import Check, Imported
from shardpoint.protocol.worker import Settings, is_in_job_copy
from shardpoint_orchestrator.config.file import ConfigFile
from shardpoint_orchestrator.machine.commands import StartWorkers
from shardpoint_orchestrator.machine.state import Inheritance, Policy
from shardpoint_orchestrator.runtime.cluster import connection
from shardpoint_workers.messages import Assignment, Keepers, Program
from shardpoint_workers.sites import Site
from shardpoint_workers.sources import Code


def policy_of(config: Config, has_checkpoints: bool, warm: Check | None, inheritance: Inheritance | None) -> Policy:
    workers, every, recovery = config.workers, config.checkpoint.every, config.recovery
    return Policy(
        least=workers.count.min,
        most=workers.count.max,
        save_steps=every if isinstance(every, int) else None,
        save_seconds=every.total_seconds() if isinstance(every, timedelta) else None,
        snapshot_every=recovery.snapshot_every,
        standby=recovery.standby,
        max_restarts=recovery.max_restarts,
        start_timeout=workers.start_timeout.total_seconds(),
        return_timeout=workers.return_timeout.total_seconds(),
        hang_timeout=recovery.hang_timeout.total_seconds(),
        outage_timeout=recovery.outage_timeout.total_seconds(),
        peer_timeout=recovery.peer_timeout.total_seconds(),
        retention=config.checkpoint.keep.retention(),
        rolls_back=recovery.on_nan == "rollback",
        has_checkpoints=has_checkpoints,
        inheritance=inheritance,
        warm_start=(warm, config.init_from.url) if warm and config.init_from else None,
    )


class Assignments:
    def __init__(self, file: ConfigFile, config: Config, run_id: str, finished_at: int | None, code: Code) -> None:
        self._run_id, self._finished_at = run_id, finished_at
        self._config, self._params, folder = config, file.param_digests(), str(file.folder)
        # Each node has its own copy of a job's folder.
        shown = os.path.relpath(folder) if is_in_job_copy(folder) else folder
        self.program = Program(config.train, shown, config.seed, code, "" if is_in_job_copy(folder) else os.getcwd())

    def keep_code(self, imported: Imported) -> None:
        self.program.code.update(imported.sources | self.program.code)

    def make(
        self, command: StartWorkers, sites: Sequence[Site], addresses: list[str], keepers: Sequence[Keepers]
    ) -> list[Assignment]:
        workers, nodes = self._config.workers, [site.node for site in sites]
        covers = cover(nodes) if self._config.recovery.takes_snapshots else ()
        settings = Settings(
            self._config, len(nodes), self._run_id, self.program.folder, command.resumes, self._params, covers,
            self._finished_at,
        )  # fmt: skip
        threads = None
        if not (workers.gpus or workers.tpus):  # a private cluster has the machine to itself
            threads = max(int(workers.cpus), (os.cpu_count() or 1) // len(sites) if connection.is_private() else 0, 1)
        return [
            Assignment(
                command.attempt,
                rank,
                addresses,
                threads,
                site.accelerators,
                nodes.count(site.node),
                keepers[rank],
                settings,
                connection.is_private(),
            )
            for rank, site in enumerate(sites)
        ]
