"""What the config means for the machine, and for each worker."""

import os
from collections.abc import Sequence
from datetime import timedelta

from shardpoint.format.manifest import Layout
from shardpoint.plan.snapshots import cover
from shardpoint.protocol.config import Config
from shardpoint.protocol.messages import Check
from shardpoint.protocol.worker import ENDLESS, Settings, is_in_job_copy
from shardpoint_orchestrator.config.file import ConfigFile
from shardpoint_orchestrator.machine.commands import StartWorkers
from shardpoint_orchestrator.machine.state import Inheritance, Policy
from shardpoint_orchestrator.runtime.cluster import connection
from shardpoint_workers.messages import Assignment, Devices, Keepers, Program
from shardpoint_workers.snapshots.keeper import Site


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
    def __init__(self, file: ConfigFile, config: Config, run_id: str) -> None:
        self._run_id = run_id
        self._config, self._params, folder = config, file.storable_params(), str(file.folder)
        # Each node has its own copy of a job's folder.
        self.program = Program(config.train, os.path.relpath(folder) if is_in_job_copy(folder) else folder)

    def make(
        self, command: StartWorkers, sites: Sequence[Site], addresses: list[str], keepers: Sequence[Keepers]
    ) -> list[Assignment]:
        workers, nodes = self._config.workers, [site.node for site in sites]
        settings, threads = self._settings(nodes, command.resumes), None
        if not (workers.gpus or workers.tpus):  # a private cluster has the machine to itself
            threads = max(int(workers.cpus), (os.cpu_count() or 1) // len(sites) if connection.is_private() else 0, 1)
        return [
            Assignment(
                attempt=command.attempt,
                rank=rank,
                addresses=addresses,
                peer_timeout=self._config.recovery.peer_timeout.total_seconds(),
                devices=Devices(workers.cpu_devices, workers.gpus, workers.tpus, threads),
                accelerators=site.accelerators,
                neighbours=nodes.count(site.node),
                keepers=keepers[rank],
                function=self._config.train,
                retry_on=self._config.recovery.retry_on,
                params=self._config.params,
                settings=settings,
            )
            for rank, site in enumerate(sites)
        ]

    def _settings(self, nodes: list[str], resumes: bool) -> Settings:
        config, workers = self._config, self._config.workers
        snapshots = config.recovery.snapshot_every != "never"
        return Settings(
            layout=Layout(workers=len(nodes), devices=workers.gpus or workers.tpus or workers.cpu_devices),
            url=config.checkpoint.url,
            storage_options=config.checkpoint.storage_options,
            steps=config.steps or ENDLESS,
            run_id=self._run_id,
            folder=self.program.folder,
            resumes=resumes,
            seed=config.seed,
            params=self._params,
            save_every=config.checkpoint.every if isinstance(config.checkpoint.every, int) else None,
            snapshots=snapshots,
            best_metric=config.checkpoint.keep.best.metric if config.checkpoint.keep.best else None,
            compare_replicas=config.checkpoint.replica_check != "off",
            on_nan=config.recovery.on_nan,
            afresh=tuple(config.recovery.afresh_on_resize),
            covers=cover(nodes) if snapshots else (),
            grows_to=workers.count.max if workers.count.max > workers.count.min else None,
        )
