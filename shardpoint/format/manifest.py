"""The manifest: what a checkpoint holds beyond a TensorFlow bundle, and the block checksums that join the two."""

import base64
import functools
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from shardpoint.errors import DamagedError
from shardpoint.format.changed_rows import from_stored
from shardpoint.format.dtypes import ENCODED
from shardpoint.format.index import Index, Piece, Tensor, data_name
from shardpoint.format.names import unique
from shardpoint.format.safetensors import Safetensors
from shardpoint.format.sealed import Stored

PREFIX = "state"
INDEX = f"{PREFIX}.index"
MANIFEST = "manifest.json"
MAX_BYTES = 256 << 20
BLOCK_BYTES = 1 << 20
Metrics = dict[str, float | None]  # None stands for NaN and infinity, which JSON lacks
Mode = Literal["min", "max"]


class Layout(Stored):
    workers: PositiveInt
    devices: PositiveInt  # replicas in each worker

    @property
    def replicas(self) -> int:
        return self.workers * self.devices


class FitProgress(Stored):
    epoch: NonNegativeInt = 0  # the next to end
    step: NonNegativeInt = 0  # within it
    epochs: NonNegativeInt | None = None  # as the call was given
    is_stopped: bool = False  # by a callback
    passes: NonNegativeInt = 0  # begun over its examples
    validations: NonNegativeInt = 0
    # Of a call that has ended, and absent where an old checkpoint holds its weights as they were at the save.
    run_step: NonNegativeInt | None = None
    run_epoch: NonNegativeInt = 0
    rates: dict[str, float] = {}  # as in Progress
    data: int | None = None  # a checksum of the `examples`, `files` and `prints` of its Progress


class Earlier(Stored):
    """Describes an epoch that began with fewer examples, and ends on those."""

    epoch: NonNegativeInt
    examples: PositiveInt


class Progress(Stored):
    step: NonNegativeInt
    position: NonNegativeInt = 0  # examples consumed; or where there are `passes`, the batches of the current one
    passes: NonNegativeInt | None = None  # finished, over a source of batches
    order: str | None = None  # what `position` counts in, unless that is the shuffle of single examples
    last_batch: list[int] = []  # a fingerprint of each of its parts
    files: str | None = None  # of the examples: a line for each, with its version and its URL
    examples: PositiveInt | None = None
    earlier: Earlier | None = None
    prints: list[int] = []  # a fingerprint of each part of the data. Its lowest bit says whether the rows differ
    batch_size: PositiveInt | None = None
    seed: int | None = None
    stopped_before: NonNegativeInt | None = None  # the `steps` that run.stop() cut short
    params: dict[str, Any] = {}  # of an old manifest, until it is migrated
    batches: NonNegativeInt = 0  # beyond `step`, where that counts the epochs of a plain model.fit
    is_ending: bool = False  # the model is as run.fit left it, and the run's own state has what the last step did
    param_digests: dict[str, str] = {}
    rates: dict[str, float] | None = None  # by optimizer: the learning rate that the program began with
    best_mode: Mode | None = None  # of keep.best, where it was taken from a Keras metric
    fit: FitProgress | None = None
    ended_fits: list[FitProgress] = []
    skips: list[PositiveInt] = []  # a step for each batch that is left out before it, as it led to NaN

    @property
    def epochs_done(self) -> int:
        """Gives the number of finished passes over the data."""
        return self.position // self.examples if self.examples else self.passes or 0


def digests(params: Mapping[str, object]) -> dict[str, str]:
    """Gives 16 bits of each value. That shows a change, and is too little to confirm a guess at a secret."""
    texts = {name: json.dumps([name, value], sort_keys=True) for name, value in params.items()}
    return {name: hashlib.sha256(text.encode()).hexdigest()[:4] for name, text in texts.items()}


class Extension(Stored):
    """Holds what TensorFlow's object graph leaves out. New nodes are numbered on from its last."""

    edges: list[tuple[NonNegativeInt, str, NonNegativeInt]] = []
    values: list[tuple[NonNegativeInt, str, str]] = []


class DataFile(Stored):
    name: Annotated[str, Field(pattern=r"^state\.data-\d{5,9}-of-\d{5,9}$")]
    size: NonNegativeInt
    blocks: dict[int, str] = {}  # by the offset of a piece: its running checksums, in base64
    sha256: str | None = None  # of a file that a later save may reuse


class Manifest(Stored):
    FORMAT = 2

    progress: Progress
    layout: Layout
    metrics: Metrics = {}
    index_crc32c: NonNegativeInt = 0
    block_bytes: Annotated[int, Field(ge=1 << 12, le=4 << 20)]
    files: list[DataFile]
    graph: Extension = Extension()
    names: dict[str, str] = {}  # by key: what to show people
    details: dict[str, str] | None = None  # by key: what its name ends with in brackets, such as a weight's Keras path
    sharded: list[str] = []
    non_finite: str | None = None  # the first weight that holds NaN or infinity
    foreign: bool = False  # a copy of a checkpoint that TensorFlow wrote
    changed_rows: list[str] = []  # the keys that are stored as a base and its changed rows

    @property
    def version(self) -> int:
        return 2 if self.changed_rows else 1


@dataclass(frozen=True)
class Catalog:
    """Holds all that is known of a checkpoint without its data files. TensorFlow's own have no manifest."""

    index: Index
    manifest: Manifest | None
    safetensors: Safetensors | None = None  # where that is its format. It then holds only weights

    def name(self, key: str) -> str:
        return self.names.get(key, key)

    def detail(self, key: str) -> str:
        return (self.manifest.details or {}).get(key, "") if self.manifest else ""

    @functools.cached_property
    def names(self) -> dict[str, str]:
        """Gives what to show people for each key, and no name twice."""
        return unique(self.manifest.names) if self.manifest else {}


def list_files(index: Index, sizes: list[int], digests: Mapping[int, str] = {}) -> list[DataFile]:
    blocks: list[dict[int, str]] = [{} for _ in sizes]
    for tensor in index.tensors.values():
        for piece in tensor.stored:
            if piece.blocks:
                blocks[piece.file][piece.offset] = base64.b64encode(piece.blocks).decode()
    names = [data_name(PREFIX, file, index.file_count) for file in range(len(sizes))]
    return [
        DataFile(name=names[file], size=size, blocks=blocks[file], sha256=digests.get(file))
        for file, size in enumerate(sizes)
    ]


def join(index: Index, manifest: Manifest) -> Catalog:
    """Checks the two against each other, and gives each piece its block checksums."""
    files = dict(enumerate(manifest.files))
    if any(file.name != data_name(PREFIX, number, index.file_count) for number, file in files.items()):
        raise DamagedError("it lists other data files than the index does")

    def checked(key: str, dtype: str, piece: Piece) -> Piece:
        file = files.get(piece.file)
        if file is None or piece.offset + piece.size > file.size:
            raise DamagedError(f"{key} lies outside the data files that it lists")
        if dtype in ENCODED or piece.size <= manifest.block_bytes:
            return piece
        try:
            blocks = base64.b64decode(file.blocks.get(piece.offset, ""))
        except ValueError:
            blocks = b""
        if len(blocks) != 4 * ((piece.size - 1) // manifest.block_bytes):
            raise DamagedError(f"the block checksums of {key} do not fit its size")
        return piece._replace(blocks=blocks)

    tensors = {
        key: Tensor(dtype, shape, tuple([checked(key, dtype, piece) for piece in pieces]))
        for key, (dtype, shape, pieces) in index.tensors.items()
    }
    return Catalog(from_stored(Index(index.file_count, tensors), manifest.changed_rows), manifest)
