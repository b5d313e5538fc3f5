"""What the config means for the machine, and for each worker."""

import dataclasses
import os
from collections.abc import Sequence
from datetime import timedelta

from shardpoint.plan.snapshots import cover
from shardpoint.protocol.config import Config
from shardpoint.protocol.messages import Check, Imported
from shardpoint.protocol.worker import Settings, is_in_job_copy
from shardpoint_orchestrator.config.file import ConfigFile
from shardpoint_orchestrator.machine.commands import Seated, StartWorkers
from shardpoint_orchestrator.machine.state import Inheritance, Policy
from shardpoint_orchestrator.runtime.cluster import connection
from shardpoint_orchestrator.runtime.interval import SHORTEST_SECONDS
from shardpoint_workers.messages import Assignment, Introduction, Keepers, Program, Role
from shardpoint_workers.sites import Site
from shardpoint_workers.sources import Code


def policy_of(config: Config, has_checkpoints: bool, warm: Check | None, inheritance: Inheritance | None) -> Policy:
    workers, every, recovery = config.workers, config.checkpoint.every, config.recovery
    return Policy(
        least=workers.count.min,
        most=workers.count.max,
        save_steps=every if isinstance(every, int) else None,
        save_seconds=every.total_seconds()
        if isinstance(every, timedelta)
        else SHORTEST_SECONDS
        if every == "auto"
        else None,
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
        self._run_id, self._finished_at, self._trial = run_id, finished_at, file.trial
        self._config, self._params, folder = config, file.param_digests(), str(file.folder)
        # Each node has its own copy of a job's folder.
        shown = os.path.relpath(folder) if is_in_job_copy(folder) else folder
        directory, code = "" if is_in_job_copy(folder) else os.getcwd(), code | file.function.cells
        self.program = Program(config.train, shown, config.seed, code, directory, file.function.pickled)

    def keep_code(self, imported: Imported) -> None:
        self.program.code.update(imported.sources | self.program.code)

    def role(self, place: Seated, resumes: bool = True) -> Role:
        workers, threads = self._config.workers, None
        settings = Settings(self._config, place.workers, self._run_id, self.program.folder, resumes, self._params)
        if not (workers.gpus or workers.tpus):  # a private cluster has the machine to itself
            threads = max(
                int(workers.cpus), (os.cpu_count() or 1) // place.workers if connection.is_private() else 0, 1
            )
        settings = dataclasses.replace(settings, finished_at=self._finished_at, trial=self._trial)
        return Role(place.seat, place.rank, threads, settings, connection.is_private())

    def roles(self, command: StartWorkers) -> list[Role]:
        pairs = enumerate(zip(command.reservations, command.seats, strict=True))
        return [
            self.role(Seated(one.number, seat, rank, len(command.seats)), command.resumes)
            for rank, (one, seat) in pairs
        ]

    def make(
        self, command: StartWorkers, sites: Sequence[Site], members: Sequence[Introduction], keepers: Sequence[Keepers]
    ) -> list[Assignment]:
        nodes, roles = [site.node for site in sites], self.roles(command)
        settings = dataclasses.replace(
            roles[0].settings,
            covers=cover(nodes) if self._config.recovery.takes_snapshots else (),
            survivors=command.survivors,
            is_together=not (command.survivors or any(one.is_ahead for one in members)),
        )
        addresses = {seat: one.address for seat, one in zip(command.seats, members, strict=True)}
        return [
            Assignment(
                command.attempt,
                role._replace(settings=settings),
                addresses,
                site.accelerators,
                nodes.count(site.node),
                own,
            )
            for role, site, own in zip(roles, sites, keepers, strict=True)
        ]
