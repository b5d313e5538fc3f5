"""Copying one checkpoint into a new run."""

from collections.abc import Callable

import numpy as np

from shardpoint.errors import DamagedError, UsageError
from shardpoint.format.dtypes import ENCODED
from shardpoint.format.index import Index, Piece
from shardpoint.format.manifest import BLOCK_BYTES, Catalog, Layout, Manifest, Progress, list_files
from shardpoint.format.records import CheckpointEntry
from shardpoint.plan.reads import Read, plan_reads
from shardpoint.plan.reports import running_checksums
from shardpoint.plan.writes import FILE_BYTES, MAX_FILES
from shardpoint.runs.commit import publish
from shardpoint.runs.reader import CheckpointReader, open_folder
from shardpoint.runs.writer import Writer


def copy_checkpoint(
    source: CheckpointReader, writer: Writer, step: int, advance: Callable[[int], None]
) -> CheckpointEntry:
    """Verifies each piece as it reads it, and all again where it has written them, before it commits.

    Pieces are packed into new files, so memory holds one file, or one piece that is larger, however the source lay.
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
            blocks = (
                b""
                if source.tensors[key].dtype in ENCODED
                else running_checksums(data[offset : offset + piece.size])[1]
            )
            moved[key].append(piece._replace(file=number, offset=offset, blocks=blocks))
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
    offset = 0
    for key, piece in file:
        target = data[offset : offset + piece.size]
        if source.tensors[key].dtype in ENCODED:  # their checksum is of another form, which the second pass checks
            reads.append(Read(key, piece.file, piece.offset, piece.size, 0, (), 0, target))
        else:
            reads += plan_reads(key, piece, source.block_bytes, 0, target)
        offset += piece.size
    source.run(reads)
    return data
