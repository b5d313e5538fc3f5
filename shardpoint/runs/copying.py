"""Copying one checkpoint into a new run."""

import re
from collections.abc import Callable

import numpy as np

from shardpoint.errors import DamagedError, UsageError
from shardpoint.format.dtypes import DTYPES, ENCODED, Array
from shardpoint.format.graph import VARIABLE_VALUE
from shardpoint.format.index import Index, Piece
from shardpoint.format.manifest import BLOCK_BYTES, Catalog, Layout, Manifest, Progress, list_files
from shardpoint.format.records import CheckpointEntry
from shardpoint.plan.reads import Read, ReadItem
from shardpoint.plan.reports import running_checksums
from shardpoint.plan.writes import FILE_BYTES, MAX_FILES
from shardpoint.runs.commit import publish
from shardpoint.runs.reader import CheckpointReader, open_folder
from shardpoint.runs.writer import Writer

_ITERATIONS = ("_iterations", "iter")  # as Keras and its legacy optimizers call their counter


def step_of(source: CheckpointReader, prefix: str) -> int:
    """Goes by the counters that it holds. The 7 of `ckpt-7` may count saves or epochs, and so proves nothing."""
    if source.manifest:
        return source.manifest.progress.step
    counters = _counters(source)
    if len(set(counters.values())) == 1:
        return next(iter(counters.values()))
    if not counters and not re.search(r"-\d+$", prefix):
        return 0
    found = ", ".join(f"{path} is {value}" for path, value in counters.items()) or "it has no optimizer and no step"
    raise UsageError(f"{source.files.url} does not show how many steps it has trained: {found}. Give --step")


def _counters(source: CheckpointReader) -> dict[str, int]:
    """Gives each optimizer's count of updates, and each variable that is named for the step."""

    def whole(key: str | None) -> list[int]:
        tensor = source.tensors.get(key or "")
        return [int(source.read(key))] if key and tensor and tensor.shape == () and "int" in tensor.dtype else []

    graph = source.graph()
    if graph is None:
        return {key: value for key in source.tensors if key.endswith("global_step") for value in whole(key)}
    paths, found = graph.paths(), dict[str, int]()

    def counts(node: int, names: tuple[str, ...]) -> list[int]:
        children = (child for name, child in graph.nodes[node].children.items() if name in names)
        return [value for child in children for value in whole(graph.nodes[child].values.get(VARIABLE_VALUE))]

    optimizers = {node for node in paths if counts(node, _ITERATIONS)}
    inner = {node: graph.below([node]) & optimizers for node in optimizers}
    for node in sorted(optimizers.difference(*(within - {node} for node, within in inner.items()))):
        found[paths[node] or "the optimizer"] = max(value for one in inner[node] for value in counts(one, _ITERATIONS))
    return found | {name: value for name in ("step", "global_step") for value in counts(0, (name,))}


def copy_checkpoint(
    source: CheckpointReader, writer: Writer, step: int, advance: Callable[[int], None]
) -> CheckpointEntry:
    """Verifies each piece as it reads it, and all again where it has written them, before it commits.

    Pieces are packed into new files, so memory holds one file, or one piece that is larger, however the source lay.
    Changed rows are written into their base, so TensorFlow reads every copy.
    """
    if writer.look().lineage():
        raise UsageError(f"{writer.store.url} already has checkpoints. Copy to a new run")
    source.check_sizes(source.tensors)
    files = _pack(source)
    writer.claim()
    if writer.record.checkpoints:
        raise UsageError(f"{writer.store.url} already has checkpoints. Copy to a new run")
    folder = writer.begin(step)
    sizes = [sum(piece.size for _, piece in file) for file in files]
    names = [file.name for file in list_files(Index(len(files), {}), sizes)]
    moved: dict[str, list[Piece]] = {key: [] for key in source.tensors}
    for number, file in enumerate(files):
        data = _read(source, file, sizes[number])
        offset = 0
        for key, piece in file:
            is_encoded = source.tensors[key].dtype in ENCODED
            checksums = (piece.crc, b"") if is_encoded else running_checksums(data[offset : offset + piece.size])
            moved[key].append(Piece(piece.slice, number, offset, piece.size, *checksums))
            offset += piece.size
        writer.store.write(f"{folder}/{names[number]}", data)
        advance(len(data))
        del data
    index = Index(
        len(files), {key: source.tensors[key]._replace(pieces=tuple(pieces)) for key, pieces in moved.items()}
    )
    layout = {"block_bytes": BLOCK_BYTES, "files": list_files(index, sizes)}
    manifest = source.manifest.model_copy(update=layout) if source.manifest else _foreign_manifest(step, layout)

    def verify() -> None:
        if problems := open_folder(writer.store, folder).verify(advance):
            raise DamagedError(f"the copy was not committed: {problems[0]}")

    entry = publish(writer, folder, Catalog(index, manifest), {}, check=verify)
    writer.tidy()
    return entry


def _foreign_manifest(step: int, layout: dict[str, object]) -> Manifest:
    return Manifest.model_validate(
        {"progress": Progress(step=step), "layout": Layout(workers=1, devices=1), "foreign": True, **layout}
    )


def _pack(source: CheckpointReader) -> list[list[tuple[str, Piece]]]:
    pieces = sorted(
        ((key, p) for key, tensor in source.tensors.items() for p in tensor.pieces), key=lambda item: item[1][1:3]
    )
    limit = max(FILE_BYTES, sum(piece.size for _, piece in pieces) // MAX_FILES)
    files: list[list[tuple[str, Piece]]] = [[]]
    filled = 0
    for key, piece in pieces:
        if filled >= limit:
            files.append([])
            filled = 0
        files[-1].append((key, piece))
        filled += piece.size
    return files


def _read(source: CheckpointReader, file: list[tuple[str, Piece]], size: int) -> memoryview:
    data = np.empty(size, np.uint8).data
    reads: list[Read] = []
    numbers: list[tuple[ReadItem, Array]] = []
    offset = 0
    for key, piece in file:
        target = data[offset : offset + piece.size]
        if (
            dtype := source.tensors[key].dtype
        ) in ENCODED:  # their checksum is of another form, which the second pass checks
            reads.append(Read(key, piece.file, piece.offset, piece.size, 0, (), 0, target))
        else:
            out = np.frombuffer(target, np.uint8).view(DTYPES[dtype].numpy).reshape(piece.slice.shape)
            numbers.append((ReadItem(key, piece.slice), out))
        offset += piece.size
    source.run(reads)
    source.fill(numbers)
    return data
