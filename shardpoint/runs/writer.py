"""The one writer of a run: claims, commits, and the fencing between writers. docs/format.md gives the rules."""

import logging
import secrets
from collections.abc import Collection
from typing import Any

from shardpoint.errors import DamagedError, ReplacedError, StorageError, UsageError
from shardpoint.format import records
from shardpoint.format.manifest import PREFIX
from shardpoint.format.records import CheckpointEntry, Folder, Record, without
from shardpoint.format.sealed import seal
from shardpoint.runs.garbage import garbage_folders, remove_folder
from shardpoint.runs.log import View, read_log, record_path, refuse_foreign
from shardpoint.runs.pages import Paged, write_pages
from shardpoint.runs.retention import Retention
from shardpoint.stores.backend import NoCreateError
from shardpoint.stores.store import Store

logger = logging.getLogger("shardpoint")

_PROBE = "log/probe"
_FULL_METRICS = 5  # older entries keep only the metric that ranks them, so that a record stays small


class Writer:
    def __init__(self, store: Store, retention: Retention, fencing: bool = True) -> None:
        self.store = store
        self.retention = retention
        self.name = secrets.token_hex(8)
        # The writers whose unsaved steps it would take over. The claim drops those that it cannot.
        self.follows: set[str] = set()
        self._fencing = fencing
        self._record: Record | None = None
        self._paged: Paged = {}  # of that record
        self._in_doubt: Record | None = None
        self._claim = 0
        self._folder_in_use = False
        self._unlisted: list[str] = []
        self._look_for_leftovers = False

    @property
    def has_claimed(self) -> bool:
        return self._record is not None

    @property
    def record(self) -> Record:
        assert self._record is not None
        return self._record

    def look(self) -> View:
        view = read_log(self.store)
        refuse_foreign(self.store, view)
        return view

    def claim(self) -> None:
        """Becomes the run's writer, unless this already is."""
        self._resolve_doubt()
        if self._record is None:
            self.look()
            self._probe()
            self._warn_of_pattern()
        while self._record is None:
            view = self.look()
            carried = view.record or Record(number=1, kind="claim", token="")
            self.follows &= view.last_writers()
            try:
                self._append(carried, view.number + 1, "claim", spared=view.spared())
                view.warn()
                self._remember_retention(view.record)
            except ReplacedError:
                continue  # another record came first, and the newest start wins

    def _remember_retention(self, record: Record | None) -> None:
        given, self.retention = self.retention, self.retention.over(record)
        if self.retention.until:
            logger.info(
                "The run's log does not say why its older checkpoints were kept, so they stay. To remove some, give "
                "both the last and the every of keep"
            )
        names = [name for name in sorted(given.left_out) if getattr(given, name) != getattr(self.retention, name)]
        if names:
            logger.info("The run keeps checkpoints as before, by the %s of keep that it had", " and the ".join(names))

    def move_head(self, head: CheckpointEntry, damaged: Collection[CheckpointEntry] = ()) -> None:
        """Makes a listed checkpoint the one to resume from. Its descendants stay, abandoned."""
        self._resolve_doubt()
        marks = {**{entry.record: True for entry in damaged}, head.record: False}
        listed = [k.model_copy(update={"damaged": marks.get(k.record, k.damaged)}) for k in self.record.checkpoints]
        self._next("claim", head=head.record, checkpoints=listed, finished=None)

    def renew(self) -> None:
        """Spends a failed save's folder number on a claim, as that save may still be writing."""
        self._resolve_doubt()
        if self._folder_in_use:
            self._next("claim")

    def begin(self, step: int) -> str:
        self.renew()
        self._folder_in_use = True
        return str(Folder(step, self._claim, self.record.number + 1))

    def commit(self, entry: CheckpointEntry) -> None:
        """Makes a whole folder the head. The same record omits what retention lets go."""
        assert self._in_doubt is None
        assert entry.record == self.record.number + 1
        entry = entry.model_copy(update={"parent": self.record.head})
        dropped = self.retention.dropped([*self.record.lineage(), entry])
        listed = without([*self.record.checkpoints, entry], dropped)
        listed[:-_FULL_METRICS] = map(self._slimmed, listed[:-_FULL_METRICS])
        rules = {"best": self.retention.best, "keep": self.retention.stored}
        self._next("commit", head=entry.record, checkpoints=listed, finished=None, **rules)

    def _slimmed(self, entry: CheckpointEntry) -> CheckpointEntry:
        ranking = self.retention.best.metric if self.retention.best else None
        metrics = {name: value for name, value in entry.metrics.items() if name == ranking}
        return entry if len(metrics) == len(entry.metrics) else entry.model_copy(update={"metrics": metrics})

    def drop_abandoned(self) -> None:
        self._resolve_doubt()
        self._next("claim", checkpoints=without(self.record.checkpoints, {k.record for k in self.record.abandoned()}))

    def finish(self, steps: int) -> None:
        self._resolve_doubt()
        self._next("finish", finished=steps)

    def tidy(self) -> None:
        """Points TensorFlow's hint at the head, and deletes what this writer's last record does not list."""
        try:
            for head in self.record.lineage()[-1:]:
                self.store.write("checkpoint", f'model_checkpoint_path: "{head.folder}/{PREFIX}"\n'.encode())
            if self._look_for_leftovers:
                self._unlisted = garbage_folders(View(self.record.number, self.record, {}, self.store.names()))
                self._look_for_leftovers = False
            while self._unlisted:
                remove_folder(self.store, self._unlisted[-1])
                self._unlisted.pop()
        except StorageError as error:
            logger.warning("old checkpoints stay for now: %s", error)

    def _probe(self) -> None:
        if not self._fencing:
            return
        try:
            self.store.create(_PROBE, b"1")
            if self.store.create(_PROBE, b"2"):
                raise NoCreateError("it overwrote a file that it was asked to create only if absent")
        except NoCreateError as error:
            raise UsageError(
                f"{self.store.url} cannot keep two writers apart: {error}. If you make sure that only one runs at a "
                "time, set checkpoint.fencing to off (fencing=False in Python, --no-fencing on a command)"
            ) from error

    def _warn_of_pattern(self) -> None:
        if "[" in self.store.url or "\\" in self.store.url:
            logger.warning(
                "TensorFlow takes [ and \\ in a path for a pattern, so its own functions will not find the checkpoints "
                "in %s. Shardpoint does. To use both, give the run another name", self.store.url,
            )  # fmt: skip

    def _next(self, kind: str, **changes: Any) -> None:
        self._append(self.record, self.record.number + 1, kind, **changes)

    def _append(self, base: Record, number: int, kind: str, **changes: Any) -> None:
        token = "-".join([self.name, *sorted(self.follows), secrets.token_hex(4)])
        self._in_doubt = base.model_copy(update={"number": number, "kind": kind, "token": token, **changes})
        self._resolve_doubt()

    def _resolve_doubt(self) -> None:
        """Sends the record in doubt, the same bytes each time, until its number is known to be ours or another's."""
        record = self._in_doubt
        if record is None:
            return
        paged = write_pages(self.store, record.checkpoints[:-_FULL_METRICS], self._paged)
        path, data = record_path(record.number), seal(record.stored(paged))
        if len(data) > records.MAX_BYTES:
            self._in_doubt = None
            raise UsageError(f"{self.store.url} keeps more checkpoints than a record can list. Keep fewer")
        if not self._create(path, data) and not self._holds(path, data):
            if self._record is None:
                self._in_doubt = None  # a writer that has claimed keeps it, and so fails here for good
            raise ReplacedError(
                f"another writer has claimed {self.store.url} (record {record.number}), so this one stops. It has "
                "committed and removed nothing since"
            )
        before = self._record.checkpoints if self._record else []
        listed = {entry.folder for entry in record.checkpoints}
        self._unlisted += [entry.folder for entry in before if entry.folder not in listed]
        self._record, self._paged, self._in_doubt, self._folder_in_use = record, paged, None, False
        if record.kind == "claim":
            self._claim, self._look_for_leftovers = record.number, True

    def _create(self, path: str, data: bytes) -> bool:
        if self._fencing:
            return self.store.create(path, data)
        if self.store.exists(path):
            return False
        self.store.write(path, data)
        return True

    def _holds(self, path: str, data: bytes) -> bool:
        try:
            return self.store.read(path, len(data)) == data
        except DamagedError:
            return False
