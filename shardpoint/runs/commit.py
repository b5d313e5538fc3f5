"""The last step of every save: the small values, the index, the manifest, and the record."""

import logging
import time
from collections.abc import Callable, Mapping

from crc32c import crc32c

from shardpoint.format.changed_rows import keys_with_changes, to_stored
from shardpoint.format.index import write_index
from shardpoint.format.manifest import INDEX, MANIFEST, Catalog, Metrics
from shardpoint.format.records import CheckpointEntry
from shardpoint.format.sealed import seal
from shardpoint.plan.reports import Assembly, Sent
from shardpoint.plan.writes import Target
from shardpoint.runs.writer import Writer
from shardpoint.stores.threads import in_parallel

logger = logging.getLogger("shardpoint")


def destinations(
    assembly: Assembly, folder: str, workers: int, sources: Mapping[str, str] = {}
) -> list[dict[int, Target]]:
    """Gives each worker the target of each of its files that is needed. `sources` are by SHA-256."""
    assert assembly.catalog.manifest is not None
    targets: list[dict[int, Target]] = [{} for _ in range(workers)]
    for (rank, own_number), file in zip(assembly.origins, assembly.catalog.manifest.files, strict=False):
        targets[rank][own_number] = Target(f"{folder}/{file.name}", sources.get(file.sha256 or ""))
    return targets


def commit(writer: Writer, folder: str, assembly: Assembly, metrics: Metrics, sent: Sent) -> CheckpointEntry:
    index, manifest = assembly.catalog.index, assembly.catalog.manifest
    non_finite = [*assembly.non_finite, *sent.non_finite]
    assert manifest is not None
    first = assembly.catalog.name(non_finite[0]) if non_finite else None
    if first and all(entry.finite for entry in writer.record.lineage()[-1:]):
        step = manifest.progress.step
        logger.warning("%s holds NaN or infinity at step %d. The last finite checkpoint will be kept", first, step)
    writer.retention = writer.retention.directed(manifest.progress.best_mode)
    catalog = Catalog(index, manifest.model_copy(update={"metrics": metrics, "non_finite": first}))
    return publish(writer, folder, catalog, {manifest.files[-1].name: assembly.last_file}, sent.reused)


def publish(
    writer: Writer,
    folder: str,
    catalog: Catalog,
    remaining: dict[str, bytes],
    reused: int = 0,
    check: Callable[[], None] = lambda: None,
) -> CheckpointEntry:
    """Writes the remaining data files, the index and the manifest, and commits unless `check` raises."""
    assert catalog.manifest is not None
    index = write_index(to_stored(catalog.index))
    changes = {"index_crc32c": crc32c(index), "changed_rows": keys_with_changes(catalog.index)}
    manifest = catalog.manifest.model_copy(update=changes)
    files = {**remaining, INDEX: index, MANIFEST: seal(manifest)}
    in_parallel(lambda name: writer.store.write(f"{folder}/{name}", files[name]), list(files), len(files))
    check()
    entry = CheckpointEntry(
        folder=folder,
        time=int(time.time()),
        size=sum(file.size for file in manifest.files),
        reused=reused,
        workers=manifest.layout.workers,
        metrics=manifest.metrics,
        finite=manifest.non_finite is None,
        batches=manifest.progress.batches,
    )
    writer.commit(entry)
    return entry
