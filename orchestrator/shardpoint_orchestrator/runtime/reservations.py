"""The places for workers in the cluster: each a bundle of a placement group, with a keeper and a warm standby."""

import logging
import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from shardpoint.errors import ShardpointError
from shardpoint_orchestrator.config.keys import Workers
from shardpoint_orchestrator.runtime import cluster, ray_private
from shardpoint_workers.keeper import Held, Place, SnapshotKeeper
from shardpoint_workers.worker import Worker

logger = logging.getLogger("shardpoint")

_PLACING_SECONDS = 2
_KEEPER_SECONDS = 5.0  # to answer
_STRAGGLER_SECONDS = 20.0  # for the keeper of a bundle that is placed to start, in a recovery
_FIXED_CLUSTER_SECONDS = 15.0  # for nodes that are just joining a cluster which cannot grow
_REMINDER_SECONDS = 60.0


def is_ready(reference: Any) -> bool:
    return bool(ray.wait([reference], timeout=0)[0])


def finished(calls: Collection[Any], timeout: float) -> list[Any]:
    """All that have, once one has. Taking one at a time would cost the square of the number of workers."""
    if timeout:
        ray.wait(list(calls), timeout=timeout)
    return list(ray.wait(list(calls), num_returns=len(calls), timeout=0)[0])


@dataclass(eq=False)
class Reservation:
    group: Any
    bundle: int
    keeper: Any = None
    call: Any = None  # to the keeper: for its place, and then one that ends only with it
    place: Place | None = None
    standby: Any = None
    introduction: Any = None  # the standby's

    def actor(self, kind: type, **options: Any) -> Any:
        strategy = PlacementGroupSchedulingStrategy(self.group, self.bundle)
        return ray.remote(kind).options(scheduling_strategy=strategy, max_concurrency=8, **options)


class Reservations:
    """The least that a run needs are placed together or not at all. Each further one has a group of its own."""

    def __init__(self, workers: Workers, environment: dict[str, str], preload: list[str]) -> None:
        self._workers, self._trainer_arguments = workers, (environment, preload)
        self._seats: list[Reservation] = []
        self.open()

    def open(self) -> None:
        least = self._workers.count.min
        group = ray.util.placement_group([self._workers.bundle] * least, strategy="PACK")
        self._add([Reservation(group, index) for index in range(least)])

    def _add(self, seats: list[Reservation]) -> None:
        self._seats += seats
        for seat in seats:
            self._start_keeper(seat)
        self.warm_up(seats)  # so that they import TensorFlow while the keepers start

    def _ask_for_more(self) -> None:
        """Only once the least are placed: a further seat that came first could take the room that they need."""
        wanted = self._workers.count.max - len(self._seats)
        if wanted and self._is_placed(self._seats[0]):
            more = [Reservation(ray.util.placement_group([self._workers.bundle]), 0) for _ in range(wanted)]
            self._add(more)
            more[-1].group.wait(_PLACING_SECONDS)

    def close(self) -> None:
        """Removing a group ends its actors."""
        for group in {seat.group.id: seat.group for seat in self._seats}.values():
            ray.util.remove_placement_group(group)
        self._seats = []

    def _start_keeper(self, seat: Reservation) -> None:
        if seat.keeper is not None:
            ray.kill(seat.keeper)
        if seat.standby is not None:  # it has most likely gone the same way
            ray.kill(seat.standby)
            seat.standby = None
        resources = self._workers.bundle
        cpus, gpus = resources.pop("CPU", 0), resources.pop("GPU", 0)
        seat.keeper = seat.actor(SnapshotKeeper, num_cpus=cpus, num_gpus=gpus, resources=resources).remote()
        seat.call, seat.place = seat.keeper.place.remote(), None

    def refresh(self) -> list[Reservation]:
        """Replaces dead keepers, without waiting. Gives the seats whose keeper has just come up."""
        self._ask_for_more()
        calls = {seat.call: seat for seat in self._seats}
        arrived = []
        for call in finished(calls, timeout=0):
            seat = calls[call]
            try:
                seat.place, seat.call = ray.get(call), seat.keeper.live.remote()
                arrived.append(seat)
            except ray.exceptions.RayError:
                self._start_keeper(seat)
        return arrived

    def ready(self) -> list[Reservation]:
        return [seat for seat in self._seats if seat.place]

    def inventory(self) -> dict[Reservation, dict[str, Held]]:
        """What each keeper holds. One that does not answer is replaced."""
        calls = {seat: seat.keeper.held.remote() for seat in self.ready()}
        if calls:
            ray.wait(list(calls.values()), num_returns=len(calls), timeout=_KEEPER_SECONDS)
        held = {}
        for seat, call in calls.items():
            try:
                held[seat] = ray.get(call, timeout=0)
            except ray.exceptions.RayError:
                self._start_keeper(seat)
        return held

    def wait(self, is_first: bool, needed: Callable[[], int]) -> list[Reservation]:
        """All the seats that can be had now, and at least so many as `needed` says. It may raise to end the wait."""
        began = time.monotonic()
        remind_at = began + 5.0
        patience = self._workers.start_timeout.total_seconds() if is_first else _STRAGGLER_SECONDS
        while True:
            least = needed()
            self.refresh()
            ready, waited = self.ready(), time.monotonic() - began
            coming = any(self._is_placed(seat) for seat in self._seats if not seat.place)
            if len(ready) >= least and not (coming and waited < patience):
                return ready
            if is_first and not coming:
                self._give_up_if_hopeless(waited)
            if not coming and time.monotonic() > remind_at:
                logger.warning("waiting for workers: %s", self._shortage())
                remind_at = time.monotonic() + _REMINDER_SECONDS
            time.sleep(0.02 if coming else 0.2)

    def _is_placed(self, seat: Reservation) -> bool:
        return bool(ray.util.placement_group_table(seat.group)["state"] == "CREATED")

    def _room(self) -> int:
        bundle = self._workers.bundle
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        return sum(
            min(math.floor(node.get(name, 0) / amount + 1e-9) for name, amount in bundle.items()) for node in nodes
        )

    def _shortage(self) -> str:
        least, bundle, total = self._workers.count.min, self._workers.bundle, ray.cluster_resources()
        each = " and ".join(f"{amount:g} {name}" for name, amount in bundle.items())
        has = " and ".join(f"{total.get(name, 0):g} {name}" for name in bundle)
        busy = ", but others are using it" if self._room() >= least else ""
        return f"the run needs {least} with {each} each. The cluster has {has}, which is room for {self._room()}{busy}"

    def _give_up_if_hopeless(self, waited: float) -> None:
        patience = self._workers.start_timeout.total_seconds()
        if self._room() < self._workers.count.min and not ray_private.can_grow():
            patience = min(patience, 0 if cluster.is_private() else _FIXED_CLUSTER_SECONDS)
        if waited > patience:
            raise ShardpointError(f"too few workers: {self._shortage()}. Lower workers.count, or add nodes")

    def warm_up(self, seats: list[Reservation]) -> None:
        """Sees that each has a standby, starting or started."""
        for seat in seats:
            if seat.standby is None:
                seat.standby = seat.actor(Worker, num_cpus=0).remote(*self._trainer_arguments)
                seat.introduction = seat.standby.introduce.remote()

    def take_standby(self, seat: Reservation) -> tuple[Any, Any]:
        """A trainer, and the call that gives its address."""
        self.warm_up([seat])
        trainer, seat.standby = seat.standby, None
        return trainer, trainer.introduce.remote()
