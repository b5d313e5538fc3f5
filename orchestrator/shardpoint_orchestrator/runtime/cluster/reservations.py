"""The run's places in the cluster: each a placement group of one bundle, perhaps with a standby."""

import functools
import itertools
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

import ray
from ray.actor import ActorHandle
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from shardpoint.protocol.config import Workers
from shardpoint.stores.threads import in_background
from shardpoint_orchestrator.machine.commands import Place, Seated
from shardpoint_orchestrator.machine.events import (
    Draining,
    HeadSilent,
    Request,
    Reservation,
    ReservationsChanged,
    StandbyReady,
)
from shardpoint_orchestrator.runtime.cluster import connection, ray_private
from shardpoint_orchestrator.runtime.cluster.capacity import Capacity, Shortage
from shardpoint_orchestrator.runtime.cluster.keepers import Holder, Keepers
from shardpoint_orchestrator.runtime.threads import Post, TaskQueue, guarded
from shardpoint_workers.anchor import Anchor
from shardpoint_workers.environment import Forwarded
from shardpoint_workers.messages import Program, Readiness, Role
from shardpoint_workers.sites import Site, own_site
from shardpoint_workers.worker import Worker

_PLACING_SECONDS = 2.0  # for which a reservation that was just asked for counts as coming, even if it has no place yet
_ADMISSION_SECONDS = 5.0  # for the reservations to take the gang's place
_SILENT_TICKS = 150  # a quarter of the minute that Ray waits for its head
_LOOK_SECONDS = 1.0
_QUICK_LOOK_SECONDS = 0.1  # while a reservation is coming


@dataclass(eq=False)
class Bundle:
    number: int
    group: PlacementGroup
    pin: str | None  # the only node that it may be on
    asked_at: float = 0.0  # for its site
    site: Site | None = None  # once Ray has placed it
    standby: ActorHandle = None
    expected: Seated | None = None  # the place for which the standby runs the function
    is_preparing: bool = False
    is_warm: bool = False

    def within(self, remote: Any, **options: object) -> Any:
        return remote.options(scheduling_strategy=PlacementGroupSchedulingStrategy(self.group, 0), **options)

    def drop_standby(self) -> None:
        if self.standby is not None:
            ray.kill(self.standby)
        self.standby, self.is_preparing, self.is_warm = None, False, False


class Standbys(NamedTuple):
    environment: Forwarded
    preload: list[str]  # modules
    program: Program
    role: Callable[[Seated], Role]


class _Look(NamedTuple):
    placed: Mapping[object, list[str]] = {}  # by the id of a group that was waiting: its nodes
    stranded: frozenset[int] = frozenset()  # reservations that wait for a node that is gone
    shortage: Shortage = Shortage()


class Reservations:
    """Each has a placement group to itself, since Ray frees a group, and moves its lost bundles, only as a whole.

    The least that a run needs are first asked for as one group, the gang, so that they are packed and come together or
    not at all. Then each takes the place of one of its bundles. The methods run in the task queue.
    """

    def __init__(self, workers: Workers, standbys: Standbys, keepers: Keepers, tasks: TaskQueue, post: Post) -> None:
        self.keepers, keepers.on_change = keepers, self._keeper_changed
        self._workers, self._standbys, self._tasks, self._post = workers, standbys, tasks, post
        self.bundles: dict[int, Bundle] = {}
        self.on_new_keeper: Callable[[Holder], None] = lambda keeper: None
        self._numbers = itertools.count()
        self._place, self._look, self._told = Place(), _Look(), ReservationsChanged()
        self._gang: PlacementGroup = None
        self._fails_ahead = False  # whether the function has, in a standby
        self._silent_ticks = 0  # since the head last answered
        self._gang_asked_at, self._has_least = 0.0, False
        self._own_node, self._anchor = ray.get_runtime_context().get_node_id(), None
        self._closed = threading.Event()

    def open(self) -> None:
        if connection.is_private():  # which nobody else uses
            for _ in range(self._workers.count.min):
                self._add()
            self._has_least = True
        else:
            self._ask_for_gang()
        self._watcher = in_background(functools.partial(guarded, self._post, self._watch))

    def _ask_for_gang(self) -> None:
        self._gang_asked_at = time.monotonic()
        self._gang = ray.util.placement_group([self._workers.bundle] * self._workers.count.min, strategy="PACK")

    def close(self) -> None:
        self._closed.set()
        self.keepers.close()
        self._watcher.result()
        for group in [bundle.group for bundle in self.bundles.values()] + [self._gang] * bool(self._gang):
            ray.util.remove_placement_group(group)

    def _add(self, pin: str | None = None, avoid: frozenset[str] = frozenset()) -> None:
        nodes = pin or (avoid and f"!in({','.join(sorted(avoid))})")
        selector = [{"ray.io/node-id": nodes}] if nodes else None
        group = ray.util.placement_group([self._workers.bundle], bundle_label_selector=selector)
        bundle = Bundle(next(self._numbers), group, pin)
        self.bundles[bundle.number] = bundle
        self._locate(bundle)
        self._start_standby(bundle)  # so that it imports TensorFlow meanwhile

    def _remove(self, number: int) -> None:
        ray.util.remove_placement_group(self.bundles.pop(number).group)

    def _keeper_changed(self, node: str) -> None:
        """A keeper that is lost may have gone with its node, and Ray then moves the bundles that it can."""
        keeper = self.keepers.on(node)
        for bundle in () if keeper else self.bundles.values():
            if bundle.site and bundle.site.node == node:
                bundle.drop_standby()
                self._locate(bundle)
        self._update()
        if keeper:
            self.on_new_keeper(keeper)

    def place(self, place: Place) -> None:
        self._place = place
        self._update()

    def take_standby(self, bundle: Bundle) -> ActorHandle:
        self._start_standby(bundle)
        worker, bundle.standby, bundle.is_preparing, bundle.is_warm = bundle.standby, None, False, False
        self._tasks.submit(self._update)
        return worker

    def _start_standby(self, bundle: Bundle) -> None:
        if bundle.standby is None:
            options = {} if connection.is_private() else {"runtime_env": {"env_vars": connection.hashing()}}
            kind = bundle.within(ray.remote(Worker), num_cpus=0, max_concurrency=8, **options)
            bundle.standby = kind.remote(self._standbys.environment, self._standbys.preload)

    def _warm_up(self, bundle: Bundle) -> None:
        places = (one for one in self._place.ahead if one.reservation == bundle.number and not self._fails_ahead)
        place = next(places, None)
        if bundle.is_preparing and place != bundle.expected:
            bundle.drop_standby()
        self._start_standby(bundle)
        if bundle.site and (keeper := self.keepers.on(bundle.site.node)) and not bundle.is_preparing:
            bundle.is_preparing, bundle.expected = True, place
            beside = keeper.actor if bundle.number in self._place.running else None
            role = place and self._standbys.role(place)
            call = bundle.standby.prepare.remote(self._standbys.program, bundle.site.accelerators, role, beside)
            self._tasks.when_done(call, functools.partial(self._warmed, bundle, bundle.standby))

    def _warmed(self, bundle: Bundle, standby: ActorHandle, answer: Future[Readiness]) -> None:
        """A standby counts as warm even if it has died, since whoever takes it then starts another."""
        if bundle.standby is not standby:
            return
        if not answer.exception() and answer.result().has_failed:
            self._fails_ahead = True
        else:
            bundle.is_warm = True
        if not answer.exception():
            where, seconds, memory, _ = answer.result()
            self._post(
                StandbyReady(
                    "the function begins, as it fails in a standby" if self._fails_ahead else where, seconds, memory
                )
            )
        self._update()

    def _locate(self, bundle: Bundle) -> None:
        resources = self._workers.bundle
        cpus, gpus = resources.pop("CPU", 0), resources.pop("GPU", 0)
        task = bundle.within(ray.remote(max_calls=1)(own_site), num_cpus=cpus, num_gpus=gpus, resources=resources)
        bundle.site, bundle.asked_at = None, time.monotonic()
        self._tasks.when_done(task.remote(), functools.partial(self._located, bundle))

    def _located(self, bundle: Bundle, answer: Future[Site]) -> None:
        if bundle.number not in self.bundles or self._closed.is_set():
            return
        if answer.exception():
            self._locate(bundle)
        else:
            bundle.site = answer.result()
        self._update()

    def _update(self) -> None:
        """Brings the reservations in line with the last Place, and tells the machine of any change."""
        if self._closed.is_set():
            return
        if self._has_least:  # a further bundle that came first could take the room that the least need
            self._resize()
        for number in self._place.warm & self.bundles.keys():
            self._warm_up(self.bundles[number])
        self.keepers.keep_on(nodes := {one.site.node for one in self.bundles.values() if one.site})
        ready = tuple(
            Reservation(one.number, keeper.number, one.site.node, one.site.host, one.is_warm)
            for one in self.bundles.values()
            if one.site and (keeper := self.keepers.on(one.site.node))
        )
        if nodes and self._own_node not in nodes and self._anchor is None:
            here = NodeAffinitySchedulingStrategy(self._own_node, soft=False)
            self._anchor = ray.remote(Anchor).options(num_cpus=0, scheduling_strategy=here).remote()
        changed = ReservationsChanged(ready, self._are_coming(), *self._look.shortage)
        if changed != self._told:
            self._told = changed
            self._post(changed)

    def _are_coming(self) -> bool:
        recent = time.monotonic() - _PLACING_SECONDS
        if self._gang:
            return self._gang_asked_at > recent
        if not self._has_least:
            return True
        bundles = list(self.bundles.values())
        waiting = (one.group.id in self._look.placed or one.asked_at > recent for one in bundles if not one.site)
        return any(waiting) or not all(self.keepers.on(site.node) for one in bundles if (site := one.site))

    def _resize(self) -> None:
        """A bundle never moves, so one on a node to avoid gets a replacement, and is given up if it can be."""
        count, avoid = self._workers.count, frozenset() if connection.is_private() else self._place.avoid
        good = [one for one in self.bundles.values() if not (one.site and one.site.node in avoid)]
        spare = [one for one in self.bundles.values() if one.number not in self._place.keep]
        surplus = sorted((one for one in spare if one in good), key=lambda one: (bool(one.site), -one.number))
        for bundle in (*surplus[: max(len(good) - count.max, 0)], *(one for one in spare if one not in good)):
            self._remove(bundle.number)
        for _ in range(count.max - len(good)):
            self._add(avoid=avoid)

    def tick(self) -> None:
        """Counts ticks and not seconds, which leaves out any time for which this process was paused."""
        self._silent_ticks += 1
        if self._silent_ticks % _SILENT_TICKS == 0:
            self._post(HeadSilent())

    def _watch(self) -> None:
        """Runs on a thread of its own, since the cluster's head may be slow to answer."""
        draining: frozenset[str] = frozenset()
        capacity = Capacity(self._workers)
        while True:
            if (now := frozenset(ray_private.draining_nodes())) != draining:
                if self._own_node in now - draining:  # the workers can move, and the coordinator cannot
                    self._post(Request(reason="the node that this command runs on is draining"))
                draining = now
                self._post(Draining(draining))
            self._silent_ticks = 0
            self._tasks.submit(self._looked, self._look_at_cluster(capacity))
            if self._closed.wait(_QUICK_LOOK_SECONDS if self._are_coming() else _LOOK_SECONDS):
                return

    def _look_at_cluster(self, capacity: Capacity) -> _Look:
        waiting = [one for one in list(self.bundles.values()) if not one.site]
        groups = [one.group for one in waiting] + ([gang] if (gang := self._gang) else [])
        tables = {group.id: ray.util.placement_group_table(group) for group in groups}
        placed = {
            key: [*one["bundles_to_node_id"].values()] for key, one in tables.items() if one["state"] == "CREATED"
        }
        alive = {node["NodeID"] for node in ray.nodes() if node["Alive"]} if waiting else set()
        stranded = frozenset(one.number for one in waiting if one.pin and one.pin not in alive)
        return _Look(placed, stranded, capacity.shortage() if groups else Shortage())

    def _looked(self, look: _Look) -> None:
        self._look = look
        if self._closed.is_set():
            return
        if self._gang and self._gang.id in look.placed:
            self._split_gang(look.placed[self._gang.id])
        for number in look.stranded & self.bundles.keys():
            self._remove(number)
        if not (self._has_least or self._gang):
            self._admit()
        self._update()

    def _split_gang(self, nodes: list[str]) -> None:
        for node in nodes:
            self._add(pin=node)
        ray.util.remove_placement_group(self._gang)
        self._gang = None

    def _admit(self) -> None:
        """Another job may have taken what the gang has freed. Two that each kept half would wait for ever."""
        placed = [one for one in self.bundles.values() if one.site or one.group.id in self._look.placed]
        if len(placed) >= self._workers.count.min:
            self._has_least = True
        elif all(time.monotonic() - one.asked_at > _ADMISSION_SECONDS for one in self.bundles.values()):
            for number in list(self.bundles):
                self._remove(number)
            self._ask_for_gang()
