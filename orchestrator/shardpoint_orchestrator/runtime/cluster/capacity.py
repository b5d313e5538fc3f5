"""What the cluster has, beside what the run needs."""

import math
from typing import NamedTuple

import ray

from shardpoint.protocol.config import Workers
from shardpoint_orchestrator.runtime.cluster import connection, ray_private

_FIXED_CLUSTER_SECONDS = 15.0  # for nodes that are just joining, or for an autoscaler to show itself


class Shortage(NamedTuple):
    text: str = ""
    hopeless_after: float | None = None  # seconds, on a cluster that is too small and cannot grow


class Capacity:
    def __init__(self, workers: Workers) -> None:
        self._least, self._bundle = workers.count.min, workers.bundle
        self._can_grow = False  # it stays true, since between two launches nothing may show it

    def shortage(self) -> Shortage:
        least, bundle = self._least, self._bundle
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        room = sum(min(math.floor(node.get(name, 0) / n + 1e-9) for name, n in bundle.items()) for node in nodes)
        each = " and ".join(f"{amount:g} {name}" for name, amount in bundle.items())
        has = " and ".join(f"{sum(node.get(name, 0) for node in nodes):g} {name}" for name in bundle)
        text = f"the run needs {least} with {each} each. The cluster has {has}, which is room for {room}"
        if room >= least:
            return Shortage(f"{text}, but some of it is in use or on a draining node")
        if connection.is_private():
            return Shortage(text, 0.0)
        self._can_grow = self._can_grow or ray_private.can_grow()
        return Shortage(f"{text}, and it may grow") if self._can_grow else Shortage(text, _FIXED_CLUSTER_SECONDS)
