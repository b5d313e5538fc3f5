"""A worker's part in a resume: it follows the coordinator's orders until all workers hold the same state."""

import logging
from typing import Any

import keras
import tensorflow as tf

from shardpoint.adapters.handles import read_replica
from shardpoint.errors import ShardpointError, plain
from shardpoint.format.manifest import Progress
from shardpoint.format.values import encode
from shardpoint.objects.collectives import adder
from shardpoint.objects.rank import Rank
from shardpoint.objects.resources import Hooked, Variable
from shardpoint.objects.tensors import fingerprint
from shardpoint.objects.walk import ObjectGraph, walk
from shardpoint.plan.rules import Rules
from shardpoint.restoring.restore import Restore
from shardpoint.restoring.status import RestoreStatus
from shardpoint.runs.exchange import Exchange
from shardpoint.runs.log import require_visible
from shardpoint.runs.reader import CheckpointReader, StoredFiles
from shardpoint.stores.store import Store, open_store
from shardpoint.training.messages import Check, InStore, Moment, Proceed, Ready
from shardpoint.training.protocol import Peers, Settings
from shardpoint.training.seeds import fold_seeds

logger = logging.getLogger("shardpoint")


class Restored:
    """What a run's objects were restored from, until its first step has made the variables that come late."""

    def __init__(self, root: dict[str, Any], rank: Rank) -> None:
        self.restore: Restore | None = None
        self.progress: Progress | None = None  # None in a new run, and after a warm start
        self._root, self._rank = root, rank
        self._before_loop: list[Any] | None = None
        self._is_settled = False

    def follow_orders(self, live: ObjectGraph, strategy: Any, peers: Peers, settings: Settings, store: Store) -> None:
        rank, restore, warm, failure = self._rank, None, False, None
        rates = _learning_rates(live)
        while not isinstance(order := peers.ask(Ready(failure)), Proceed):
            failure = None
            try:
                if isinstance(order, Check):
                    if restore:
                        restore.cancelled = True
                    warm = order.rules is not None
                    rules = order.rules or Rules()
                    restore = Restore(self._root, live, _open(order, peers), rank, rules, settings.afresh)
                else:
                    assert restore is not None
                    is_shared = restore.reader.files.remote and rank.layout.workers > 1
                    exchange = Exchange(rank.number, rank.layout.workers, adder(strategy)) if is_shared else None
                    restore.load(not warm, exchange)
            except ShardpointError as error:
                failure = plain(error)
        if order.claim:
            require_visible(store, order.claim)
        if order.restored and not rank.number:
            for name, rate in _learning_rates(live).items():
                if rate != rates.get(name, rate):
                    logger.warning(
                        "the stored learning rate of %s, %g, wins over the program's %g. To use the program's, assign "
                        "it after run.track", name, rate, rates[name],
                    )  # fmt: skip
        self.restore, self.progress = restore if order.restored else None, order.progress

    def begin_loop(self) -> bool:
        """Gives whether stored values still wait for their variables, so that a save would drop them."""
        if self.restore and self.restore.untaken():
            self._before_loop = _fingerprints(walk(self._root))
        return self._before_loop is not None

    def unchanged_moment(self, now: Moment) -> Moment | None:
        """The moment that was restored, if the state is still that one. A save of it could only hold less."""
        restored = Moment.of(self.progress) if self.progress else None
        if restored is None or restored == now:
            return restored
        is_in_doubt = not self._is_settled and self._before_loop is not None
        return restored if is_in_doubt and self._before_loop == _fingerprints(walk(self._root)) else None

    def settle(self, has_stepped: bool) -> None:
        """Before the first snapshot."""
        if self._is_settled:
            return
        restore = self.restore
        live = restore.settle(self._root, has_stepped, lossless=not has_stepped) if restore else walk(self._root)
        if restore and self.progress is None and not self._rank.number:
            logger.info("Warm start: %s", RestoreStatus(self._root, restore))
        fold_seeds(live, self._rank)
        self._is_settled = True


def _fingerprints(live: ObjectGraph) -> list[Any]:
    """Without iterators, which prefetching changes, and whose position is of no use once the loop has ended."""
    found: list[Any] = []
    for resource in live.resources.values():
        if isinstance(resource, Variable):
            found += [fingerprint(read_replica(replica)) for part in resource.parts for replica in part.replicas]
        elif not (isinstance(resource, Hooked) and isinstance(resource.trackable, tf.data.Iterator)):
            found += [encode(value).crc for value in resource.read().values()]
    return found


def _open(order: Check, peers: Peers) -> CheckpointReader:
    if not isinstance(order.source, InStore):
        return CheckpointReader(order.catalog, peers.open_snapshot(order.source))
    url, options, prefix = order.source
    return CheckpointReader(
        order.catalog, StoredFiles(open_store(url, options), prefix, order.catalog.index.file_count)
    )


def _learning_rates(live: ObjectGraph) -> dict[str, float]:
    variables = live.variables()
    return {
        live.paths[number]: float(read_replica(variables[rate].parts[0].replicas[0]))
        for number, node in enumerate(live.graph.nodes)
        if node.is_optimizer
        and not isinstance(live.objects[number], keras.optimizers.LossScaleOptimizer)
        and (rate := node.children.get("_learning_rate", -1)) in variables
    }
