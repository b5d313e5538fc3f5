"""The coordinator's calls to the store. One thread makes them all, so that they happen in order."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from shardpoint.errors import DamagedError, RemovedError, ShardpointError, StorageError, plain
from shardpoint.format.manifest import PREFIX
from shardpoint.format.records import CheckpointEntry, storable
from shardpoint.plan.logs import means
from shardpoint.plan.reports import Assembly, WorkerReport, differing
from shardpoint.plan.snapshots import Whole
from shardpoint.protocol.config import Config, resize_warning
from shardpoint.protocol.messages import Check, InStore, Load, Moment
from shardpoint.runs.log import record_path
from shardpoint.runs.reader import CheckpointReader
from shardpoint.runs.resume import Damaged, Orders, confirmed, resume_orders
from shardpoint.runs.writer import Writer
from shardpoint.saving import sequence
from shardpoint.saving.sequence import Save
from shardpoint_orchestrator.machine.commands import Begin, Commit, Finish, Inherit, Probe, Resume, StoreRequest
from shardpoint_orchestrator.machine.events import Begun, Head, Inherited, Order, Restorable, Resumed, StoreReplied
from shardpoint_orchestrator.runtime.preflight import refuse_resume
from shardpoint_orchestrator.runtime.threads import Post

logger = logging.getLogger("shardpoint")

_WORTH_CHANGED_ROWS = 0.5  # the share of a checkpoint that is unchanged rows


class Assembled(NamedTuple):
    assembly: Assembly
    reports: Sequence[WorkerReport]
    snapshot: Whole | None = None
    files: dict[tuple[int, int], Any] | None = None  # of that snapshot, by worker and its number for the file


class PendingSave(NamedTuple):
    save: Save
    assembled: Assembled


class Assembler:
    """Checks the reports of a save and of a snapshot alike, and gives each warning once."""

    def __init__(self, config: Config) -> None:
        self._checking = sequence.Assembler(config.checkpoint.replica_check)
        self._differing: set[str] = set()
        self._has_advised = False

    def assemble(self, reports: Sequence[WorkerReport]) -> Assembled:
        assembly = self._checking.assemble(reports)
        for name in sorted(differing(reports) - self._differing):
            self._differing.add(name)
            logger.warning("%s", resize_warning(f"{name} differs by worker", name))
        self._advise_changed_rows(reports)
        return Assembled(assembly, reports)

    def _advise_changed_rows(self, reports: Sequence[WorkerReport]) -> None:
        share = sum(one.unchanged_row_bytes for one in reports) / max(sum(sum(one.files) for one in reports), 1)
        if share >= _WORTH_CHANGED_ROWS and not self._has_advised:
            self._has_advised = True
            logger.info(
                "About %.0f%% of this checkpoint is rows of tables that have not changed since the last. To send only "
                "those that have, set checkpoint.changed_rows to true", min(100 * share, 99),
            )  # fmt: skip


class StoreCalls:
    def __init__(self, writer: Writer, config: Config, assembler: Assembler, post: Post) -> None:
        self._writer, self._config, self._assembler, self._post = writer, config, assembler, post
        self._orders: Orders[CheckpointEntry | None] | None = None
        self._damaged: Damaged = {}
        self._reader: CheckpointReader | None = None  # of the checkpoint that the workers were last sent to
        self._newest: dict[str, Moment] = {}  # by folder, for the last that was restored or committed
        self._has_resumed = False
        self.claim = 0

    def call(self, request: StoreRequest) -> None:
        try:
            result = self._result(request)
        except Exception as error:  # whatever it is, the machine must hear that the call has ended
            result = plain(error)
        self._post(StoreReplied(result, self._head()))
        if isinstance(result, CheckpointEntry):
            self._writer.tidy()

    def _head(self) -> Head:
        if not self._writer.has_claimed:
            return Head()
        self.claim = self.claim or self._writer.record.number
        lineage = self._writer.record.lineage()
        moment = self._newest.get(lineage[-1].folder, Moment(lineage[-1].step)) if lineage else None
        return Head(moment, tuple(entry.metrics for entry in lineage), self.claim)

    def _result(self, request: StoreRequest) -> Any:
        writer = self._writer
        match request:
            case Resume():
                return self._resume(request)
            case Inherit():
                wanted = set(writer.follows)
                writer.claim()
                self._has_resumed = is_last = writer.follows == wanted
                return Inherited(is_last)
            case Begin(_, reports, snapshot):
                assembled: Assembled = snapshot or self._assembler.assemble(reports)
                size = max(sum(report.files) for report in assembled.reports)
                return Begun(PendingSave(Save(writer, assembled.assembly), assembled), size)
            case Commit(pending, moment, score, sent):
                head = [entry.folder for entry in writer.record.lineage()[-1:]]
                self._newest = {**{k: v for k, v in self._newest.items() if k in head}, pending.save.folder: moment}
                logs = means(report.logs for report in pending.assembled.reports)
                return pending.save.commit(storable({**score, **logs}), sent)
            case Probe():
                writer.renew()
                writer.store.exists(record_path(self.claim))
                writer.tidy()  # a full disk needs the failed save's files gone
            case Finish():
                writer.finish(self._config.steps or max((entry.step for entry in writer.record.lineage()), default=0))
                writer.tidy()
        return None

    def _resume(self, request: Resume) -> Order | Resumed:
        if request.is_first or self._orders is None:
            self._orders = resume_orders(self._writer, self._damaged)
        try:
            order = self._orders.throw(self._confirmed(request)) if request.failure else next(self._orders)
        except StopIteration as end:
            return self._resumed(end.value)
        if order is None:
            return Order(Load())
        (self._reader, folder), checkpoint = order, self._config.checkpoint
        source = InStore(checkpoint.url, checkpoint.storage_options, f"{folder}/{PREFIX}")
        return Order(Check(self._reader.catalog, source))

    def _resumed(self, entry: CheckpointEntry | None) -> Resumed:
        refuse_resume(self._config, has_checkpoints=entry is not None and not self._has_resumed)
        self._has_resumed = True
        if entry is None:
            return Resumed(None)
        assert self._reader is not None and self._reader.manifest is not None
        manifest = self._reader.manifest
        self._newest = {entry.folder: Moment.of(manifest.progress)}
        return Resumed(Restorable(manifest.progress, manifest.layout.workers, self._writer.store.url_of(entry.folder)))

    def _confirmed(self, request: Resume) -> ShardpointError:
        failure, reader = request.failure, self._reader
        assert failure is not None and reader is not None
        if isinstance(failure, DamagedError | RemovedError):
            return confirmed(failure, reader, request.who, "the coordinator")
        return StorageError(f"{request.who}: {failure}") if isinstance(failure, StorageError) else failure
