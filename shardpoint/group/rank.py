"""Which worker, of how many, a save or a restore is for."""

from dataclasses import dataclass

import tensorflow as tf

from shardpoint.adapters import cluster, private
from shardpoint.errors import UsageError
from shardpoint.format.manifest import Layout
from shardpoint.objects.walk import ObjectGraph


@dataclass(frozen=True)
class Rank:
    number: int
    layout: Layout
    covers: int | None = None  # a worker on another node, whose replicated share this one's snapshots hold too


def _replicas(live: ObjectGraph) -> list[tuple[tf.Variable, ...]]:
    return [part.replicas for variable in live.variables().values() for part in variable.parts]


def spanning_strategy(live: ObjectGraph) -> tf.distribute.Strategy | None:
    """Gives the strategy with several workers that the objects belong to, or that is in force, if there is one."""
    if not tf.executing_eagerly():
        raise UsageError("Shardpoint saves and restores eagerly: call it outside tf.function and graph mode")
    strategies = [*(private.strategy_of(copies[0]) for copies in _replicas(live)), tf.distribute.get_strategy()]
    return next((one for one in strategies if one and private.spans_workers(one)), None)


def rank_of(live: ObjectGraph) -> Rank:
    """Serves a script that is no run's function."""
    strategy = spanning_strategy(live)
    if strategy is None:
        return Rank(0, Layout(workers=1, devices=max(map(len, _replicas(live)), default=1)))
    if cluster.is_of_a_run(strategy):
        raise UsageError(
            "this is for a script of your own. On a run's workers, use run.track, init_from and run.export"
        )
    number, workers = cluster.place_in(strategy)
    return Rank(number, Layout(workers=workers, devices=len(strategy.extended.worker_devices)))
