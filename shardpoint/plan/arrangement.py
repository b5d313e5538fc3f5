"""Where each item lies in the memory of a snapshot.

Items that keep changing lie in its buffer, file after file, the worker's own first. Those that do not are steady. They
get files of their own, which many snapshots share and which a store can reuse.
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from shardpoint.format.index import Piece
from shardpoint.format.slices import Slice
from shardpoint.plan.writes import FILE_BYTES, WriteItem, in_a_row

FileId = tuple[int, int]  # a worker, and its number for the file


@dataclass(frozen=True)
class Arrangement:
    files: list[int]  # the sizes of its own
    changing: int  # how many of those lie in the buffer. The steady ones follow them
    items: list[WriteItem]  # of its own, in the order of their files
    offsets: dict[FileId, int]  # where each file in the buffer begins
    by_key: dict[str, list[tuple[WriteItem, int]]]  # the items in the buffer, with where each begins
    size: int  # of the buffer
    steady: dict[FileId, list[WriteItem]]

    def covered(self, own_end: int) -> list[tuple[WriteItem, int]]:
        return (
            [one for placed in self.by_key.values() for one in placed if one[1] >= own_end]
            if own_end < self.size
            else []
        )


def arrange(files: Mapping[int, list[list[WriteItem]]], steady: Container[tuple[str, Slice]] = ()) -> Arrangement:
    """`files` are by worker: first the one that takes the snapshot, then any that it covers."""
    size = 0
    offsets: dict[FileId, int] = {}
    by_key: dict[str, list[tuple[WriteItem, int]]] = {}
    apart: dict[FileId, list[WriteItem]] = {}
    separated = {rank: _separate(planned, steady) if steady else (planned, []) for rank, planned in files.items()}
    for rank, (changing, unchanging) in separated.items():
        for number, file in enumerate(changing):
            offsets[rank, number] = size
            for item in file:
                by_key.setdefault(item.key, []).append((item, size))
                size += item.piece.size
        apart |= {(rank, number): file for number, file in enumerate(unchanging, len(changing))}
    changing, unchanging = next(iter(separated.values()))
    own = [*changing, *unchanging]
    sizes = [sum(item.piece.size for item in file) for file in own]
    return Arrangement(sizes, len(changing), [item for file in own for item in file], offsets, by_key, size, apart)


def _separate(
    planned: list[list[WriteItem]], steady: Container[tuple[str, Slice]]
) -> tuple[list[list[WriteItem]], list[list[WriteItem]]]:
    """Steady items stay together as they were planned, so a change to one leaves the other files as they are."""
    changing: list[list[WriteItem]] = []
    unchanging: list[list[WriteItem]] = []
    rest: list[WriteItem] = []
    for file in planned:
        if found := [item for item in file if (item.key, item.piece.slice) in steady]:
            unchanging.append(found)
            rest += [item for item in file if (item.key, item.piece.slice) not in steady]
        else:
            changing.append(file)
    changing += [rest] * bool(rest)
    placed = [in_a_row(file, number) for number, file in enumerate([*changing, *unchanging])]
    return placed[: len(changing)], placed[len(changing) :]


class ChangesArea(NamedTuple):
    """Says where changed rows lie. Their files follow each worker's others, and the items in the buffer."""

    pieces: list[Piece]
    sizes: dict[FileId, int]
    offsets: dict[FileId, int]
    size: int  # with room to spare, so that a buffer need not grow for each snapshot


def arrange_changes(arranged: Arrangement, changes: Sequence[tuple[int, int]]) -> ChangesArea:
    """Takes the worker and the size of each item's changes."""
    last = dict(sorted([*arranged.offsets, *arranged.steady]))  # each worker's last file
    pieces: list[Piece] = []
    sizes: dict[FileId, int] = {}
    for rank, size in changes:
        last[rank] += sizes.get((rank, last[rank]), FILE_BYTES) >= FILE_BYTES
        filled = sizes.get((rank, last[rank]), 0)
        pieces.append(Piece(Slice.whole((size,)), last[rank], filled, size, 0))
        sizes[rank, last[rank]] = filled + size
    offsets = dict(zip(sizes, accumulate(sizes.values(), initial=arranged.size), strict=False))
    return ChangesArea(pieces, sizes, offsets, 1 << sum(sizes.values()).bit_length() if sizes else 0)
