"""The commands that go to the snapshot keepers."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import ray
from ray.actor import ActorHandle

from shardpoint.errors import DamagedError, ShardpointError, plain
from shardpoint.plan.snapshots import Whole
from shardpoint.protocol.messages import Check, Uploaded
from shardpoint.stores.threads import in_background
from shardpoint_orchestrator.machine.commands import CopySnapshot, ListSnapshots, Upload
from shardpoint_orchestrator.machine.events import KeeperUploaded, Opened, Restorable, SnapshotOpened, SnapshotsFound
from shardpoint_orchestrator.runtime.cluster.keepers import Keepers
from shardpoint_orchestrator.runtime.storing import Assembler, PendingSave
from shardpoint_orchestrator.runtime.threads import Post, TaskQueue
from shardpoint_workers.messages import FileToUpload, InMemory, MemoryFile
from shardpoint_workers.snapshots.keeper import Destination
from shardpoint_workers.snapshots.memory import unpack_report

_GONE = "a process that held a part of it is gone"


class KeeperCalls:
    """Its methods run in the task queue. The machine hears of a dead keeper from the reservations."""

    def __init__(self, keepers: Keepers, assembler: Assembler, tasks: TaskQueue, post: Post) -> None:
        self._keepers, self._assembler, self._tasks, self._post = keepers, assembler, tasks, post

    def list(self, command: ListSnapshots, spared: Callable[[str], Sequence[int]]) -> None:
        """`spared` gives the process ids of the workers on a node that must stay alive."""

        def answered(keeper: int, answer: Future[Any]) -> None:
            if not answer.exception():
                self._post(SnapshotsFound(command.number, keeper, tuple(answer.result())))

        for keeper, holder in self._keepers.holders().items():
            if keeper in command.keepers:
                call = holder.actor.parts.remote(command.ended, spared(holder.node))
                self._tasks.when_done(call, functools.partial(answered, keeper))

    def copy(self, command: CopySnapshot) -> None:
        keepers = self._keepers.holders()
        if {command.to, command.held.keeper} <= keepers.keys():
            part = command.held.part
            keepers[command.to].actor.copy.remote(keepers[command.held.keeper].actor, part, part.name)

    def open(self, snapshot: Whole) -> None:
        keepers = {n: (one.actor, one.node) for n, one in self._keepers.holders().items()}

        def work() -> None:
            result: Opened | ShardpointError = DamagedError(_GONE)
            try:
                if snapshot.keepers <= keepers.keys():
                    result = self._open(snapshot, keepers)
            except Exception as error:
                result = plain(error)
            self._post(SnapshotOpened(snapshot, result))

        in_background(work)

    def _open(self, snapshot: Whole, keepers: dict[int, tuple[ActorHandle, str]]) -> Opened:
        holders = sorted({*snapshot.descriptions, *snapshot.data})
        try:
            answers = ray.get([keepers[held.keeper][0].describe.remote(held.part) for held in holders])
        except ray.exceptions.RayError:
            raise DamagedError(_GONE) from None
        described = {held: (*unpack_report(data), paths) for held, (data, paths) in zip(holders, answers, strict=True)}
        assembled = self._assembler.assemble([described[held][0] for held in snapshot.descriptions])
        assembly, files = assembled.assembly, {}
        for rank, number in assembly.origins:
            held = snapshot.data[rank]
            _, places, paths = described[held]
            place = places.get((rank, number))
            if place is None or place.steady not in paths:
                raise DamagedError(f"a large value of worker {rank}'s own was lost with the process that held it")
            size = assembled.reports[rank].files[number]
            files[rank, number] = MemoryFile(*keepers[held.keeper], held.part.name, place, paths[place.steady], size)
        order = Check(assembly.catalog, InMemory(snapshot.id.step, [*files.values()], assembly.last_file))
        state = Restorable(assembled.reports[0].progress, len(assembled.reports), "memory")
        return Opened(state, order, assembled._replace(snapshot=snapshot, files=files))

    def upload(self, command: Upload, destination: Destination) -> None:
        pending: PendingSave = command.save
        _, reports, snapshot, files = pending.assembled
        assert snapshot is not None and files is not None
        by_keeper = defaultdict[int, Any](list)
        for rank, targets in enumerate(pending.save.targets):
            weights, checks = reports[rank].weights_by_file(), defaultdict(list)
            for item, (crc, _) in zip(reports[rank].items, reports[rank].checksums, strict=True):
                checks[item.piece.file].append((item.piece.offset, item.piece.size, crc))
            for _, changes, _ in reports[rank].changed:
                checks[changes.file].append((changes.offset, changes.size, changes.crc))
            by_keeper[snapshot.data[rank].keeper] += [
                FileToUpload(
                    file.buffer,
                    file.place,
                    file.size,
                    target,
                    weights.get(n, []),
                    checks[n],
                    reports[rank].steady.get(n),
                    [(one, files[rank, one.changes.file].place.offset) for one in reports[rank].to_merge(n)],
                )
                for n, target in targets.items()
                for file in [files[rank, n]]
            ]

        def answered(keeper: int, answer: Future[Any]) -> None:
            result = DamagedError(_GONE) if answer.exception() else answer.result()
            if isinstance(result, ShardpointError):
                outcome = Uploaded(command.moment, error=result)
            else:
                outcome = Uploaded(command.moment, result)
            self._post(KeeperUploaded(command.number, keeper, outcome))

        for keeper, holder in self._keepers.holders().items():
            if keeper in by_keeper:
                call = holder.actor.upload.remote(snapshot.id, by_keeper[keeper], destination)
                self._tasks.when_done(call, functools.partial(answered, keeper))
