"""Which snapshots the keepers hold whole, and which worker covers which."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

COPY = "/copy"  # ends the name of a part that a keeper has copied from the node of its worker


class SnapshotId(NamedTuple):
    step: int
    stopped_before: int
    is_ending: bool
    attempt: int


class Part(NamedTuple):
    snapshot: SnapshotId
    name: str
    workers: int
    rank: int  # of the worker that it describes
    data: tuple[int, ...]  # the workers whose files it has. A description that was sent to another node has none


class Held(NamedTuple):
    keeper: int
    part: Part


class Whole(NamedTuple):
    """Holds a snapshot with a description and the files of every worker, each by rank."""

    id: SnapshotId
    descriptions: tuple[Held, ...]
    data: tuple[Held, ...]

    @property
    def keepers(self) -> set[int]:
        return {held.keeper for held in (*self.descriptions, *self.data)}


def whole_snapshots(holdings: Iterable[Held]) -> list[Whole]:
    """Gives the newest first. A worker's own buffer is taken before a cover of it, and of equals the first."""
    by_id: dict[SnapshotId, list[Held]] = defaultdict(list)
    for held in holdings:
        by_id[held.part.snapshot].append(held)
    found = []
    for snapshot in sorted(by_id, reverse=True):
        holders = by_id[snapshot][::-1]
        own = {held.part.rank: held for held in holders if held.part.data}
        descriptions = {held.part.rank: held for held in holders} | own
        data = {rank: held for held in holders for rank in held.part.data} | own
        ranks = range(holders[0].part.workers)
        if len(descriptions) == len(data) == len(ranks):
            found.append(Whole(snapshot, tuple(descriptions[r] for r in ranks), tuple(data[r] for r in ranks)))
    return found


def cover(nodes: Sequence[str]) -> tuple[int | None, ...]:
    """Gives each worker one on another node, whose replicated share it snapshots too.

    Ordered by node and shifted by the size of the largest, no worker lands on its own node, unless that holds more
    than half of them.
    """
    order = sorted(range(len(nodes)), key=nodes.__getitem__)
    shift = max(map(nodes.count, set(nodes)))
    partners = {rank: order[(place + shift) % len(order)] for place, rank in enumerate(order)}
    return tuple(partners[rank] if nodes[partners[rank]] != nodes[rank] else None for rank in range(len(nodes)))
