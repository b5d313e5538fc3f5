"""Where each cut lies in the memory of a snapshot: file after file, the worker's own first."""

from collections.abc import Mapping
from dataclasses import dataclass

from shardpoint.format.index import Piece
from shardpoint.plan.reports import Placed
from shardpoint.plan.writes import Cut


@dataclass(frozen=True)
class Arrangement:
    files: list[int]  # the sizes of its own
    pieces: list[Placed]  # of its own
    offsets: dict[tuple[int, int], int]  # where each file begins, by worker and its number for the file
    cuts: dict[str, list[tuple[Cut, int]]]  # by key, with where each begins
    size: int


def arrange(files: Mapping[int, list[list[Cut]]]) -> Arrangement:
    """`files` are by worker: first the one that takes the snapshot, then any that it covers."""
    own, size = next(iter(files)), 0
    pieces: list[Placed] = []
    offsets: dict[tuple[int, int], int] = {}
    cuts: dict[str, list[tuple[Cut, int]]] = {}
    for rank, planned in files.items():
        for number, file in enumerate(planned):
            offsets[rank, number] = start = size
            for cut in file:
                key, dtype, shape, _ = cut.spec
                cuts.setdefault(key, []).append((cut, size))
                if rank == own:
                    pieces.append(Placed(key, dtype, shape, Piece(cut.slice, number, size - start, cut.size, crc=0)))
                size += cut.size
    return Arrangement([sum(cut.size for cut in file) for file in files[own]], pieces, offsets, cuts, size)
