"""Tensors that are stored as a base and the rows that differ from it. docs/format.md describes the keys and bytes.

In memory such a tensor has its usual key, and each piece of its base points to its changes. In a stored index it has
other keys, so that TensorFlow finds none of it, and cannot take the base for the current value.
"""

from collections.abc import Iterable

import numpy as np

from shardpoint.errors import DamagedError
from shardpoint.format.dtypes import ENCODED, Array
from shardpoint.format.index import Index, Piece, Tensor
from shardpoint.format.replicas import EXTRA
from shardpoint.format.slices import Slice


def _base_key(key: str) -> str:
    return f"{EXTRA}base/{key}"


def _changes_key(key: str, piece: Piece) -> str:
    return f"{EXTRA}changed-rows/{','.join(map(str, piece.slice.start))}/{key}"


def keys_with_changes(index: Index) -> list[str]:
    return [key for key, tensor in index.tensors.items() if tensor.has_changes]


def to_stored(index: Index) -> Index:
    tensors = dict(index.tensors)
    for key in keys_with_changes(index):
        tensor = tensors.pop(key)
        tensors[_base_key(key)] = tensor._replace(pieces=tuple(one._replace(changes=None) for one in tensor.pieces))
        for piece in tensor.pieces:
            if piece.changes:
                tensors[_changes_key(key, piece)] = Tensor("uint8", (piece.changes.size,), (piece.changes,))
    return Index(index.file_count, tensors)


def from_stored(index: Index, keys: Iterable[str]) -> Index:
    tensors = dict(index.tensors)

    def with_changes(key: str, piece: Piece) -> Piece:
        changes = tensors.pop(_changes_key(key, piece), None)
        if changes and (changes.dtype != "uint8" or len(changes.pieces) != 1 or not piece.size):
            raise DamagedError(f"the changed rows of {key} do not fit its base")
        return piece._replace(changes=changes.pieces[0]) if changes else piece

    for key in keys:
        base = tensors.pop(_base_key(key), None)
        if base is None or base.dtype in ENCODED or not base.shape:
            raise DamagedError(f"the index has no base for {key}")
        tensors[key] = base._replace(pieces=tuple(with_changes(key, piece) for piece in base.pieces))
    return Index(index.file_count, tensors)


def encode(is_changed: Array, rows: Array) -> Array:
    """Gives a bit for each row of a piece, and then the rows whose bit is set. `rows` has all of them, as bytes."""
    bits, numbers = np.packbits(is_changed, bitorder="little"), np.flatnonzero(is_changed)
    changes = np.empty(len(bits) + len(numbers) * rows.shape[1], np.uint8)
    changes[: len(bits)] = bits
    np.take(rows, numbers, axis=0, out=changes[len(bits) :].reshape(len(numbers), rows.shape[1]), mode="clip")
    return changes


def changed_part(changes: Array, row_count: int) -> Array:
    """Gives the bytes of the changed rows alone."""
    return changes[-(-row_count // 8) :]


def apply(changes: Array, piece: Slice, part: Slice, out: Array) -> None:
    """Writes the changed rows of a piece over `out`, which holds a part of its base."""
    count, *others = piece.shape
    data = changed_part(changes, count)
    numbers = np.flatnonzero(np.unpackbits(changes[: len(changes) - len(data)], bitorder="little")[:count].view(bool))
    if not len(data) or len(data) != len(numbers) * (piece.size // count) * out.itemsize:
        raise DamagedError("its changed rows are not as many as it says")
    along, *across = part.index_in(piece)
    first, stop = np.searchsorted(numbers, [along.start, along.stop])
    out[numbers[first:stop] - along.start] = data.view(out.dtype).reshape(-1, *others)[(slice(first, stop), *across)]
