"""The actor that keeps a node's snapshots for a while after the coordinator has died.

A keeper cannot, since Ray ends it with the reservation whose resources it owns. An heir owns no resources, and has the
same buffers open as the keepers of its node, so it costs no further memory for them.
"""

import os
import threading
import time

from ray import ObjectRef

from shardpoint.plan.snapshots import Part
from shardpoint_workers.snapshots.keeper import Site, SnapshotKeeper

_LOOK_SECONDS = 0.2
_FIRST_COORDINATOR_SECONDS = 30.0  # for the one that made it to say so


class Heir(SnapshotKeeper):
    def __init__(self, keep_seconds: float) -> None:
        super().__init__()
        self._keep_seconds, self._ends_at = keep_seconds, time.monotonic() + _FIRST_COORDINATOR_SECONDS
        self._coordinators: list[ObjectRef] = []
        self._is_orphan = threading.Event()
        threading.Thread(target=self._expire, daemon=True).start()

    def serve(self, pending: list[ObjectRef]) -> None:
        """`pending` holds a call of the coordinator's that never returns. Ray fails it when its caller has died."""
        with self._lock:
            self._coordinators.append(pending[0])
            self._is_orphan.clear()
        pending[0].future().add_done_callback(lambda _: self._lose_coordinator(pending[0]))

    def _lose_coordinator(self, coordinator: ObjectRef) -> None:
        with self._lock:
            self._coordinators.remove(coordinator)
            if not self._coordinators:
                self._ends_at = time.monotonic() + self._keep_seconds
                self._is_orphan.set()

    def _expire(self) -> None:
        while True:
            time.sleep(_LOOK_SECONDS)
            with self._lock:
                if not self._coordinators and time.monotonic() > self._ends_at:
                    os._exit(0)

    def orphaned_snapshots(self, patience: float) -> tuple[Site, list[Part]] | None:
        """Gives what it holds, or None if its coordinator is still alive after so many seconds."""
        return (self.site(), self.parts(0)) if self._is_orphan.wait(patience) else None
