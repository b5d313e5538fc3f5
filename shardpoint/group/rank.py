"""Which worker, of how many, a save or a restore is for."""

from dataclasses import dataclass

import tensorflow as tf

from shardpoint.adapters import private
from shardpoint.errors import UsageError
from shardpoint.format.manifest import Layout
from shardpoint.objects.walk import ObjectGraph


@dataclass(frozen=True)
class Rank:
    number: int
    layout: Layout
    covers: int | None = None  # a worker on another node, whose replicated share this one's snapshots hold too


def lone_rank(live: ObjectGraph) -> Rank:
    if not tf.executing_eagerly():
        raise UsageError("Shardpoint saves and restores eagerly: call it outside tf.function and graph mode")
    replicas = [part.replicas for variable in live.variables().values() for part in variable.parts]
    strategies = {private.strategy_of(copies[0]) for copies in replicas} | {tf.distribute.get_strategy()}
    if any(private.spans_workers(strategy) for strategy in strategies if strategy):
        raise UsageError(
            "this serves one process, and the strategy has several workers. Use `shardpoint run` for those"
        )
    return Rank(0, Layout(workers=1, devices=max(map(len, replicas), default=1)))
