"""The run's heirs on a shared cluster: this command's own, and those that a dead coordinator has left.

A new command asks the old heirs for snapshots as it asks keepers, but only if the newest record of the log is their
writer's. It claims the run once its workers have loaded the snapshot, and uses that only if the record was still the
newest. So a start that fails before it resumes leaves the heirs to the next.
"""

import contextlib
import functools
import hashlib
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Collection
from typing import NamedTuple

import ray
from ray.actor import ActorHandle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shardpoint.plan.snapshots import Part
from shardpoint.protocol.messages import Moment
from shardpoint.runs.log import View
from shardpoint.runs.writer import Writer
from shardpoint_orchestrator.machine.commands import ReleaseSnapshots
from shardpoint_orchestrator.machine.events import HeirLost, Reservation
from shardpoint_orchestrator.machine.rules.restoring import RUN_HAS_CHANGED
from shardpoint_orchestrator.machine.state import Inheritance
from shardpoint_orchestrator.runtime.threads import Post, TaskQueue
from shardpoint_workers.snapshots.heir import Heir
from shardpoint_workers.snapshots.keeper import Site

logger = logging.getLogger("shardpoint")

_NAMESPACE = "shardpoint"
_DYING_SECONDS = 5.0  # for Ray to notice that a coordinator has just died
_ANSWER_SECONDS = 10.0
_MOST_LOSSES = 3  # of heirs on one node, after which it gets none


class Holder(NamedTuple):
    keeper: ActorHandle
    site: Site


class Heirs:
    """Ray knows each by the run's URL and the name of its writer. After `find`, the methods run in the task queue."""

    def __init__(self, writer: Writer, keep_seconds: float | None, tasks: TaskQueue, post: Post) -> None:
        self._writer, self._keep_seconds, self._tasks, self._post = writer, keep_seconds, tasks, post
        self._prefix = hashlib.sha256(writer.store.url.encode(errors="backslashreplace")).hexdigest()[:16]
        self._own: dict[str, ActorHandle] = {}  # by node
        self._numbers, self._losses = itertools.count(), Counter[str]()
        self._last_attempt = 0  # of the dead coordinator
        self._has_resumed = False
        self.inherited: dict[int, Holder] = {}  # by the machine's number for each, which is below those of keepers
        self.on_loss: Callable[[str], None] = lambda node: None

    def find(self, view: View) -> Inheritance | None:
        """Ends the heirs that nobody can use any more, as another writer has come after theirs."""
        names = [one["name"] for one in ray.util.list_named_actors(True) if one["namespace"] == _NAMESPACE]
        calls = {}
        for name in (name for name in names if name.startswith(f"{self._prefix}/")):
            with contextlib.suppress(ValueError):  # it has just ended
                heir = ray.get_actor(name, _NAMESPACE)
                calls[heir.orphaned_snapshots.remote(_DYING_SECONDS)] = heir, name.split("/")[1]
        reasons = set()
        for call in ray.wait(list(calls), num_returns=len(calls), timeout=_ANSWER_SECONDS)[0] if calls else ():
            with contextlib.suppress(ray.exceptions.RayError):
                (heir, writer), orphaned_snapshots = calls[call], ray.get(call)
                if orphaned_snapshots is None:
                    reasons.add("another coordinator of this run is still alive")
                elif orphaned_snapshots[1] and writer in view.last_writers():
                    self._take(heir, writer, *orphaned_snapshots)
                else:
                    ray.kill(heir)
                    reasons.update([RUN_HAS_CHANGED] * bool(orphaned_snapshots[1]))
        if not self.inherited:
            for reason in sorted(reasons):
                logger.warning("%s, so its snapshots are not used", reason)
            return None
        holders = tuple(Reservation(n, n, one.site.node, one.site.host, False) for n, one in self.inherited.items())
        return Inheritance(holders, self._last_attempt, Moment(max((e.step for e in view.lineage()), default=0) + 1))

    def _take(self, heir: ActorHandle, writer: str, site: Site, parts: list[Part]) -> None:
        number = -1 - len(self.inherited)
        self.inherited[number] = Holder(heir, site)
        self._writer.follows.add(writer)
        self._last_attempt = max(self._last_attempt, *(part.snapshot.attempt for part in parts))
        self._serve(heir, lambda _: self._post(HeirLost(number)))

    def _serve(self, heir: ActorHandle, on_death: Callable[[object], None]) -> None:
        pending = heir.live.remote()
        heir.serve.remote([pending])
        self._tasks.when_done(pending, on_death)

    def of(self, node: str) -> ActorHandle:
        if self._keep_seconds and node not in self._own and self._losses[node] < _MOST_LOSSES:
            kind = ray.remote(Heir).options(
                name=f"{self._prefix}/{self._writer.name}/{next(self._numbers)}",
                namespace=_NAMESPACE,
                lifetime="detached",
                num_cpus=0,
                max_concurrency=64,  # each coordinator that it has served keeps one thread
                scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
            )
            self._own[node] = heir = kind.remote(self._keep_seconds)
            self._serve(heir, functools.partial(self._lost, node, heir))
        return self._own.get(node)

    def _lost(self, node: str, heir: ActorHandle, _: object) -> None:
        if self._own.get(node) is heir:
            del self._own[node]
            self._losses[node] += 1
            self.on_loss(node)

    def keep_on(self, nodes: Collection[str]) -> None:
        for node in self._own.keys() - nodes:
            ray.kill(self._own.pop(node))
        for node in nodes:
            self.of(node)

    def release(self, command: ReleaseSnapshots) -> None:
        self._has_resumed = True
        if all(snapshot.attempt > self._last_attempt for snapshot in command.except_for):
            self._end_inherited()
        for heir in (*self._own.values(), *(one.keeper for one in self.inherited.values())):
            heir.release.remote(command.before_attempt, command.except_for)

    def _end_inherited(self) -> None:
        while self.inherited:
            ray.kill(self.inherited.popitem()[1].keeper)

    def close(self) -> None:
        """A start that has failed before it resumed leaves the inheritance to the next."""
        self._keep_seconds = None
        self.keep_on(())
        if self._has_resumed:
            self._end_inherited()
