"""The keeper as an actor: it lasts as long as a coordinator does, and for a while after the last has died.

It is detached and owns no resources, so Ray does not end it with the coordinator or with its reservations.
"""

import os
import threading
import time

from ray import ObjectRef

from shardpoint.plan.snapshots import Part
from shardpoint_workers.sites import Site, own_site
from shardpoint_workers.snapshots.keeper import SnapshotKeeper

_LOOK_SECONDS = 0.2
_FIRST_COORDINATOR_SECONDS = 30.0  # for the one that made it to say so


class Keeper(SnapshotKeeper):
    def __init__(self, keep_seconds: float) -> None:
        super().__init__()
        self._keep_seconds, self._ends_at = keep_seconds, time.monotonic() + _FIRST_COORDINATOR_SECONDS
        self._coordinators: list[ObjectRef] = []
        self._is_orphan = threading.Event()
        threading.Thread(target=self._expire, daemon=True).start()

    def live(self) -> None:
        """Blocks for ever, so that the caller learns at once when this process is gone."""
        threading.Event().wait()

    def serve(self, pending: list[ObjectRef]) -> None:
        """`pending` holds the coordinator's call of `live`. Ray fails it when its caller has died."""
        with self._lock:
            self._coordinators.append(pending[0])
            self._is_orphan.clear()
        pending[0].future().add_done_callback(lambda _: self._lose_coordinator(pending[0]))

    def _lose_coordinator(self, coordinator: ObjectRef) -> None:
        with self._lock:
            self._coordinators.remove(coordinator)
            if not self._coordinators:
                self._ends_at = time.monotonic() + self._keep_seconds
                self._end_if_due()  # with no time to keep them, a command that waits already must not get them
                self._is_orphan.set()

    def _expire(self) -> None:
        while True:
            time.sleep(_LOOK_SECONDS)
            self._end_if_due()

    def _end_if_due(self) -> None:
        with self._lock:
            if not self._coordinators and time.monotonic() >= self._ends_at:
                os._exit(0)

    def orphaned_snapshots(self, patience: float) -> tuple[Site, list[Part]] | None:
        """Gives what it holds, or None if its coordinator is still alive after so many seconds."""
        return (own_site(), self.parts(0)) if self._is_orphan.wait(patience) else None
