"""A worker's part in a resume: it follows the coordinator's orders until all workers hold the same state."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from shardpoint.adapters.handles import read_replica
from shardpoint.errors import ShardpointError, plain
from shardpoint.format.graph import OWN_STATE
from shardpoint.format.manifest import Progress
from shardpoint.format.replicas import EXTRA
from shardpoint.format.values import encode
from shardpoint.group.workers import Group
from shardpoint.loop.postponed import Postponed
from shardpoint.loop.seeds import fold_seeds
from shardpoint.objects.resources import Hooked, Variable
from shardpoint.objects.tensors import fingerprint
from shardpoint.objects.walk import ObjectGraph, walk
from shardpoint.plan.rules import Rules
from shardpoint.protocol.messages import Check, InStore, Moment, Proceed, Ready
from shardpoint.protocol.worker import Peers
from shardpoint.restoring.exchange import Exchange
from shardpoint.restoring.loading import Loader
from shardpoint.restoring.restore import Restore
from shardpoint.restoring.status import RestoreStatus
from shardpoint.runs.log import require_visible
from shardpoint.runs.reader import CheckpointReader, StoredFiles
from shardpoint.stores.store import Store, open_store

logger = logging.getLogger("shardpoint")


class Roots(NamedTuple):
    """Holds the objects of a run, by their names."""

    everything: dict[str, object]  # with what its loop adds
    tracked: dict[str, object]  # by the program itself


class Restored:
    """Holds what a run's objects were restored from, until its first step has made the variables that come late."""

    def __init__(self, roots: Roots, group: Group, store: Store, postponed: Postponed, afresh: Sequence[str]) -> None:
        self.restore: Restore | None = None
        self.progress: Progress | None = None  # None in a new run, and after a warm start
        self._root, self._own = roots
        self._group, self._rank, self._store, self._postponed, self._afresh = (
            group,
            group.rank,
            store,
            postponed,
            afresh,
        )
        self._whole: Loader | None = None  # of a checkpoint from a later call of run.fit than the first
        self._unsettled: Restore | None = None
        self._before_loop: dict[str, list[int]] | None = None  # fingerprints, while stored values wait for variables

    def follow_orders(self, live: ObjectGraph, peers: Peers) -> Proceed:
        rank, restore, warm, failure = self._rank, None, False, None
        while not isinstance(order := peers.ask(Ready(failure)), Proceed):
            failure = None
            try:
                if isinstance(order, Check):
                    if restore:
                        restore.cancelled = True
                    warm = order.rules is not None
                    restore = self._check(order, _open(order, peers), live)
                else:
                    assert restore is not None
                    # Survivors have all their objects, and so would plan another exchange than newcomers do.
                    is_shared = restore.reader.files.remote and rank.layout.workers > 1 and not peers.settings.survivors
                    exchange = Exchange(rank.number, rank.layout.workers, self._group.add_up) if is_shared else None
                    if self._whole:
                        self._whole.hold_the_rest(exchange, {})
                    restore.load(not (warm or self._whole), exchange)
            except ShardpointError as error:
                failure = plain(error)
        if order.claim:
            require_visible(self._store, order.claim)
        self.restore = self._unsettled = restore if order.restored else None
        self.progress, self._whole = order.progress, self._whole if order.progress else None
        self._postponed.end()
        return order

    def _check(self, order: Check, reader: CheckpointReader, live: ObjectGraph) -> Restore:
        """The objects of a later call of run.fit may not exist yet, so they are checked when the program gets there."""
        self._whole, afresh = None, self._afresh
        if order.rules is not None or not (reader.manifest and reader.manifest.progress.ended_fits):
            return Restore(self._root, live, reader, self._rank, order.rules or Rules(), afresh)
        self._whole = Loader(reader, self._rank)
        self._whole.is_for_several = True
        return Restore(self._own, walk(self._own), reader, self._rank, Rules(partial=True), afresh, self._whole)

    def take_in(self) -> None:
        """Restores what has been added to the root."""
        if self.restore:
            self.restore.extend(self._own if self._whole else self._root)

    def restore_all(self) -> None:
        """Restores the call of run.fit that was under way, undoing what the code between the calls has done again."""
        assert self._whole is not None and self.restore is not None
        loader, reader, self._whole = self._whole, self.restore.reader, None
        loader.is_for_several, self.restore.cancelled = False, True
        self.restore = Restore(self._root, walk(self._root), reader, self._rank, Rules(), self._afresh, loader)
        self._unsettled = self.restore
        self.restore.load()
        loader.drop(f"{EXTRA}{OWN_STATE}/ended/")

    def start_over(self) -> None:
        """Ends the restore before a loop that follows the restored one, as what that loop makes is new."""
        self.settle_if_waiting()
        self.cancel()
        self.restore = self.progress = None

    def cancel(self) -> None:
        """Has it restore nothing more, as another attempt's restore follows."""
        if self.restore:
            self.restore.cancelled = True

    def settle_if_waiting(self) -> None:
        if self._unsettled:
            self.settle(has_stepped=False)

    def begin_loop(self) -> bool:
        """Gives whether stored values still wait for their variables, so that a save would drop them."""
        if self.restore and self.restore.untaken():
            self._before_loop = fingerprints(walk(self._root))
        return self._before_loop is not None

    def unchanged_moment(self, now: Moment) -> Moment | None:
        """Gives the moment that was restored, if the state is still that one. A save of it could only hold less."""
        restored = Moment.of(self.progress) if self.progress else None
        if restored is None or restored == now:
            return restored
        is_same = self._before_loop is not None and self._before_loop == fingerprints(walk(self._root))
        return restored if is_same else None

    def settle(self, has_stepped: bool) -> ObjectGraph:
        """Ends the wait for variables that come late, and gives the objects as they are now."""
        restore = self._unsettled
        live = restore.settle(self._root, has_stepped, lossless=not has_stepped) if restore else walk(self._root)
        if restore and self.progress is None and not self._rank.number:
            logger.info("Warm start: %s", RestoreStatus(self._root, restore))
        fold_seeds(live, self._rank)
        self._unsettled = self._before_loop = None
        return live


def fingerprints(live: ObjectGraph) -> dict[str, list[int]]:
    """Gives them by path. It leaves out iterators, which prefetching changes."""
    found: dict[str, list[int]] = {}
    for node, resource in live.resources.items():
        if isinstance(resource, Variable):
            replicas = (replica for part in resource.parts for replica in part.replicas)
            found[live.paths[node]] = [fingerprint(read_replica(replica)) for replica in replicas]
        elif not (isinstance(resource, Hooked) and isinstance(resource.trackable, tf.data.Iterator)):
            found[live.paths[node]] = [encode(value).crc for value in resource.read().values()]
    return found


def _open(order: Check, peers: Peers) -> CheckpointReader:
    if not isinstance(order.source, InStore):
        return CheckpointReader(order.catalog, peers.open_snapshot(order.source))
    url, options, prefix = order.source
    return CheckpointReader(order.catalog, StoredFiles(open_store(url, options), prefix, order.catalog))
