"""Where each item lies in the memory of a snapshot: file after file, the worker's own first."""

from collections.abc import Mapping
from dataclasses import dataclass

from shardpoint.plan.writes import WriteItem


@dataclass(frozen=True)
class Arrangement:
    files: list[int]  # the sizes of its own
    items: list[WriteItem]  # of its own
    offsets: dict[tuple[int, int], int]  # where each file begins, by worker and its number for the file
    by_key: dict[str, list[tuple[WriteItem, int]]]  # all items, with where each begins
    size: int


def arrange(files: Mapping[int, list[list[WriteItem]]]) -> Arrangement:
    """`files` are by worker: first the one that takes the snapshot, then any that it covers."""
    size = 0
    offsets: dict[tuple[int, int], int] = {}
    by_key: dict[str, list[tuple[WriteItem, int]]] = {}
    for rank, planned in files.items():
        for number, file in enumerate(planned):
            offsets[rank, number] = size
            for item in file:
                by_key.setdefault(item.key, []).append((item, size))
                size += item.piece.size
    own = next(iter(files.values()))
    sizes = [sum(item.piece.size for item in file) for file in own]
    return Arrangement(sizes, [item for file in own for item in file], offsets, by_key, size)
