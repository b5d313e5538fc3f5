"""The header of a safetensors file, as the index of a checkpoint that goes by names and has no checksums."""

import math
from collections.abc import Sequence
from typing import Annotated, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, TypeAdapter

from shardpoint.errors import DamagedError, VersionError
from shardpoint.format.dtypes import DTYPES
from shardpoint.format.index import MAX_RANK, NO_CHECKSUM, Piece, Tensor
from shardpoint.format.sealed import as_damage
from shardpoint.format.slices import Slice

SUFFIX = ".safetensors"
INDEX_SUFFIX = f"{SUFFIX}.index.json"
LENGTH_BYTES = 8  # at the start of a file, which give the length of its header
MAX_HEADER_BYTES = 100_000_000
PATHS = "shardpoint.paths"  # in the metadata of an export: a JSON object from each name to its path in the checkpoint
VOCABULARIES = "shardpoint.vocabularies"  # there too: by the path of each, the number of its tokens and their checksum

_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3": "float8_e4m3fn",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"{short}{bits}": f"{name}{bits}" for short, name in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)},
}


class Safetensors(NamedTuple):
    files: Sequence[str]  # their names, within one folder
    paths: dict[str, str]  # by name, where Shardpoint wrote them
    vocabularies: dict[str, tuple[int, int]]


class _Entry(BaseModel):
    dtype: str
    shape: Annotated[tuple[NonNegativeInt, ...], Field(max_length=MAX_RANK)]
    data_offsets: tuple[NonNegativeInt, NonNegativeInt]


class _Header(BaseModel):
    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, _Entry]
    metadata: dict[str, str] | None = Field(None, alias="__metadata__")


class _WeightMap(BaseModel):
    weight_map: dict[str, Annotated[str, Field(pattern=r"^[^/\\]+\.safetensors$")]]


def read_weight_map(data: bytes) -> dict[str, str]:
    """Gives the file of each name. That lies beside the index."""
    with as_damage():
        return _WeightMap.model_validate_json(data).weight_map


def read_header(data: bytes, file: int) -> tuple[dict[str, Tensor], dict[str, str], dict[str, tuple[int, int]]]:
    """Gives the tensors, and the paths and vocabularies that an export has noted."""
    with as_damage():
        header = _Header.model_validate_json(data)
        notes = header.metadata or {}
        paths = TypeAdapter(dict[str, str]).validate_json(notes.get(PATHS, "{}"))
        vocabularies = TypeAdapter(dict[str, tuple[int, int]]).validate_json(notes.get(VOCABULARIES, "{}"))
    tensors = {}
    for name, entry in header.__pydantic_extra__.items():
        if entry.dtype not in _DTYPES:
            raise VersionError(f"{name} has the dtype {entry.dtype}, which this release does not know")
        dtype, (start, end) = _DTYPES[entry.dtype], entry.data_offsets
        if end - start != math.prod(entry.shape) * DTYPES[dtype].itemsize:
            raise DamagedError(f"the bytes of {name} contradict its shape and dtype")
        piece = Piece(Slice.whole(entry.shape), file, LENGTH_BYTES + len(data) + start, end - start, NO_CHECKSUM)
        tensors[name] = Tensor(dtype, entry.shape, (piece,))
    return tensors, paths, vocabularies
