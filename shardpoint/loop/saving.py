"""A worker's part in saves and snapshots."""

import functools
import threading
import time
from concurrent.futures import wait

from shardpoint.errors import plain
from shardpoint.format.manifest import Catalog
from shardpoint.group.rank import Rank
from shardpoint.loop import elastic
from shardpoint.loop.logs import StepLogs
from shardpoint.loop.nan_check import NanCheck
from shardpoint.loop.position import Position
from shardpoint.loop.writes import Writes
from shardpoint.objects.walk import walk
from shardpoint.objects.watch import Watch
from shardpoint.plan.changes import RowChanges
from shardpoint.protocol.config import Config
from shardpoint.protocol.messages import Moment, Offer, Uploaded, UploadStalled
from shardpoint.protocol.worker import Peers, Ticket
from shardpoint.runs.log import record_path, require_visible
from shardpoint.saving.capture import Capture, Plan
from shardpoint.saving.saver import Saver
from shardpoint.saving.snapshot import PrivateBuffer, Snapshot
from shardpoint.saving.upload import files_of, upload
from shardpoint.stores.store import Store
from shardpoint.stores.threads import in_background

_ANSWER_SECONDS = 5.0  # for the store to answer a small request during an upload
_AGAIN_SECONDS = 1.0  # between two such requests, and for one to be answered after an upload has failed


class Saving:
    def __init__(
        self,
        root: object,
        config: Config,
        rank: Rank,
        peers: Peers,
        store: Store,
        position: Position,
        logs: StepLogs,
        nan_check: NanCheck,
        writes: Writes,
    ) -> None:
        self._root, self._config, self._rank, self._peers, self._store = root, config, rank, peers, store
        self._position, self._logs, self._nan_check, self._watched = position, logs, nan_check, set[str]()
        row_changes = RowChanges.IN_CHECKPOINTS if config.checkpoint.changed_rows else RowChanges.IN_SNAPSHOTS
        self._writes, self._saver = writes, Saver(peers.buffers() or [PrivateBuffer()], row_changes)
        self._planned: tuple[Plan, Watch] | None = None
        self._ticket: Ticket | None = None
        self._is_writing = self._has_seen_claim = self._has_failed = False

    @property
    def snapshot_seconds(self) -> float:
        return self._saver.copy_seconds

    def start_from(self, restored: Catalog) -> None:
        self._saver.start_from(restored)

    def snapshot(self, afresh: bool = False) -> None:
        self._peers.keep_files()  # no state may be newer than they are, as a callback knows what it has written
        self._saver.save(functools.partial(self._capture, afresh), self._position.progress)

    def checkpoint(self, from_snapshot: bool = False) -> bool:
        """Offers a new snapshot, or the last. False if it cannot, as the writes of an earlier save are stuck."""
        self.wait()
        self._peers.keep_files()
        self._ticket = self._peers.new_ticket()
        offer = functools.partial(self._offer, self._ticket)
        if self._is_writing:
            self._peers.send(Offer(Moment.of(self._position.progress), None))
            return False
        if from_snapshot:
            self._saver.upload_last(offer)
        else:
            self._saver.save(functools.partial(self._capture, afresh=True), self._position.progress, offer)
        return True

    def finish_snapshot(self) -> None:
        self._saver.wait(for_upload=False)

    def wait(self) -> None:
        """Waits until the last snapshot is whole, and the coordinator says that training may go on."""
        self.finish_snapshot()
        if self._ticket:
            self._ticket.ended.wait()

    def check(self) -> None:
        """Raises what the background has failed with."""
        self._saver.poll()

    def _capture(self, afresh: bool) -> Capture:
        """A snapshot, which may come every step, walks the objects again only if one of them has changed."""
        self._writes.check()
        if afresh or self._planned is None or self._planned[1].has_changed():
            live = walk(self._root)
            self._planned = Plan(live, self._rank), Watch(live)
            if outline := self._planned[0].outline:
                outline.bound.update(elastic.refused_if_differing(live, self._config))
            self._nan_check.follow(live, self._position.step)
            self._watched = {key for key, one in self._planned[0].variables.items() if self._nan_check.watches(one)}
        capture = self._planned[0].capture(self._config.checkpoint.replica_check != "off", self._logs.of_last_step)
        capture.must_be_finite = self._watched
        return capture

    def _offer(self, ticket: Ticket, snapshot: Snapshot) -> None:
        moment = Moment.of(snapshot.report.progress)
        self._peers.send(Offer(moment, snapshot.report))
        order = ticket.files.result()
        if order is None:
            return
        self._is_writing, has_ended = True, threading.Event()
        in_background(lambda: self._watch_store(moment, order.claim, has_ended))
        try:
            if not self._has_seen_claim:
                require_visible(self._store, order.claim)
                self._has_seen_claim = True
            outcome = Uploaded(moment, upload(self._store, files_of(snapshot, order.targets)))
        except Exception as error:
            outcome = Uploaded(moment, error=plain(error))
        self._is_writing, self._has_failed = False, outcome.error is not None
        has_ended.set()
        self._peers.send(outcome)

    def _watch_store(self, moment: Moment, claim: int, has_ended: threading.Event) -> None:
        """Tells an upload that is slow from one that is cut off, which a deadline that suits the first cannot."""
        patience = _AGAIN_SECONDS if self._has_failed else _ANSWER_SECONDS
        while not has_ended.wait(_AGAIN_SECONDS):
            asked = in_background(lambda: self._store.exists(record_path(claim)))
            deadline = time.monotonic() + patience
            is_answered = wait([asked], patience).done and not asked.exception()
            if not is_answered and not has_ended.wait(max(deadline - time.monotonic(), 0)):
                self._peers.send(UploadStalled(moment))
                return
