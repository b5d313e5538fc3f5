"""The run's places in the cluster: each a bundle of a placement group, with a keeper and perhaps a standby."""

import functools
import itertools
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from shardpoint_orchestrator.config.keys import Workers
from shardpoint_orchestrator.machine.commands import Place
from shardpoint_orchestrator.machine.events import Draining, Reservation, ReservationsChanged
from shardpoint_orchestrator.runtime import cluster, ray_private
from shardpoint_orchestrator.runtime.heirs import Heirs, Holder
from shardpoint_orchestrator.runtime.lanes import Lane, Post, guarded, in_background
from shardpoint_workers.keeper import Site, SnapshotKeeper
from shardpoint_workers.worker import Worker

_PLACING_SECONDS = 2.0  # for which a keeper that was just asked for counts as coming, even if it has no place yet
_FIXED_CLUSTER_SECONDS = 15.0  # for nodes that are just joining a cluster which cannot grow
_LOOK_SECONDS = 1.0
_QUICK_LOOK_SECONDS = 0.1  # while a keeper is coming


@dataclass(eq=False)
class Bundle:
    """What stands behind one reservation."""

    number: int
    group: Any
    index: int
    asked_at: float = 0.0  # for the keeper
    keeper: Any = None
    keeper_number: int = 0
    site: Site | None = None  # once the keeper is up
    standby: Any = None
    is_warm: bool = False

    def actor(self, kind: type, **options: Any) -> Any:
        strategy = PlacementGroupSchedulingStrategy(self.group, self.index)
        return ray.remote(kind).options(scheduling_strategy=strategy, max_concurrency=8, **options)


class _Look(NamedTuple):
    """What the cluster says of itself."""

    placed: frozenset[Any] = frozenset()  # the ids of groups
    shortage: str = ""
    hopeless_after: float | None = None


class Reservations:
    """The least that a run needs are placed together or not at all. Each further one has a group of its own.

    Its methods run on the lane.
    """

    def __init__(
        self, workers: Workers, environment: dict[str, str], preload: list[str], heirs: Heirs, lane: Lane, post: Post
    ) -> None:
        self.heirs, heirs.on_loss = heirs, self._heir_lost
        self._workers, self._worker_arguments, self._lane, self._post = workers, (environment, preload), lane, post
        self.bundles: dict[int, Bundle] = {}
        self.on_new_keeper: Callable[[Bundle], None] = lambda bundle: None
        self._numbers, self._keeper_numbers = itertools.count(), itertools.count()
        self._place, self._look, self._told = Place(), _Look(), ReservationsChanged()
        self._has_least = False
        self._closed = threading.Event()

    def open(self) -> None:
        least = self._workers.count.min
        group = ray.util.placement_group([self._workers.bundle] * least, strategy="PACK")
        for index in range(least):
            self._add(group, index)
        self._watcher = in_background(functools.partial(guarded, self._post, self._watch))

    def close(self) -> None:
        """Removing a group ends its actors."""
        self._closed.set()
        self.heirs.close()
        self._watcher.result()
        for group in {bundle.group.id: bundle.group for bundle in self.bundles.values()}.values():
            ray.util.remove_placement_group(group)

    def _add(self, group: Any, index: int) -> None:
        bundle = Bundle(next(self._numbers), group, index)
        self.bundles[bundle.number] = bundle
        self._start_keeper(bundle)
        self._warm_up(bundle)  # so that it imports TensorFlow while the keeper starts

    def keepers(self) -> dict[int, Bundle]:
        return {bundle.keeper_number: bundle for bundle in self.bundles.values() if bundle.site}

    def holders(self) -> dict[int, Holder]:
        """All that the machine may ask for snapshots."""
        own = {number: Holder(one.keeper, one.site) for number, one in self.keepers().items() if one.site}
        return {**own, **self.heirs.inherited}

    def _heir_lost(self, node: str) -> None:
        for bundle in self.keepers().values():
            if bundle.site and bundle.site.node == node:
                self.on_new_keeper(bundle)

    def place(self, place: Place) -> None:
        self._place = place
        self._update()

    def replace_keeper(self, keeper: int) -> None:
        if bundle := self.keepers().get(keeper):
            self._start_keeper(bundle)
            self._update()

    def take_standby(self, bundle: Bundle) -> Any:
        self._warm_up(bundle)
        worker, bundle.standby, bundle.is_warm = bundle.standby, None, False
        self._lane.submit(self._update)
        return worker

    def _warm_up(self, bundle: Bundle) -> None:
        if bundle.standby is None:
            bundle.standby = standby = bundle.actor(Worker, num_cpus=0).remote(*self._worker_arguments)
            self._lane.when_done(standby.introduce.remote(), functools.partial(self._warmed, bundle, standby))

    def _warmed(self, bundle: Bundle, standby: Any, _: Future[Any]) -> None:
        """Even if it has died: whoever takes it then starts another."""
        if bundle.standby is standby:
            bundle.is_warm = True
            self._update()

    def _start_keeper(self, bundle: Bundle) -> None:
        for actor in (bundle.keeper, bundle.standby):  # the standby has most likely gone the same way
            if actor is not None:
                ray.kill(actor)
        resources = self._workers.bundle
        cpus, gpus = resources.pop("CPU", 0), resources.pop("GPU", 0)
        bundle.keeper = bundle.actor(SnapshotKeeper, num_cpus=cpus, num_gpus=gpus, resources=resources).remote()
        bundle.keeper_number, bundle.site, bundle.standby, bundle.is_warm = (
            next(self._keeper_numbers),
            None,
            None,
            False,
        )
        bundle.asked_at = time.monotonic()
        self._follow(bundle, bundle.keeper.site.remote())

    def _follow(self, bundle: Bundle, call: Any) -> None:
        self._lane.when_done(call, functools.partial(self._keeper_answered, bundle, bundle.keeper_number))

    def _keeper_answered(self, bundle: Bundle, keeper: int, answer: Future[Site]) -> None:
        if bundle.keeper_number != keeper or bundle.number not in self.bundles or self._closed.is_set():
            return
        if answer.exception():
            self._start_keeper(bundle)
            self._update()
            return
        bundle.site, self._has_least = answer.result(), True
        self._follow(bundle, bundle.keeper.live.remote())
        self._update()
        self.on_new_keeper(bundle)

    def _update(self) -> None:
        """Brings the reservations in line with the last Place, and tells the machine of any change."""
        if self._closed.is_set():
            return
        if self._has_least:  # a further bundle that came first could take the room that the least need
            self._resize()
        for number in self._place.warm & self.bundles.keys():
            self._warm_up(self.bundles[number])
        ready = tuple(
            Reservation(one.number, one.keeper_number, one.site.node, one.site.host, one.is_warm)
            for one in self.bundles.values()
            if one.site
        )
        self.heirs.keep_on({one.node for one in ready})
        changed = ReservationsChanged(ready, self._are_coming(), self._look.shortage, self._look.hopeless_after)
        if changed != self._told:
            self._told = changed
            self._post(changed)

    def _are_coming(self) -> bool:
        recent = time.monotonic() - _PLACING_SECONDS
        waiting = (bundle for bundle in list(self.bundles.values()) if not bundle.site)
        return any(bundle.group.id in self._look.placed or bundle.asked_at > recent for bundle in waiting)

    def _resize(self) -> None:
        """A bundle never moves, so one on a node to avoid gets a replacement, and is given up if it can be."""
        count, avoid = self._workers.count, frozenset() if cluster.is_private() else self._place.avoid
        good = [one for one in self.bundles.values() if not (one.site and one.site.node in avoid)]
        spare = [one for one in self.bundles.values() if one.number >= count.min and one.number not in self._place.keep]
        surplus = sorted((one for one in spare if one in good), key=lambda one: (bool(one.site), -one.number))
        for bundle in (*surplus[: max(len(good) - count.max, 0)], *(one for one in spare if one not in good)):
            ray.util.remove_placement_group(self.bundles.pop(bundle.number).group)
        selector = [{"ray.io/node-id": f"!in({','.join(sorted(avoid))})"}] if avoid else None
        for _ in range(count.max - len(good)):
            self._add(ray.util.placement_group([self._workers.bundle], bundle_label_selector=selector), 0)

    def _watch(self) -> None:
        """On a thread of its own, since the cluster's head may be slow to answer."""
        draining: frozenset[str] = frozenset()
        while True:
            if (now := frozenset(ray_private.draining_nodes())) != draining:
                draining = now
                self._post(Draining(draining))
            waiting = {one.group.id: one.group for one in list(self.bundles.values()) if not one.site}
            self._lane.submit(self._looked, self._look_at_cluster(waiting) if waiting else _Look())
            if self._closed.wait(_QUICK_LOOK_SECONDS if self._are_coming() else _LOOK_SECONDS):
                return

    def _looked(self, look: _Look) -> None:
        self._look = look
        self._update()

    def _look_at_cluster(self, waiting: dict[Any, Any]) -> _Look:
        placed = (key for key, group in waiting.items() if ray.util.placement_group_table(group)["state"] == "CREATED")
        least, bundle = self._workers.count.min, self._workers.bundle
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        room = sum(min(math.floor(node.get(name, 0) / n + 1e-9) for name, n in bundle.items()) for node in nodes)
        each = " and ".join(f"{amount:g} {name}" for name, amount in bundle.items())
        has = " and ".join(f"{sum(node.get(name, 0) for node in nodes):g} {name}" for name in bundle)
        busy = ", but others are using it" if room >= least else ""
        shortage = f"the run needs {least} with {each} each. The cluster has {has}, which is room for {room}{busy}"
        is_hopeless = room < least and not ray_private.can_grow()
        patience = 0.0 if cluster.is_private() else _FIXED_CLUSTER_SECONDS
        return _Look(frozenset(placed), shortage, patience if is_hopeless else None)
