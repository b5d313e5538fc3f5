"""A worker's part in a resume: it follows the coordinator's orders until all workers hold the same state."""

import logging
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from shardpoint.adapters import private
from shardpoint.adapters.handles import read_replica
from shardpoint.errors import ShardpointError, UsageError
from shardpoint.format.dtypes import Array
from shardpoint.objects.rank import Rank
from shardpoint.objects.walk import ObjectGraph
from shardpoint.plan.rules import Rules
from shardpoint.restoring.restore import Restore
from shardpoint.runs.exchange import Exchange
from shardpoint.runs.reader import CheckpointReader, StoredFiles
from shardpoint.stores.store import Store, open_store
from shardpoint.training.protocol import Check, InStore, Peers, Proceed, Settings, Topic

logger = logging.getLogger("shardpoint")


def follow_orders(
    root: Any, live: ObjectGraph, strategy: Any, rank: Rank, peers: Peers, settings: Settings, store: Store
) -> tuple[Restore | None, Proceed]:
    restore, warm, failure = None, False, None
    rates = _learning_rates(live)
    while not isinstance(order := peers.gather(Topic.RESTORE, failure), Proceed):
        failure = None
        try:
            if isinstance(order, Check):
                if restore:
                    restore.cancelled = True
                warm = order.rules is not None
                restore = Restore(root, live, _open(order, peers), rank, order.rules or Rules(), settings.afresh)
            else:
                assert restore is not None
                shares = restore.reader.files.remote and rank.layout.workers > 1
                restore.load(not warm, Exchange(rank.number, rank.layout.workers, adder(strategy)) if shares else None)
        except ShardpointError as error:
            failure = type(error)(str(error))
    if order.claim and not store.exists(order.claim):
        raise UsageError(
            f"worker {rank.number} cannot see what the coordinator wrote to {store.url}. Every node must reach the "
            "same store: use a bucket, or a disk that all of them mount"
        )
    if order.restored and not rank.number:
        for name, rate in _learning_rates(live).items():
            if rate != rates.get(name, rate):
                logger.warning(
                    "the stored learning rate of %s, %g, wins over the program's %g. To use the program's, assign "
                    "it after run.track", name, rate, rates[name],
                )  # fmt: skip
    return (restore if order.restored else None), order


def _open(order: Check, peers: Peers) -> CheckpointReader:
    if not isinstance(order.source, InStore):
        return CheckpointReader(order.catalog, peers.open_snapshot(order.source))
    url, options, prefix = order.source
    return CheckpointReader(
        order.catalog, StoredFiles(open_store(url, options), prefix, order.catalog.index.file_count)
    )


def adder(strategy: Any) -> Callable[[Array], Array]:
    """Sums an array over the workers."""
    devices = len(strategy.extended.worker_devices)

    def add_up(array: Array) -> Array:
        def share(context: Any) -> Any:
            return (
                tf.zeros(array.shape, array.dtype) if context.replica_id_in_sync_group % devices else tf.constant(array)
            )

        shares = strategy.experimental_distribute_values_from_function(share)
        return private.host_view(strategy.reduce(tf.distribute.ReduceOp.SUM, shares, axis=None))

    return add_up


def _learning_rates(live: ObjectGraph) -> dict[str, float]:
    variables = live.variables()
    return {
        live.paths[number]: float(read_replica(variables[rate].parts[0].replicas[0]))
        for number, node in enumerate(live.graph.nodes)
        if node.is_optimizer
        and not isinstance(live.objects[number], keras.optimizers.LossScaleOptimizer)
        and (rate := node.children.get("_learning_rate", -1)) in variables
    }
