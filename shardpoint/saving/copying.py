"""Copying a capture into a reused buffer, laid out as the data files that it will become."""

from collections.abc import Container
from typing import Any

import numpy as np

from shardpoint.adapters import private
from shardpoint.format.dtypes import DTYPES, Array, all_finite, raw_bytes
from shardpoint.format.manifest import Progress
from shardpoint.format.placement import PerReplica
from shardpoint.format.values import encode
from shardpoint.objects.resources import Part
from shardpoint.objects.tensors import copy_slice, fingerprint
from shardpoint.plan.reports import ReplicaValues, WorkerReport, place, running_checksums
from shardpoint.plan.writes import WriteItem
from shardpoint.saving.capture import Capture
from shardpoint.saving.snapshot import Buffer, Snapshot
from shardpoint.saving.upload import not_finite

_INLINE_BYTES = 64 << 10  # of a worker's own value; a larger one gets a file, and never passes the coordinator


class SpoiltSnapshotError(Exception):
    """A weight in it is not finite, so it was not completed, and nobody can restore or save it."""

    def __init__(self, key: str, step: int) -> None:
        self.key, self.step = key, step


def take_snapshot(capture: Capture, progress: Progress, buffer: Buffer) -> Snapshot:
    """Empties the capture, and lets go of each tensor as soon as it can, so that the next update need not copy it."""
    plan, rank, arranged = capture.plan, capture.plan.rank.number, capture.plan.arrangement
    report = WorkerReport(
        progress, plan.rank.layout, plan.structure, plan.outline, list(arranged.files), arranged.items
    )
    report.learned = plan.learned
    for key, tensors in capture.per_replica.items():
        variable = plan.variables[key]
        assert isinstance(variable.placement, PerReplica)
        values = [private.host_view(tensor).copy() for tensor in tensors]
        report.per_replica[key] = ReplicaValues(variable.placement.reduction, variable.dtype, values)
    capture.per_replica.clear()
    own = {key: encode(capture.own.pop(key)) for key in list(capture.own)}
    large = {key: value for key, value in own.items() if len(value.data) > _INLINE_BYTES}
    memory = buffer.reserve(arranged.size + sum(len(value.data) for value in large.values()))

    for key in dict.fromkeys([*capture.compared, *capture.reads]):
        parts = plan.variables[key].parts
        _copy(parts, capture.reads.pop(key, []), arranged.by_key.get(key, []), memory)
        if key in capture.compared:
            prints, replicas = list(map(fingerprint, capture.compared.pop(key))), len(parts[0].replicas)
            report.fingerprints[key] = [hash(tuple(prints[device::replicas])) for device in range(replicas)]
    view, end = memory.data, 0
    for item in arranged.items:
        start, end = end, end + item.piece.size
        report.checksums.append(running_checksums(view[start:end]))

    report.own.update(own)
    report.logs = capture.logs()
    offsets, start = dict(arranged.offsets), arranged.size
    for number, (key, value) in enumerate(large.items(), len(arranged.files)):
        memory[start : start + len(value.data)] = np.frombuffer(value.data, np.uint8)
        report.files.append(len(value.data))
        report.own[key], offsets[rank, number] = place(key, value, number, 0), start
        start += len(value.data)
    snapshot = Snapshot(plan.ranks, report, memory, offsets, plan.is_sharded)
    if capture.must_be_finite:
        _require_finite(snapshot, capture.must_be_finite)
    buffer.complete(snapshot)
    return snapshot


def _require_finite(snapshot: Snapshot, keys: Container[str]) -> None:
    report = snapshot.report
    for number, weights in report.weights_by_file().items():
        for key in not_finite(snapshot.file(number), [item for item in weights if item.key in keys]):
            raise SpoiltSnapshotError(key, report.progress.step)
    for key, (_, dtype, values) in report.per_replica.items():
        if key in keys and not all(all_finite(raw_bytes(value), dtype) for value in values):
            raise SpoiltSnapshotError(key, report.progress.step)


def _copy(parts: list[Part], tensors: list[Any], items: list[tuple[WriteItem, int]], memory: Array) -> None:
    for (_, dtype, _, piece), start in items:
        wanted = piece.slice
        out: Array = np.ndarray(wanted.shape, DTYPES[dtype].numpy, memory.data, start)
        for (part, _), tensor in zip(parts, tensors, strict=True) if piece.size else ():
            if part == wanted and private.shape_of(tensor) == part.shape:
                out[...] = private.host_view(tensor).view(out.dtype)
            elif common := part.overlap(wanted):
                copy_slice(tensor, common.relative_to(part), out[common.index_in(wanted)])
