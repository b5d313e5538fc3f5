"""Giving a new checkpoint the files that an earlier one has already, without sending them again."""

import contextlib
import logging
from collections.abc import Collection

from crc32c import crc32c

from shardpoint.errors import DamagedError, MissingError, RemovedError, VersionError
from shardpoint.format.manifest import Progress
from shardpoint.format.records import CheckpointEntry
from shardpoint.runs.reader import read_manifest
from shardpoint.runs.writer import Writer
from shardpoint.stores.backend import Readable
from shardpoint.stores.store import Store, fill

logger = logging.getLogger("shardpoint")

_LOOK_BACK = 3  # checkpoints
_CHUNK_BYTES = 512 << 10  # checked while it is still in the processor's cache


def find_sources(writer: Writer, progress: Progress, digests: Collection[str]) -> dict[str, str]:
    """Gives, by SHA-256, the path of each stored file that the checkpoint of `progress` may reuse.

    Where a copy is a link, damage to one file is damage to all that are linked with it. A resume falls back to the
    checkpoint before the head, so the two must share none.
    """
    store, lineage = writer.store, writer.record.lineage()
    before = writer.retention.may_precede(lineage, (progress.step, progress.batches)) if store.backend.links else []
    candidates = [entry for entry in lineage if entry not in before][-_LOOK_BACK:]
    if not (digests and candidates):
        return {}
    taken = {
        store.inode(f"{entry.folder}/{name}")
        for entry in before
        for name in store.names(entry.folder)
        if name[-1] != "/"
    }
    found: dict[str, str] = {}
    for entry in reversed(candidates):
        for digest, path in _steady_files(store, entry):
            if digest in digests and digest not in found and not (before and store.inode(path) in {None, *taken}):
                found[digest] = path
        if len(found) == len(digests):
            break
    return found


def _steady_files(store: Store, entry: CheckpointEntry) -> list[tuple[str, str]]:
    with contextlib.suppress(DamagedError, RemovedError, VersionError):
        files = read_manifest(store, entry.folder).files
        return [(file.sha256, f"{entry.folder}/{file.name}") for file in files if file.sha256]
    return []


def reuse(store: Store, source: str, path: str, size: int, crc: int) -> bool:
    """Tells whether `path` is now a sound copy of `source`. If not, the caller must write it."""
    try:
        stored = store.backend.copy(source, path, size)
    except Exception as error:  # whatever it is, an upload either works or explains it
        logger.debug("%s is not reused: %s", store.url_of(source), error)
        return False
    with contextlib.suppress(DamagedError, MissingError):
        if stored == crc or (store.size(path) == size and _checksum(store, path, size) == crc):
            return True
    logger.warning("%s is damaged, so this save writes that file anew", store.url_of(source))
    return False


def _checksum(store: Store, path: str, size: int) -> int:
    def consume(stream: Readable) -> int:
        crc, chunk = 0, memoryview(bytearray(_CHUNK_BYTES))
        for start in range(0, size, _CHUNK_BYTES):
            fill(stream, chunk[: size - start])
            crc = crc32c(chunk[: size - start], crc)
        return crc

    return store.stream(path, 0, size, consume)
