"""The geometry of slices: boxes within a tensor."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

from shardpoint.format.dtypes import Shape

MAX_SLICED_RANK = 8  # TensorFlow reads no slices of a higher rank


class Slice(NamedTuple):
    start: Shape
    shape: Shape

    @classmethod
    def whole(cls, shape: Shape) -> "Slice":
        return cls((0,) * len(shape), shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def overlap(self, other: "Slice") -> "Slice | None":
        start = tuple(map(max, self.start, other.start))
        shape = tuple(
            min(a + m, b + n) - first
            for a, m, b, n, first in zip(self.start, self.shape, other.start, other.shape, start, strict=True)
        )
        return Slice(start, shape) if all(length > 0 for length in shape) else None

    def along(self, axis: int, skip: int, length: int) -> "Slice":
        start, shape = list(self.start), list(self.shape)
        start[axis] += skip
        shape[axis] = length
        return Slice(tuple(start), tuple(shape))

    def cut(self, most: int) -> Iterator["Slice"]:
        """Cuts the slice into parts of at most so many elements, in the order in which they lie in memory."""
        if self.size <= most:
            yield self
            return
        axis = next(axis for axis, length in enumerate(self.shape) if length > 1)
        rows = max(most // (self.size // self.shape[axis]), 1)
        for first in range(0, self.shape[axis], rows):
            yield from self.along(axis, first, min(rows, self.shape[axis] - first)).cut(most)

    def relative_to(self, outer: "Slice") -> "Slice":
        return Slice(tuple(a - b for a, b in zip(self.start, outer.start, strict=True)), self.shape)

    def index_in(self, outer: "Slice") -> Any:
        """Gives what selects this slice, as a view even of a scalar, from an array that holds `outer`."""
        return (*(slice(start, start + n) for start, n in zip(*self.relative_to(outer), strict=True)), ...)

    def span_in(self, outer: "Slice") -> tuple[int, int]:
        """Gives the flat positions of the first element and past the last one, in an array that holds `outer`."""
        first = last = 0
        for start, length, origin, extent in zip(self.start, self.shape, outer.start, outer.shape, strict=True):
            first = first * extent + start - origin
            last = last * extent + start - origin + length - 1
        return first, last + 1


def tiles(slices: Sequence[Slice], shape: Shape) -> bool:
    """Tells whether the slices cover the tensor exactly once.

    A box is the signed sum of the orthants at its corners, and orthants are independent. So the slices add up to
    the whole exactly when their signed corners do. That takes linear time, where comparing pairs would not.
    """
    whole = Slice.whole(shape)
    if any(len(part.shape) != len(shape) or min(part.start + part.shape, default=0) < 0 for part in slices):
        return False
    cut = [axis for axis, n in enumerate(shape) if any((s.start[axis], s.shape[axis]) != (0, n) for s in slices)]
    if len(cut) > MAX_SLICED_RANK:
        return False
    corners: Counter[Shape] = Counter()
    for sign, part in [(-1, whole), *((1, part) for part in slices)]:
        for far in product((0, 1), repeat=len(cut)) if part.size else ():
            corner = tuple(part.start[axis] + end * part.shape[axis] for axis, end in zip(cut, far, strict=True))
            corners[corner] += sign * (-1) ** sum(far)
    return not any(corners.values())
