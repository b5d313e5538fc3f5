"""Copying a capture into a reused buffer and into steady files, laid out as the data files that it will become."""

import threading
from collections.abc import Container

import numpy as np

from shardpoint.adapters import private
from shardpoint.format import changed_rows
from shardpoint.format.dtypes import DTYPES, ENCODED, Array, all_finite, raw_bytes
from shardpoint.format.index import Piece
from shardpoint.format.manifest import Progress
from shardpoint.format.placement import PerReplica
from shardpoint.format.slices import Slice
from shardpoint.format.values import encode
from shardpoint.objects.pages import are_equal
from shardpoint.objects.tensors import copy_slice, fingerprint, is_on_host
from shardpoint.plan.arrangement import Arrangement, arrange_changes
from shardpoint.plan.changes import ChangeHistory, ItemId, RowChanges, changed_share
from shardpoint.plan.reports import ChangedRows, ReplicaValues, WorkerReport, running_checksums
from shardpoint.plan.writes import WriteItem, in_a_row
from shardpoint.saving import rows
from shardpoint.saving.capture import Capture
from shardpoint.saving.snapshot import Buffer, Snapshot
from shardpoint.saving.steady import Steady
from shardpoint.saving.upload import not_finite

_COMPARED_ELEMENTS = 1 << 19  # at a time
_INLINE_BYTES = 64 << 10  # of a worker's own value; a larger one gets a file, and never passes the coordinator


class NotFiniteSnapshotError(Exception):
    """A weight in it is not finite, so it was not completed, and nobody can restore or save it."""

    def __init__(self, key: str, step: int) -> None:
        self.key, self.step = key, step


def take_snapshot(
    capture: Capture, progress: Progress, buffer: Buffer, steady: Steady, is_checkpoint: bool
) -> Snapshot:
    """Empties the capture, and lets go of each tensor as soon as it can, so that the next update need not copy it."""
    plan = capture.plan
    report = WorkerReport(progress, plan.rank.layout, plan.structure, plan.outline, learned=plan.learned)
    for key, tensors in capture.per_replica.items():
        variable = plan.variables[key]
        assert isinstance(variable.placement, PerReplica)
        values = [private.host_view(tensor).copy() for tensor in tensors]
        report.per_replica[key] = ReplicaValues(variable.placement.reduction, variable.dtype, values)
    capture.per_replica.clear()
    snapshot = _Copying(capture, report, steady, is_checkpoint).into(buffer)
    report.logs = capture.logs()
    if capture.must_be_finite:
        _require_finite(snapshot, capture.must_be_finite)
    buffer.complete(snapshot)
    return snapshot


class _Copying:
    def __init__(self, capture: Capture, report: WorkerReport, steady: Steady, is_checkpoint: bool) -> None:
        self._capture, self._plan, self._report, self._steady = capture, capture.plan, report, steady
        self._large: dict[str, tuple[WriteItem, Array]] = {}  # of its own values, with their bytes
        self._is_checkpoint, self._fetching = is_checkpoint, threading.Lock()
        for key in list(capture.own):
            self._take_own(key)
        candidates = [*self._plan.candidates, *((ItemId.of(item), True) for item, _ in self._large.values())]
        self._histories = steady.review(candidates, self, is_checkpoint)

    def _take_own(self, key: str) -> None:
        value = self._capture.own.pop(key)
        if value.dtype not in ENCODED and value.array.nbytes > _INLINE_BYTES:
            data, crc = raw_bytes(np.ascontiguousarray(value.array)), 0
        elif len((encoded := encode(value)).data) > _INLINE_BYTES:
            data, crc = np.frombuffer(encoded.data, np.uint8), encoded.crc
        else:
            self._report.own[key] = encoded
            return
        piece = Piece(Slice.whole(value.array.shape), 0, 0, len(data), crc)
        self._report.own[key] = item = WriteItem(key, value.dtype, value.array.shape, piece)
        self._large[key] = item, data

    def _fill(self, item: ItemId, out: Array) -> Array:
        if item.key in self._large:
            out[:] = self._large[item.key][1]
        else:
            self._copy(item.key, item.slice, out, 0)
        return out

    def _copy(self, key: str, wanted: Slice, memory: Array, start: int) -> None:
        """Every byte of a variable goes this way, whether into the buffer, into a steady file or to be compared."""
        variable = self._plan.variables[key]
        out: Array = np.ndarray(wanted.shape, DTYPES[variable.dtype].numpy, memory.data, start)
        for (part, _), tensor in zip(variable.parts, self._capture.reads[key], strict=True) if out.size else ():
            if part == wanted and private.shape_of(tensor) == part.shape:  # the usual case, without the geometry
                out[...] = private.host_view(tensor).view(out.dtype)
            elif common := part.overlap(wanted):
                copy_slice(tensor, common.relative_to(part), out[common.index_in(wanted)])

    def may_be_table(self, item: ItemId) -> bool:
        return item.key not in self._large and item.may_be_table(self._steady.row_changes)

    def _in_place(self, item: ItemId) -> Array | None:
        """Gives the item's bytes where they lie in a row on the host, as they usually do."""
        for (part, _), tensor in zip(self._plan.variables[item.key].parts, self._capture.reads[item.key], strict=True):
            if is_on_host(tensor) and part.overlap(item.slice) == item.slice:
                own = private.host_view(tensor)[item.slice.index_in(part)]
                if own.flags.c_contiguous:
                    return raw_bytes(own)
        return None

    def bytes_of(self, item: ItemId) -> Array:
        if (own := self._in_place(item)) is not None:
            return own
        with self._fetching:  # No XLA device can fetch for two threads at once.
            return self._fill(item, np.empty(item.size, np.uint8))

    def is_same(self, item: ItemId, known: Array) -> bool:
        """Only the bytes can tell, since Python code may write to a variable's memory without TensorFlow's knowing."""
        if item.key in self._large:
            return are_equal(self._large[item.key][1], known)
        if (own := self._in_place(item)) is not None:
            return are_equal(own, known)
        whole = known.view(DTYPES[item.dtype].numpy).reshape(item.slice.shape)
        for piece in item.slice.cut(_COMPARED_ELEMENTS):
            before = raw_bytes(np.ascontiguousarray(whole[piece.index_in(item.slice)]))
            if not are_equal(self._fill(item._replace(slice=piece), np.empty_like(before)), before):
                return False
        return True

    def into(self, buffer: Buffer) -> Snapshot:
        plan, report, rank = self._plan, self._report, self._plan.rank.number
        arranged = plan.arrangement(
            frozenset(one[:2] for one, _ in plan.candidates if self._histories[one[:2]].is_steady)
        )
        report.files, report.items = list(arranged.files), arranged.items
        offsets, wanted, size = dict(arranged.offsets), dict(arranged.steady), arranged.size
        changed = self._steady.take_changes(wanted)
        area = arrange_changes(arranged, [(worker, len(found.changes)) for worker, _, found in changed])
        report.files += [length for (worker, _), length in area.sizes.items() if worker == rank]
        offsets, size = offsets | area.offsets, size + area.size
        own = [in_a_row([item], n)[0] for n, (item, _) in enumerate(self._large.values(), len(report.files))]
        for item in own:
            report.files.append(item.piece.size)
            if self._histories[item.key, item.piece.slice].is_steady:
                wanted[rank, item.piece.file] = [item]
            else:
                offsets[rank, item.piece.file], size = size, size + item.piece.size
        memory = buffer.reserve(size, sum(item.piece.size for items in wanted.values() for item in items))
        seal = self._steady.files(wanted, buffer.allocate, self._fill)
        self._copy_variables(arranged, memory)
        self._capture.has_let_go.set()
        snapshot = Snapshot(plan.ranks, report, memory, offsets, seal(), plan.is_sharded)
        self._check_buffer(arranged, memory)
        for (worker, base, found), piece in zip(changed, area.pieces, strict=True):
            memory[offsets[worker, piece.file] + piece.offset :][: piece.size] = found.changes
            if worker == rank:
                self._report_changes(base, found, piece)
        if self._is_checkpoint and self._steady.row_changes is RowChanges.IN_SNAPSHOTS:
            self._estimate_gain(arranged)
        for (worker, number), file in snapshot.steady.items():
            if worker == rank:
                report.steady[number] = file.digest
                report.checksums += file.checksums if number < len(arranged.files) else []
                report.non_finite += [key for key in file.non_finite if key in plan.learned]
        for item in own:
            self._finish_own(item, snapshot)
        return snapshot

    def _report_changes(self, base: WriteItem, found: rows.Found, piece: Piece) -> None:
        crc, blocks = running_checksums(found.changes.data)
        self._report.changed.append(ChangedRows(base, piece._replace(crc=crc, blocks=blocks), found.merged))
        values = changed_rows.changed_part(found.changes, base.piece.slice.shape[0])
        if base.key in self._plan.learned and not all_finite(values, base.dtype):
            self._report.non_finite.append(base.key)

    def _estimate_gain(self, arranged: Arrangement) -> None:
        """Counts, by their samples, the rows that this save sends although the last one had them too."""
        merged = {one.base for one in self._report.changed}
        for item in arranged.items:
            history = self._histories.get((item.key, item.piece.slice))
            if history and history.sample is not None:
                is_sent = item.piece.file < arranged.changing or item in merged
                if is_sent and history.saved_sample is not None:
                    share = 1 - changed_share(history.saved_sample, history.sample)
                    self._report.unchanged_row_bytes += int(share * item.piece.size)
                history.saved_sample = history.sample

    def _copy_variables(self, arranged: Arrangement, memory: Array) -> None:
        capture, fingerprints = self._capture, self._report.fingerprints
        for key in dict.fromkeys([*capture.compared, *capture.reads]):
            for item, start in arranged.by_key.get(key, ()):
                self._copy(key, item.piece.slice, memory, start)
            capture.reads.pop(key, None)
            if tensors := capture.compared.pop(key, []):
                prints, replicas = list(map(fingerprint, tensors)), len(self._plan.variables[key].parts[0].replicas)
                fingerprints[key] = [hash(tuple(prints[device::replicas])) for device in range(replicas)]

    def _check_buffer(self, arranged: Arrangement, memory: Array) -> None:
        view, end, histories = memory.data, 0, self._histories
        for item in arranged.items:
            if item.piece.file >= arranged.changing:
                break
            start, end = end, end + item.piece.size
            self._report.checksums.append(checksums := running_checksums(view[start:end]))
            if histories and (history := histories.get((item.key, item.piece.slice))):
                self._note(item, history, checksums, memory[start:end])
        for item, start in arranged.covered(end):
            if history := histories.get((item.key, item.piece.slice)):  # so as to arrange them as their worker does
                data = memory[start : start + item.piece.size]
                self._note(item, history, running_checksums(data.data), data)

    def _note(self, item: WriteItem, history: ChangeHistory, checksums: object, data: Array) -> None:
        """Equal checksums are no proof, but they are reason enough to try a steady file."""
        if history.checksum is not None:
            history.saw(checksums == history.checksum)
        history.checksum = checksums
        if self.may_be_table(ItemId.of(item)):
            history.saw_sample(rows.sample(ItemId.of(item), data))

    def _finish_own(self, item: WriteItem, snapshot: Snapshot) -> None:
        if file := snapshot.steady.get((snapshot.rank, item.piece.file)):
            checksums = file.checksums[0]
        else:
            checksums = running_checksums((data := self._fill(ItemId.of(item), snapshot.file(item.piece.file))).data)
            self._note(item, self._histories[item.key, item.piece.slice], checksums, data)
        crc, blocks = (self._large[item.key][0].piece.crc, b"") if item.dtype in ENCODED else checksums
        self._report.own[item.key] = item._replace(piece=item.piece._replace(crc=crc, blocks=blocks))


def _require_finite(snapshot: Snapshot, keys: Container[str]) -> None:
    report = snapshot.report
    for key in (key for key in report.non_finite if key in keys):
        raise NotFiniteSnapshotError(key, report.progress.step)
    for number, weights in report.weights_by_file().items():
        for key in not_finite(snapshot.file(number), [item for item in weights if item.key in keys]):
            raise NotFiniteSnapshotError(key, report.progress.step)
    for key, (_, dtype, values) in report.per_replica.items():
        if key in keys and not all(all_finite(raw_bytes(value), dtype) for value in values):
            raise NotFiniteSnapshotError(key, report.progress.step)
