"""Values that differ by replica: how they map to one primary, and back onto any number of replicas."""

import hashlib
from collections.abc import Sequence

import numpy as np

from shardpoint.format.dtypes import Array, is_real
from shardpoint.format.placement import Reduction

EXTRA = ".SHARDPOINT/"  # begins every key that TensorFlow's object graph does not name


def replicas_key(key: str) -> str:
    """Holds each replica's value, stacked."""
    return f"{EXTRA}replicas/{key}"


def worker_key(key: str, rank: int) -> str:
    """Holds one worker's value, where that is not the primary's."""
    return f"{EXTRA}worker-{rank}/{key}"


def to_primary(reduction: Reduction, dtype: str, values: Sequence[Array]) -> tuple[Array, Array | None]:
    """Gives the primary value, and all of them stacked where it alone could not bring them back."""
    first = values[0].tobytes()
    if len(values) == 1 or (reduction is not Reduction.SUM and all(value.tobytes() == first for value in values)):
        return values[0], None
    stacked = np.stack(values)
    wide = stacked.astype(np.float64) if is_real(dtype) else stacked
    with np.errstate(all="ignore"):
        if reduction is Reduction.SUM:
            return np.asarray(wide.sum(axis=0)).astype(stacked.dtype), stacked
        if reduction is Reduction.MEAN and (is_real(dtype) or dtype.startswith("complex")):
            return np.asarray(wide.mean(axis=0)).astype(stacked.dtype), stacked
    return values[0], stacked


def from_primary(reduction: Reduction, primary: Array, replica: int, differed: bool) -> Array:
    """Gives one replica's value on another layout than the stored one."""
    if reduction is Reduction.SUM and replica:
        return np.zeros_like(primary)  # dividing would lose the remainder of an integer
    if reduction is Reduction.SEED:
        return fold(primary, 0, replica)
    if reduction is Reduction.GENERATOR and differed:
        return fold(primary, -1, replica)
    return primary


def fold(state: Array, position: int, replica: int) -> Array:
    """Gives a replica random state of its own. Replica 0 keeps what a lone process would draw."""
    if not replica:
        return state
    digest = hashlib.sha256(f"{int(state[position])}/{replica}".encode()).digest()
    folded = state.copy()
    folded[position] = int.from_bytes(digest[:4], "little") >> 2
    return folded
