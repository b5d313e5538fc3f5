"""The background half of a save: one copy and one upload at a time, in bounded memory."""

import contextlib
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from shardpoint.adapters import python_ops
from shardpoint.format.manifest import Catalog, Progress
from shardpoint.plan.changes import RowChanges, stored_steadiness
from shardpoint.saving import device_room
from shardpoint.saving.capture import Capture
from shardpoint.saving.copying import take_snapshot
from shardpoint.saving.snapshot import Buffer, Snapshot
from shardpoint.saving.steady import Steady
from shardpoint.stores.threads import in_background

# From here on, training waits while a snapshot reads. To update one row of a table that is held would copy all of it.
_TABLE_SHARE = 0.25


class Saver:
    def __init__(self, buffers: Sequence[Buffer], row_changes: RowChanges) -> None:
        self._buffers = list(buffers)  # the longest unused first
        self._copy: Future[Snapshot] | None = None
        self._last: Future[Snapshot] | None = None  # the same, even once it has been waited for
        self._upload: Future[None] | None = None
        self._uploading: Buffer | None = None
        self.copy_seconds = 0.0  # of work in the background, for the last snapshot
        self._settling_seconds = 0.0
        self._steady = Steady(row_changes)
        self._has_saved = False

    def start_from(self, restored: Catalog | None) -> None:
        """Forgets the snapshots so far, and lays the next out like this checkpoint."""
        self._last, self._steady = (
            None,
            Steady(self._steady.row_changes, stored_steadiness(restored) if restored else {}),
        )

    def save(
        self,
        capture: Callable[[], Capture],
        progress: Progress,
        upload: Callable[[Snapshot], None] | None = None,
        on_failure: Callable[[Exception], None] = lambda error: None,
    ) -> None:
        """Takes a snapshot, and hands it to `upload`, or its error to `on_failure`.

        It raises what the save before it failed with.
        """
        self.wait(for_upload=upload is not None or len(self._buffers) == 1)
        self._settling_seconds = self._buffers[-1].settle()  # so that no worker gets two snapshots ahead of a safe one
        buffer = next(buffer for buffer in self._buffers if buffer is not self._uploading)
        self._buffers.remove(buffer)
        self._buffers.append(buffer)
        self._last = None  # so that a buffer that must grow can free its memory first
        captured = capture()
        held = device_room.bytes_on_devices(captured.tensors())
        # The first save may come before any step has shown how much memory training needs.
        must_wait = bool(held) and not (self._has_saved and device_room.has_room(held))
        self._has_saved = True
        holds_tables = self._steady.changing_table_share >= _TABLE_SHARE
        release = python_ops.hold_back(captured.tensors())
        self._copy = self._last = copy = in_background(
            lambda: self._take(captured, progress, buffer, bool(upload)), "shardpoint-save", daemon=False
        )
        copy.add_done_callback(lambda _: release())
        copy.add_done_callback(lambda _: captured.has_let_go.set())
        if upload:
            self._start_upload(copy, upload, on_failure)
        if must_wait:
            copy.exception()
        elif holds_tables:
            captured.has_let_go.wait()

    def upload_last(self, upload: Callable[[Snapshot], None]) -> None:
        """Hands the newest snapshot to `upload`, perhaps once more."""
        self.wait()
        assert self._last is not None
        self._start_upload(self._last, upload, lambda error: None)

    def _start_upload(
        self, copy: Future[Snapshot], upload: Callable[[Snapshot], None], on_failure: Callable[[Exception], None]
    ) -> None:
        def work() -> None:
            if (error := copy.exception()) is None:
                upload(copy.result())
            elif isinstance(error, Exception):
                with contextlib.suppress(Exception):  # `wait` raises it, as that of the copy
                    on_failure(error)

        self._uploading, self._upload = self._buffers[-1], in_background(work, "shardpoint-save", daemon=False)

    def _take(self, capture: Capture, progress: Progress, buffer: Buffer, is_checkpoint: bool) -> Snapshot:
        snapshot = take_snapshot(capture, progress, buffer, self._steady, is_checkpoint)
        self.copy_seconds = time.thread_time() + self._settling_seconds
        return snapshot

    def poll(self) -> None:
        """Raises a failure that has already happened."""
        if self._copy is None or self._copy.done():
            self.wait(for_upload=False)

    def wait(self, for_upload: bool = True) -> None:
        """Each failure is raised once."""
        if self._copy:
            error, self._copy = self._copy.exception(), None
            if error:
                raise error
        if self._upload and (for_upload or self._upload.done()):
            error = self._upload.exception()
            self._upload = self._uploading = None
            if error:
                raise error

    def forget(self) -> None:
        self._copy = self._upload = self._uploading = None
