"""The worker actors of one attempt: starting them, and carrying messages to and from them."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from typing import Any

import ray
from ray import ObjectRef
from ray.actor import ActorHandle

from shardpoint.errors import ShardpointError
from shardpoint.plan.snapshots import cover
from shardpoint.protocol.messages import Check, Halted, Imported
from shardpoint.stores.threads import in_background
from shardpoint_orchestrator.control.heartbeats import Stacks
from shardpoint_orchestrator.machine.commands import StartWorkers
from shardpoint_orchestrator.machine.events import FromWorker, Request, RoutesChecked, WorkerLost
from shardpoint_orchestrator.runtime import whereabouts
from shardpoint_orchestrator.runtime.assignments import Assignments
from shardpoint_orchestrator.runtime.cluster.keepers import Holder
from shardpoint_orchestrator.runtime.cluster.outputs import Outputs
from shardpoint_orchestrator.runtime.cluster.reservations import Bundle, Reservations
from shardpoint_orchestrator.runtime.threads import Post, TaskQueue
from shardpoint_workers import frames
from shardpoint_workers.messages import Introduction, Keepers
from shardpoint_workers.network.routes import CONNECT_SECONDS

_STACK_SECONDS = 2.0


class Attempt:
    """Its methods run in the task queue."""

    def __init__(
        self,
        command: StartWorkers,
        reservations: Reservations,
        assignments: Assignments,
        outputs: Outputs,
        tasks: TaskQueue,
        post: Post,
    ) -> None:
        self.number = command.attempt
        self._command, self._reservations, self._assignments = command, reservations, assignments
        self._outputs, self._tasks, self._post = outputs, tasks, post
        self._nodes = [one.node for one in command.reservations]
        self._covering = {covered: rank for rank, covered in enumerate(cover(self._nodes)) if covered is not None}
        self._bundles: list[Bundle] = []
        self._keeper_on: dict[str, ActorHandle] = {}  # by node
        self._workers: dict[int, ActorHandle] = {}
        self._introductions: dict[int, Introduction] = {}
        self._has_started = self._has_ended = False
        self._roles = assignments.roles(command)

    def start(self, before: "Attempt | None") -> None:
        """Takes over the workers that the attempt before has spared."""
        for rank in self._command.survivors:
            assert before is not None
            self._workers[rank], self._introductions[rank] = before._hand_over(self._command.reservations[rank].number)
        for rank, reservation in enumerate(self._command.reservations):
            bundle = self._reservations.bundles.get(reservation.number)
            keeper = self._reservations.keepers.holders().get(reservation.keeper)
            if bundle is None or keeper is None:
                self._post(WorkerLost(self.number, rank, "its node or its snapshot keeper was lost before it started"))
                return
            self._bundles.append(bundle)
            self._keeper_on[keeper.node] = keeper.actor
        for rank in range(len(self._bundles)):
            if rank in self._command.survivors:
                self._watch(rank)
            else:
                self._take_standby(rank, is_first=True)
        self._assign_once_introduced()

    def _watch(self, rank: int) -> None:
        self._keeper_of(rank).watch_over.remote(self.number, self._introductions[rank].pid)
        self._outputs.follow(self._nodes[rank], self._introductions[rank].output, rank)

    def _hand_over(self, reservation: int) -> tuple[ActorHandle, Introduction]:
        rank = [one.number for one in self._command.reservations].index(reservation)
        return self._workers.pop(rank), self._introductions[rank]

    def pids_on(self, node: str) -> list[int]:
        """Gives those of its workers that are meant to be alive."""
        return [
            one.pid for rank, one in self._introductions.items() if rank in self._workers and self._nodes[rank] == node
        ]

    def _when_done(self, call: ObjectRef, task: Callable[..., None], rank: int, *args: object) -> None:
        self._tasks.when_done(call, lambda result: task(result, rank, *args) if rank in self._workers else None)

    def _take_standby(self, rank: int, is_first: bool) -> None:
        self._workers[rank] = worker = self._reservations.take_standby(self._bundles[rank])
        self._when_done(
            worker.introduce.remote(self._assignments.program, self._roles[rank]), self._introduced, rank, is_first
        )

    def _is_in_place(self, rank: int) -> bool:
        site = self._bundles[rank].site
        return site is not None and site.node == self._nodes[rank]

    def _introduced(self, result: Future[Introduction], rank: int, is_first: bool) -> None:
        if result.exception() and is_first and self._is_in_place(rank):  # a standby may have died, or be out of date
            ray.kill(self._workers[rank])
            self._take_standby(rank, is_first=False)
        elif error := result.exception():
            self._post(WorkerLost(self.number, rank, f"it could not start: {error}"))
        else:
            self._introductions[rank] = result.result()
            self._watch(rank)
            self._assign_once_introduced()

    def _assign_once_introduced(self) -> None:
        ranks = range(len(self._bundles))
        if len(self._introductions) < len(ranks):
            return
        sites = [bundle.site for bundle in self._bundles if bundle.site]
        if lost := [rank for rank in ranks if not self._is_in_place(rank)]:
            self._post(WorkerLost(self.number, lost[0], "its node or its snapshot keeper was lost while it started"))
            return
        members = [self._introductions[rank] for rank in ranks]
        made = self._assignments.make(self._command, sites, members, list(map(self._keepers, ranks)))
        workers = ray.put([self._workers[rank] for rank in ranks])
        for rank, assignment in enumerate(made):
            self._workers[rank].start.remote(dataclasses.replace(assignment, workers=workers))
            self._collect(rank)
        self._has_started = True

    def _keepers(self, rank: int) -> Keepers:
        covering = self._covering.get(rank)
        return Keepers(self._keeper_of(rank), None if covering is None else self._keeper_of(covering))

    def _keeper_of(self, rank: int) -> ActorHandle:
        return self._keeper_on[self._nodes[rank]]

    def _collect(self, rank: int) -> None:
        self._when_done(self._workers[rank].collect.remote(self.number), self._collected, rank)

    def _collected(self, result: Future[tuple[int, tuple[object, ...]]], rank: int) -> None:
        error = result.exception()
        if isinstance(error, ray.exceptions.RayTaskError):
            self._post(Request(ShardpointError(f"{self._name(rank)} could not report what it logged: {error.cause}")))
        elif error:
            self._post(WorkerLost(self.number, rank, _cause(error)))
        else:
            sequence, messages = result.result()
            for imported in (one for one in messages if isinstance(one, Imported)):
                self._assignments.keep_code(imported)
            self._post(
                FromWorker(self.number, rank, sequence, tuple(m for m in messages if not isinstance(m, Imported)))
            )
            self._collect(rank)

    def _name(self, rank: int) -> str:
        return f"worker {rank} on {self._command.reservations[rank].host}"

    def check_routes(self) -> None:
        addresses = [one.address for _, one in sorted(self._introductions.items())] if self._has_started else []
        calls = {node: one.check_routes.remote(addresses).future() for node, one in self._keeper_on.items()}

        def gather() -> None:
            wait(calls.values(), CONNECT_SECONDS + 1)
            found = {node: call.result() for node, call in calls.items() if call.done() and not call.exception()}
            faults = tuple(map(found.get, self._nodes)) if addresses else ()
            self._post(RoutesChecked(self.number, faults, tuple(addresses)))

        in_background(gather)

    def stacks(self) -> Stacks:
        """Waits for some seconds at most, and so runs in a thread of its own."""
        workers = dict(self._workers) if self._has_started and not self._has_ended else {}
        threads = _answers({rank: worker.stacks.remote() for rank, worker in workers.items()})
        silent = workers.keys() - threads.keys()  # A thread may hold their interpreter.
        dumps = _answers({n: self._keeper_of(n).dump_stacks.remote(self._introductions[n].output) for n in silent})
        threads |= {rank: frames.of_dump(dumps.get(rank, ""), self._assignments.program.function) for rank in silent}
        return whereabouts.describe(dict(sorted(threads.items())), [one.host for one in self._command.reservations])

    def send(self, sequence: int, message: object) -> None:
        is_large = isinstance(message, Check) and len(self._workers) > 8
        self.send_each(sequence, [ray.put(message) if is_large else message] * len(self._nodes))

    def send_each(self, sequence: int, messages: Sequence[object]) -> None:
        for rank, worker in self._workers.items():
            worker.deliver.remote(self.number, sequence, messages[rank])

    def introduce_keeper(self, keeper: Holder) -> None:
        """Tells the workers of a keeper that has replaced another."""
        if self._has_ended or keeper.node not in self._keeper_on:
            return
        self._keeper_on[keeper.node] = keeper.actor
        beside = {rank for rank in self._introductions if self._nodes[rank] == keeper.node}
        for rank in beside:
            self._watch(rank)
        for rank in (
            beside.union(one for one, by in self._covering.items() if by in beside) if self._has_started else ()
        ):
            self._workers[rank].change_keepers.remote(self.number, self._keepers(rank))

    def end(self, spared: frozenset[int]) -> None:
        self._has_ended = True
        doomed = [self._workers.pop(rank) for rank in self._workers.keys() - spared]
        for node, keeper in self._keeper_on.items():
            keeper.end_workers.remote(self.number, self.pids_on(node))
        for worker in doomed:
            ray.kill(worker)
        for rank in (
            () if self._has_started else self._workers
        ):  # which are still where the attempt before has left them
            self._post(FromWorker(self.number, rank, 0, (Halted(),)))


def _answers(calls: Mapping[int, ObjectRef]) -> dict[int, Any]:
    futures = {rank: call.future() for rank, call in calls.items()}
    wait(futures.values(), _STACK_SECONDS)
    return {rank: future.result() for rank, future in futures.items() if future.done() and not future.exception()}


def _cause(error: BaseException) -> str:
    text = str(error)
    if isinstance(error, ray.exceptions.OutOfMemoryError) or "running low on memory" in text:
        return "its node ran out of memory, and Ray ended it"
    if any(phrase in text for phrase in ("node has died", "node was terminated", "marked dead")):
        return "its node is gone"
    return "its process was killed or crashed, perhaps for lack of memory"
