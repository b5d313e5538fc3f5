"""A run from start to end: attempt after attempt, until it finishes, is interrupted, or cannot go on."""

import functools
import logging
import os
import time

from shardpoint.errors import MismatchError, ShardpointError, StorageError
from shardpoint.format.manifest import Layout
from shardpoint.runs.log import record_path
from shardpoint.training.protocol import Check, Proceed, Settings, Topic, is_in_job_copy
from shardpoint_orchestrator.runtime import cluster, starting
from shardpoint_orchestrator.runtime.attempt import Attempt, Ending
from shardpoint_orchestrator.runtime.context import Context
from shardpoint_orchestrator.runtime.group import Group, WorkerLostError
from shardpoint_orchestrator.runtime.reservations import Reservation
from shardpoint_orchestrator.runtime.signals import InterruptedRunError
from shardpoint_orchestrator.runtime.snapshots import Holder, cover
from shardpoint_workers.messages import Assignment, Devices

logger = logging.getLogger("shardpoint")


class Coordinator:
    def __init__(self, context: Context, warm: Check | None, resumes: bool) -> None:
        self._context, self._config, self._warm, self._resumes = context, context.config, warm, resumes
        self._nodes_checked: set[str] = set()

    def run(self) -> None:
        context, restarts = self._context, 0
        while True:
            furthest = context.furthest
            try:
                ending = self._attempt()
            except WorkerLostError as error:
                restarts = 1 if context.furthest > furthest else restarts + 1
                if restarts > self._config.recovery.max_restarts:
                    after = f" after step {context.last}" if context.has_trained else ""
                    raise ShardpointError(
                        f"giving up{after}, after {restarts - 1} restarts with no progress: {error}"
                    ) from None
                context.observer.failed(str(error), context.last)
                continue
            if ending is Ending.SIGNAL:
                raise InterruptedRunError
            if ending is Ending.FINISHED:
                context.writer.finish(self._config.steps)
                context.writer.tidy()
                return
            context.observer.resizing(ending.value)
            if ending is Ending.DRAIN:  # a bundle never moves, so all are placed anew
                context.pool.close()
                context.pool.open()

    def _attempt(self) -> Ending:
        context = self._context
        context.attempts += 1
        snapshot = self._newest_snapshot()
        seats = context.pool.wait(context.attempts == 1, self._workers_needed)
        group = Group(context.pool, seats)
        attempt = Attempt(context, group)
        try:
            settings = self._settings(group, resumes=bool(snapshot) or context.saved_step >= 0 or self._resumes)
            began = time.monotonic()
            group.start(
                functools.partial(self._assignment, group, settings), functools.partial(self._check_start, group, began)
            )
            attempt.ask(None)
            start = self._restore(attempt, snapshot)
            context.observer.started(start, len(group), context.writer.record.number)
            if start.progress and not context.has_trained:
                starting.name_changes(start.progress, settings.seed, settings.params)
            # A store that is away must not hold up a recovery from memory, so each node looks once.
            claim = None if self._nodes_checked.issuperset(group.nodes) else record_path(context.writer.record.number)
            self._nodes_checked.update(group.nodes)
            group.answer(
                Topic.RESTORE, Proceed(start.source != "new", start.progress, start.source == "checkpoint", claim)
            )
            return attempt.run(start)
        finally:
            group.end()
            context.committer.drain()

    def _workers_needed(self) -> int:
        """After a signal one will do, since it is only to save and leave."""
        self._context.leave_if_nothing_is_unsaved(in_loop=False)
        return 1 if self._context.signals.received else self._config.workers.count.min

    def _check_start(self, group: Group, began: float) -> None:
        self._context.leave_if_nothing_is_unsaved(in_loop=False)
        self._context.pool.refresh()
        if not all(seat.place for seat in group.seats):
            raise WorkerLostError("a keeper or its node was lost while the workers started")
        if (
            time.monotonic() - began
            > max(self._config.recovery.hang_timeout, self._config.workers.start_timeout).total_seconds()
        ):
            raise WorkerLostError("the workers did not start in time")

    def _restore(self, attempt: Attempt, snapshot: Check | None) -> starting.Start:
        context = self._context
        began = time.monotonic()
        while snapshot is None and context.committer.is_away:  # the writer is the committer's until the store is back
            attempt.turn()
        try:
            start = starting.start(attempt.ask, context.writer, self._config, snapshot, self._warm)
        except MismatchError as error:
            if context.has_trained or not self._resumes:
                raise
            advice = "For another model, give checkpoint.url a new place; init_from can start it from this one."
            raise MismatchError(f"{error}\n{advice}") from None
        except StorageError as error:
            if context.has_trained:
                raise WorkerLostError(str(error)) from None
            raise
        context.observer.restored(time.monotonic() - began)
        return start

    def _newest_snapshot(self) -> Check | None:
        """Unless the checkpoint is as new. The keepers let go of all others."""
        context = self._context
        held = context.pool.inventory()
        holders = [Holder(seat.keeper, seat.place.node, buffers) for seat, buffers in held.items() if seat.place]
        # A best step whose save was cut short is worth the few steps done since.
        snapshot = context.snapshots.newest(holders, context.unsaved_scores()) if context.snapshots else None
        if snapshot is None or snapshot.source.step < context.saved_step:
            snapshot = context.snapshots = None
        needed = {file.buffer for file in snapshot.source.files} if snapshot else set()
        for seat in held:
            seat.keeper.release.remote(context.attempts, needed)
        return snapshot

    def _settings(self, group: Group, resumes: bool) -> Settings:
        config, workers, folder = self._config, self._config.workers, str(self._context.file.folder)
        return Settings(
            layout=Layout(workers=len(group), devices=workers.gpus or workers.tpus or workers.cpu_devices),
            url=config.checkpoint.url,
            storage_options=config.checkpoint.storage_options,
            steps=config.steps,
            folder=os.path.relpath(folder) if is_in_job_copy(folder) else folder,  # each node has its own copy
            resumes=resumes,
            seed=config.seed,
            params=self._context.file.storable_params(),
            save_every=config.checkpoint.every if isinstance(config.checkpoint.every, int) else None,
            snapshots=self._context.takes_snapshots,
            best_metric=config.checkpoint.keep.best.metric if config.checkpoint.keep.best else None,
            compare_replicas=config.checkpoint.replica_check != "off",
            afresh=tuple(config.recovery.afresh_on_resize),
            covers=cover(group.nodes) if self._context.takes_snapshots else (),
        )

    def _assignment(self, group: Group, settings: Settings, rank: int, addresses: list[str]) -> Assignment:
        workers = self._config.workers
        seat: Reservation = group.seats[rank]
        threads = None
        if not (workers.gpus or workers.tpus):  # a private cluster has the machine to itself
            threads = max(int(workers.cpus), (os.cpu_count() or 1) // len(group) if cluster.is_private() else 0, 1)
        return Assignment(
            attempt=self._context.attempts,
            rank=rank,
            addresses=addresses,
            devices=Devices(workers.cpu_devices, workers.gpus, workers.tpus, threads),
            accelerators=seat.place.accelerators if seat.place else {},
            neighbours=group.nodes.count(group.nodes[rank]),
            keeper=seat.keeper,
            function=self._config.train,
            params=self._config.params,
            settings=settings,
        )
