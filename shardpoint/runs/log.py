"""Reading a run's log. Readers never write."""

import logging
from dataclasses import dataclass

from shardpoint.errors import DamagedError, MissingError, UsageError, VersionError
from shardpoint.format import records
from shardpoint.format.records import CheckpointEntry, Folder, PagedRecord, Record
from shardpoint.format.sealed import unseal
from shardpoint.runs.pages import read_pages
from shardpoint.stores.store import Store

logger = logging.getLogger("shardpoint")


def record_path(number: int) -> str:
    return f"log/{number:012d}.json"


@dataclass(frozen=True)
class View:
    number: int  # of the newest record; 0 in a new run
    record: Record | None  # the newest good one
    damaged: dict[int, str]  # the records after that, and what is wrong with each
    names: list[str]  # what lay in the run's folder just before

    def lineage(self) -> list[CheckpointEntry]:
        return self.record.lineage() if self.record else []

    def spared(self) -> list[int]:
        return sorted({*(self.record.spared if self.record else ()), *self.damaged})

    def last_writers(self) -> set[str]:
        """Gives the writer of the newest record, and those whose unsaved steps it took over."""
        return set(self.record.token.split("-")[:-1]) if self.record and not self.damaged else set()

    def warn(self) -> None:
        for problem in self.damaged.values():
            logger.warning("%s. Going by the record before it", problem)


def folders(names: list[str]) -> list[Folder]:
    return [folder for name in names if name.endswith("/") and (folder := Folder.parse(name[:-1]))]


def read_record(store: Store, number: int) -> Record:
    path = record_path(number)
    try:
        data = store.read(path, records.MAX_BYTES)
    except MissingError:
        raise DamagedError(f"the log record {store.url_of(path)} is missing") from None
    try:
        stored = unseal(data, PagedRecord)
        record = stored.whole(read_pages(store, stored.pages))
        if record.number != number:
            raise DamagedError(f"it calls itself record {record.number}")
    except DamagedError as error:
        raise DamagedError(f"the log record {store.url_of(path)} is damaged: {error}") from None
    except VersionError as error:
        raise VersionError(f"cannot read {store.url_of(path)}: {error}") from None
    return record


def read_log(store: Store) -> View:
    names = store.names()
    number = _newest_number(store, names)
    damaged: dict[int, str] = {}
    newest = max(folders(names), key=lambda folder: folder.record, default=None)
    # A folder is named for the record after one that exists, so a log that ends earlier has lost its end.
    for older in range(number, 0, -1) if newest is None or newest.record <= number + 1 else ():
        try:
            return View(number, read_record(store, older), damaged, names)
        except DamagedError as error:
            damaged[older] = str(error)
    if newest:
        problem = damaged.get(number, f"{record_path(newest.record - 1)} is missing")
        raise DamagedError(
            f"{store.url} has step folders but no log to say which are whole: {problem}. Bring log/ back, or check "
            f"one and start a new run from it: shardpoint copy {store.url_of(str(newest))} NEW_RUN"
        )
    return View(number, None, damaged, names)


def _newest_number(store: Store, names: list[str]) -> int:
    """Takes a few requests however long the log is, as a folder's name gives a record that exists."""
    if "log/" not in names:
        return 0
    known = max((folder.record - 1 for folder in folders(names)), default=0)
    if known and store.exists(record_path(known + 1)):
        known += 1
    elif not known or not store.exists(record_path(known)):  # no checkpoint yet, or a log that has lost records
        stems = [name.removesuffix(".json") for name in store.names("log")]
        return max((int(stem) for stem in stems if len(stem) == 12 and stem.isdecimal()), default=0)
    stride = 1
    while store.exists(record_path(known + stride)):
        known, stride = known + stride, stride * 2
    while stride > 1:
        stride //= 2
        if store.exists(record_path(known + stride)):
            known += stride
    return known


def require_visible(store: Store, number: int) -> None:
    """Files that a node wrote to a disk of its own would be committed, and be missing for everyone else."""
    if not store.exists(record_path(number)):
        raise UsageError(
            f"it cannot see what the coordinator wrote to {store.url}. Every node must reach the same store: use a "
            "bucket, or a disk that all of them mount"
        )


def refuse_foreign(store: Store, view: View) -> None:
    """A folder of TensorFlow's own checkpoints is never taken for a new run."""
    foreign = [name for name in view.names if name.endswith(".index") or name in ("checkpoint", "saved_model.pb")]
    if not view.number and foreign:
        raise UsageError(
            f"{store.url} holds TensorFlow's own files ({foreign[0]}), not a Shardpoint run. To start from them, give "
            f"the run another URL, and set init_from.url to {store.url} or call shardpoint.restore(root, {store.url!r})"
        )


def find_step(store: Store, record: Record | None, step: int) -> CheckpointEntry:
    """Gives the checkpoint of a step: among the head's ancestors first, else among those that were abandoned."""
    listed = [*record.abandoned(), *record.lineage()] if record else []
    if found := [entry for entry in listed if entry.step == step]:
        return ([entry for entry in found if not entry.batches] or found)[-1]
    steps = ", ".join(map(str, sorted({entry.step for entry in listed})[-20:])) or "none"
    raise UsageError(f"{store.url} has no checkpoint of step {step}. It has: {steps}")
