"""A worker's part in saves and snapshots."""

import time
from typing import Any

from shardpoint.errors import StorageError
from shardpoint.format.manifest import Progress
from shardpoint.objects.rank import Rank
from shardpoint.objects.walk import walk
from shardpoint.objects.watch import Watch
from shardpoint.saving.capture import Capture, Plan
from shardpoint.saving.saver import Saver
from shardpoint.saving.snapshot import PrivateBuffer, Snapshot
from shardpoint.saving.upload import files_of, upload
from shardpoint.stores.store import Store
from shardpoint.training.protocol import Peers, Settings, Topic

_RETRY_SECONDS = 1.0


class Saving:
    def __init__(self, root: Any, rank: Rank, peers: Peers, settings: Settings, store: Store) -> None:
        self._root, self._rank, self._peers, self._settings, self._store = root, rank, peers, settings, store
        self._saver = Saver(peers.buffers() or [PrivateBuffer()])
        self._planned: tuple[Plan, Watch] | None = None
        self.committed: Progress | None = None

    @property
    def snapshot_seconds(self) -> float:
        return self._saver.copy_seconds

    def snapshot(self, progress: Progress) -> None:
        self._saver.save(lambda: self._capture(checkpoint=False), progress)

    def checkpoint(self, progress: Progress) -> None:
        self._saver.save(lambda: self._capture(checkpoint=True), progress, self._upload)

    def commit(self, progress: Progress) -> None:
        """Returns once it is committed. If the store stays away, the coordinator ends the run."""
        while self.committed != progress:
            self.checkpoint(progress)
            self._saver.wait()
            time.sleep(0 if self.committed == progress else _RETRY_SECONDS)

    def wait(self) -> None:
        self._saver.wait()

    def check(self) -> None:
        """Raises what the background has failed with."""
        self._saver.poll()

    def _capture(self, checkpoint: bool) -> Capture:
        """A snapshot, which may come every step, walks the objects again only if one of them has changed."""
        if checkpoint or self._planned is None or self._planned[1].has_changed():
            live = walk(self._root)
            self._planned = Plan(live, self._rank), Watch(live)
        return self._planned[0].capture(compare=checkpoint and self._settings.compare_replicas)

    def _upload(self, snapshot: Snapshot) -> None:
        paths = self._peers.gather(Topic.SHARES, snapshot.report)
        if paths is None:
            return
        try:
            outcome: list[str] | StorageError = upload(self._store, files_of(snapshot, paths))
        except StorageError as error:
            outcome = StorageError(str(error))
        if self._peers.gather(Topic.UPLOADED, outcome):
            self.committed = snapshot.report.progress
