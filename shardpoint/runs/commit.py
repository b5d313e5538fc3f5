"""The last step of every save: the small values, the index, the manifest, and the record."""

import logging
import time
from collections.abc import Callable

from crc32c import crc32c

from shardpoint.format.index import write_index
from shardpoint.format.manifest import INDEX, MANIFEST, Catalog, Metrics
from shardpoint.format.records import CheckpointEntry
from shardpoint.format.sealed import seal
from shardpoint.plan.reports import Assembly
from shardpoint.runs.writer import Writer
from shardpoint.stores.threads import in_parallel

logger = logging.getLogger("shardpoint")


def destinations(assembly: Assembly, folder: str, workers: int) -> list[dict[int, str]]:
    """For each worker, the path of each of its files that is needed."""
    assert assembly.catalog.manifest is not None
    paths: list[dict[int, str]] = [{} for _ in range(workers)]
    for (rank, own_number), file in zip(assembly.origins, assembly.catalog.manifest.files, strict=False):
        paths[rank][own_number] = f"{folder}/{file.name}"
    return paths


def commit(writer: Writer, folder: str, assembly: Assembly, metrics: Metrics, non_finite: list[str]) -> CheckpointEntry:
    """Once the workers' files are in place. `non_finite` has the keys of weights with NaN or infinity."""
    index, manifest = assembly.catalog.index, assembly.catalog.manifest
    assert manifest is not None
    first = assembly.catalog.name(non_finite[0]) if non_finite else None
    if first and all(entry.finite for entry in writer.record.lineage()[-1:]):
        step = manifest.progress.step
        logger.warning("%s holds NaN or infinity at step %d. The last finite checkpoint will be kept", first, step)
    catalog = Catalog(index, manifest.model_copy(update={"metrics": metrics, "non_finite": first}))
    return publish(writer, folder, catalog, {manifest.files[-1].name: assembly.last_file})


def publish(
    writer: Writer, folder: str, catalog: Catalog, remaining: dict[str, bytes], check: Callable[[], None] = lambda: None
) -> CheckpointEntry:
    """Writes the remaining data files, the index and the manifest, and commits unless `check` raises."""
    assert catalog.manifest is not None
    index = write_index(catalog.index)
    manifest = catalog.manifest.model_copy(update={"index_crc32c": crc32c(index)})
    files = {**remaining, INDEX: index, MANIFEST: seal(manifest)}
    in_parallel(lambda name: writer.store.write(f"{folder}/{name}", files[name]), list(files), len(files))
    check()
    entry = CheckpointEntry(
        folder=folder,
        time=int(time.time()),
        size=sum(file.size for file in manifest.files),
        workers=manifest.layout.workers,
        metrics=manifest.metrics,
        finite=manifest.non_finite is None,
    )
    writer.commit(entry)
    return entry
