"""The keeper on each node of the run, and the orphaned keepers that a dead coordinator has left.

A new command asks the orphans for snapshots as it asks its own keepers, but only if the newest record of the log is
their writer's. It claims the run once its workers have loaded the snapshot, and uses that only if the record was still
the newest. So a start that fails before it resumes leaves the orphans to the next.
"""

import contextlib
import functools
import hashlib
import itertools
import logging
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import NamedTuple

import ray
from ray.actor import ActorHandle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shardpoint.plan.snapshots import Part
from shardpoint.protocol.messages import Moment
from shardpoint.runs.log import View
from shardpoint.runs.writer import Writer
from shardpoint_orchestrator.machine.commands import ReleaseSnapshots
from shardpoint_orchestrator.machine.events import OrphanLost, Reservation
from shardpoint_orchestrator.machine.rules.restoring import RUN_HAS_CHANGED
from shardpoint_orchestrator.machine.state import Inheritance
from shardpoint_orchestrator.runtime.threads import Post, TaskQueue
from shardpoint_workers.sites import Site
from shardpoint_workers.snapshots.lifetime import Keeper

logger = logging.getLogger("shardpoint")

_NAMESPACE = "shardpoint"
_DYING_SECONDS = 5.0  # for Ray to notice that a coordinator has just died
_ANSWER_SECONDS = 10.0
_THREADS = 64  # Each coordinator that it has served keeps one, and each worker of its node may use a few.


class Holder(NamedTuple):
    number: int  # by which the machine knows it. That of an orphan is negative
    actor: ActorHandle
    node: str


class Keepers:
    """Ray knows each by the run's URL and the name of its writer. After `find`, the methods run in the task queue."""

    def __init__(self, writer: Writer, keep_seconds: float, tasks: TaskQueue, post: Post) -> None:
        self._writer, self._keep_seconds, self._tasks, self._post = writer, keep_seconds, tasks, post
        self._prefix = hashlib.sha256(writer.store.url.encode(errors="backslashreplace")).hexdigest()[:16]
        self._started: dict[str, Holder] = {}  # by node
        self._ready: set[Holder] = set()
        self._orphans: list[Holder] = []
        self._numbers = itertools.count()
        self._last_attempt = 0  # of the dead coordinator
        self._has_resumed = False
        self.on_change: Callable[[str], None] = lambda node: None

    def find(self, view: View) -> Inheritance | None:
        """Ends the orphans that nobody can use any more, as another writer has come after theirs."""
        names = [one["name"] for one in ray.util.list_named_actors(True) if one["namespace"] == _NAMESPACE]
        calls = {}
        for name in (name for name in names if name.startswith(f"{self._prefix}/")):
            with contextlib.suppress(ValueError):  # it has just ended
                keeper = ray.get_actor(name, _NAMESPACE)
                calls[keeper.orphaned_snapshots.remote(_DYING_SECONDS)] = keeper, name.split("/")[1]
        reasons, found = set(), []
        for call in ray.wait(list(calls), num_returns=len(calls), timeout=_ANSWER_SECONDS)[0] if calls else ():
            with contextlib.suppress(ray.exceptions.RayError):
                (keeper, writer), orphaned_snapshots = calls[call], ray.get(call)
                if orphaned_snapshots is None:
                    reasons.add("another coordinator of this run is still alive")
                elif orphaned_snapshots[1] and writer in view.last_writers():
                    found.append(self._take(keeper, writer, *orphaned_snapshots))
                else:
                    ray.kill(keeper)
                    reasons.update([RUN_HAS_CHANGED] * bool(orphaned_snapshots[1]))
        if not found:
            for reason in sorted(reasons):
                logger.warning("%s, so its snapshots are not used", reason)
            return None
        floor = Moment(max((entry.step for entry in view.lineage()), default=0) + 1)
        return Inheritance(tuple(found), self._last_attempt, floor)

    def _take(self, keeper: ActorHandle, writer: str, site: Site, parts: list[Part]) -> Reservation:
        number = -1 - len(self._orphans)
        self._orphans.append(Holder(number, keeper, site.node))
        self._writer.follows.add(writer)
        self._last_attempt = max(self._last_attempt, *(part.snapshot.attempt for part in parts))
        self._serve(keeper, lambda _: self._post(OrphanLost(number)))
        return Reservation(number, number, site.node, site.host, False)

    def _serve(self, keeper: ActorHandle, on_death: Callable[[object], None]) -> ray.ObjectRef:
        pending = keeper.live.remote()
        self._tasks.when_done(pending, on_death)
        return keeper.serve.remote([pending])

    def on(self, node: str) -> Holder | None:
        """Gives a node's keeper, once that has answered."""
        return holder if (holder := self._started.get(node)) in self._ready else None

    def holders(self) -> dict[int, Holder]:
        return {holder.number: holder for holder in (*self._ready, *self._orphans)}

    def keep_on(self, nodes: Collection[str]) -> None:
        for node in self._started.keys() - nodes:
            self._end(self._started[node])
        for node in set(nodes) - self._started.keys():
            number = next(self._numbers)
            self._started[node] = holder = Holder(number, self._start(node, number), node)
            call = self._serve(holder.actor, functools.partial(self._lost, holder))
            self._tasks.when_done(call, functools.partial(self._answered, holder))

    def _start(self, node: str, number: int) -> ActorHandle:
        kind = ray.remote(Keeper).options(
            name=f"{self._prefix}/{self._writer.name}/{number}",
            namespace=_NAMESPACE,
            lifetime="detached",
            num_cpus=0,
            max_concurrency=_THREADS,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
        )
        return kind.remote(self._keep_seconds)

    def _answered(self, holder: Holder, answer: Future[None]) -> None:
        if self._started.get(holder.node) is holder and not answer.exception():
            self._ready.add(holder)
            self.on_change(holder.node)

    def _lost(self, holder: Holder, _: object = None) -> None:
        if self._started.get(holder.node) is holder:
            self._end(holder)
            self.on_change(holder.node)

    def _end(self, holder: Holder) -> None:
        ray.kill(self._started.pop(holder.node).actor)
        self._ready.discard(holder)

    def replace(self, number: int) -> None:
        if holder := self.holders().get(number):
            self._lost(holder)

    def release(self, command: ReleaseSnapshots) -> None:
        self._has_resumed = True
        if all(snapshot.attempt > self._last_attempt for snapshot in command.except_for):
            self._end_orphans()
        for holder in self.holders().values():
            holder.actor.release.remote(command.before_attempt, command.except_for)

    def _end_orphans(self) -> None:
        while self._orphans:
            ray.kill(self._orphans.pop().actor)

    def close(self) -> None:
        """A start that has failed before it resumed leaves the orphans to the next."""
        self.keep_on(())
        if self._has_resumed:
            self._end_orphans()
