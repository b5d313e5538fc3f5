"""The coordinator's knowledge of snapshots: who holds which, and which is the newest that is whole."""

import pickle
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from shardpoint.plan.reports import WorkerReport, assemble
from shardpoint.training.protocol import Check
from shardpoint_workers.keeper import Held
from shardpoint_workers.messages import InMemory, MemoryFile, SnapshotTaken


class Holder(NamedTuple):
    keeper: Any
    node: str
    held: Mapping[str, Held]


class Snapshots:
    """Those of one attempt."""

    def __init__(self, workers: int) -> None:
        self._taken: list[dict[str, SnapshotTaken]] = [{} for _ in range(workers)]  # by buffer
        self._lasting: list[bytes | None] = [None] * workers

    def add(self, rank: int, taken: SnapshotTaken) -> None:
        self._lasting[rank] = taken.lasting or self._lasting[rank]
        self._taken[rank][taken.buffer] = taken._replace(lasting=self._lasting[rank])

    def _reported_by_all(self) -> dict[tuple[int, bool], dict[int, SnapshotTaken]]:
        """After a `break`, the last snapshot has the step of the one before it, and other values."""
        moments: dict[tuple[int, bool], dict[int, SnapshotTaken]] = defaultdict(dict)
        for rank, buffers in enumerate(self._taken):
            for taken in buffers.values():
                moments[taken.step, taken.is_stopped][rank] = taken
        return {moment: parts for moment, parts in moments.items() if len(parts) == len(self._taken)}

    def has_whole_one(self) -> bool:
        return bool(self._reported_by_all())

    def newest(self, holders: Sequence[Holder], preferred: Collection[int] = ()) -> Check | None:
        """Of those with every needed file still at some keeper: one of a preferred step, or else the newest."""
        places = {(name, held.stamp): (holder, held.path) for holder in holders for name, held in holder.held.items()}
        whole = self._reported_by_all()
        for moment in sorted(whole, key=lambda moment: (moment[0] in preferred, moment), reverse=True):
            step, parts = moment[0], whole[moment]
            shares = [_share(parts[rank]) for rank in range(len(parts))]
            found = {}
            for taken in parts.values():
                if (taken.buffer, taken.stamp) in places:
                    holder, path = places[taken.buffer, taken.stamp]
                    for (rank, number), offset in taken.offsets.items():
                        size = shares[rank].files[number]
                        found[rank, number] = MemoryFile(holder.keeper, holder.node, taken.buffer, path, offset, size)
            assembly = assemble(shares)
            if all(origin in found for origin in assembly.origins):
                return Check(assembly.catalog, InMemory(step, [found[o] for o in assembly.origins], assembly.last_file))
        return None


def _share(taken: SnapshotTaken) -> WorkerReport:
    """These pickles come from our own workers' memory, and never were in a store."""
    assert taken.lasting is not None
    share: WorkerReport = pickle.loads(taken.share)
    share.outline, share.items = pickle.loads(taken.lasting)
    return share


def cover(nodes: Sequence[str]) -> tuple[int | None, ...]:
    """For each worker, one on another node whose replicated share it snapshots too.

    Ordered by node and shifted by the size of the largest, no worker lands on its own node, unless that holds more
    than half of them.
    """
    order = sorted(range(len(nodes)), key=nodes.__getitem__)
    shift = max(map(nodes.count, set(nodes)))
    partners = {rank: order[(place + shift) % len(order)] for place, rank in enumerate(order)}
    return tuple(partners[rank] if nodes[partners[rank]] != nodes[rank] else None for rank in range(len(nodes)))
