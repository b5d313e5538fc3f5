"""How two checkpoints differ, in bounded memory."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from shardpoint.format.dtypes import ENCODED, Array, raw_bytes
from shardpoint.format.graph import ATTRIBUTES, SAVE_COUNTER
from shardpoint.format.slices import Slice
from shardpoint.plan.reports import GRAPH_KEY
from shardpoint.runs.reader import CheckpointReader

_CHUNK_ELEMENTS = 2 << 20


@dataclass(frozen=True)
class Difference:
    key: str
    name: str
    kind: str  # "only in A", "only in B", "shape or dtype" or "values"
    detail: str = ""
    differing: int = 0  # elements whose bits differ
    elements: int = 0
    max_difference: float | None = None  # None where it is no finite number


def compared_keys(a: CheckpointReader, b: CheckpointReader) -> list[str]:
    return [
        key
        for key in sorted({*a.tensors, *b.tensors})
        if key != GRAPH_KEY and not key.startswith(SAVE_COUNTER + ATTRIBUTES)
    ]


def differences(
    a: CheckpointReader, b: CheckpointReader, names: Mapping[str, str], advance: Callable[[int], None]
) -> Iterator[Difference]:
    for key in compared_keys(a, b):
        left, right = a.tensors.get(key), b.tensors.get(key)
        name = names[key]
        if left is None or right is None:
            yield Difference(key, name, f"only in {'A' if left else 'B'}")
        elif left[:2] != right[:2]:
            yield Difference(
                key, name, "shape or dtype", f"{left.dtype}{list(left.shape)} and {right.dtype}{list(right.shape)}"
            )
        else:
            whole, differing, largest = Slice.whole(left.shape), 0, 0.0
            for part in [whole] if left.dtype in ENCODED else whole.cut(_CHUNK_ELEMENTS):
                count, distance = _compare(a.peek(key, part), b.peek(key, part))
                differing, largest = differing + count, max(largest, distance)
            if differing:
                yield Difference(
                    key, name, "values", "", differing, whole.size, largest if largest < math.inf else None
                )
        advance(left.nbytes if left else 0)


def _compare(a: Array, b: Array) -> tuple[int, float]:
    if a.dtype == object:
        return int(np.count_nonzero(a != b)), math.inf
    if np.array_equal(raw_bytes(a), raw_bytes(b)):
        return 0, 0.0
    unequal = (raw_bytes(a) != raw_bytes(b)).reshape(a.size, -1).any(axis=1)
    wide = np.complex128 if a.dtype.kind == "c" else np.float64
    with np.errstate(all="ignore"):
        distance = float(np.abs(a.reshape(-1)[unequal].astype(wide) - b.reshape(-1)[unequal].astype(wide)).max())
    return int(unequal.sum()), distance if math.isfinite(distance) else math.inf
