"""The start of every writer: check, claim, restore, and fall back past damage."""

import logging
from collections.abc import Generator
from typing import Protocol, TypeVar

from shardpoint.errors import DamagedError, RemovedError, ShardpointError, StorageError
from shardpoint.format.records import CheckpointEntry
from shardpoint.runs.log import find_step
from shardpoint.runs.reader import CheckpointReader, open_folder
from shardpoint.runs.writer import Writer

logger = logging.getLogger("shardpoint")

T = TypeVar("T")


class Restorer(Protocol):
    def check(self, reader: CheckpointReader, folder: str) -> None:
        """Raises unless names, shapes and dtypes fit. Changes nothing."""

    def load(self) -> None:
        """Restores what was last checked."""


Order = tuple[CheckpointReader, str] | None  # a checkpoint and its folder to check, or None to load what was checked
Orders = Generator[Order, None, T]
Damaged = dict[str, tuple[CheckpointEntry, str]]  # by folder: the checkpoint, and what is wrong with it


def confirmed(
    failure: DamagedError | RemovedError, reader: CheckpointReader, finder: str, judge: str
) -> ShardpointError:
    """Damage is recorded for everyone, so the writer, who is the `judge`, does not take another node's word for it."""
    blamed = failure.file if isinstance(failure, DamagedError) else None
    named = [file for file in range(reader.catalog.index.file_count) if reader.files.name(file) == blamed]
    try:
        if problems := reader.verify(lambda size: None, named or None):
            return failure if isinstance(failure, DamagedError) else DamagedError(problems[0])
    except RemovedError as error:
        return error
    return StorageError(
        f"{finder} finds that {failure}, but {judge} reads it without fault, so nothing is marked as damaged. Check "
        "that node's mount or its access to the store"
    )


def resume(writer: Writer, restorer: Restorer, step: int | None = None) -> CheckpointEntry | None:
    """Restores the head, or the given step, which then becomes the head. None means that the run is new."""
    orders, failure = resume_orders(writer, {}, step), None
    while True:
        try:
            order = orders.throw(failure) if failure else next(orders)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        try:
            failure = None
            if order:
                restorer.check(*order)
            else:
                restorer.load()
        except (DamagedError, RemovedError) as error:
            failure = error


def resume_orders(writer: Writer, damaged: Damaged, step: int | None = None) -> Orders[CheckpointEntry | None]:
    """Does what `resume` does, for a caller that must not wait. The failure of an order is thrown back in.

    It adds what it rejects to `damaged`, so that a caller which begins again with another restorer can skip those.
    """
    store, known, checked = writer.store, set(damaged), None
    if not writer.has_claimed:
        checked = yield from _check_before_claiming(writer, step, damaged)
    writer.claim()
    candidates = writer.record.lineage()[::-1] if step is None else [find_step(store, writer.record, step)]
    changed = False
    for entry in candidates:
        try:
            if entry.folder in damaged:
                raise DamagedError(damaged[entry.folder][1])
            if entry.folder != checked:
                yield open_folder(store, entry.folder), entry.folder
            checked, changed = None, True
            yield None
        except DamagedError as error:
            checked, damaged[entry.folder] = None, (entry, str(error))
            if entry is not candidates[-1] and entry.folder not in known:
                logger.warning("the checkpoint of step %d is unusable: %s. Trying the one before", entry.step, error)
            continue
        if entry.record != writer.record.head:
            writer.move_head(entry, [bad for bad, _ in damaged.values()])
        return entry
    if candidates:
        raise _none_good(writer, damaged, changed)
    _refuse_spared(writer)
    return None


def _check_before_claiming(writer: Writer, step: int | None, damaged: Damaged) -> Orders[str | None]:
    """A start that cannot resume must not replace a writer that can. Gives the folder that passed."""
    while True:
        view = writer.look()
        candidates = view.lineage()[::-1] if step is None else [find_step(writer.store, view.record, step)]
        try:
            for entry in candidates:
                try:
                    yield open_folder(writer.store, entry.folder), entry.folder
                    return entry.folder
                except DamagedError as error:
                    damaged[entry.folder] = entry, str(error)
        except RemovedError:
            continue  # the writer that is about to be replaced has moved on
        if candidates:
            view.warn()
            raise _none_good(writer, damaged, changed=False)
        return None


def _refuse_spared(writer: Writer) -> None:
    """An empty list is no new run if a damaged record may have committed the first checkpoint."""
    for name in writer.store.names() if writer.record.spared else ():
        if any(name.endswith(f"-r{number}/") for number in writer.record.spared):
            raise DamagedError(
                f"the log record that may have committed {writer.store.url_of(name[:-1])} is damaged, and there is no "
                f"older checkpoint. To go on from it: shardpoint copy {writer.store.url_of(name[:-1])} NEW_RUN"
            )


def _none_good(writer: Writer, damaged: Damaged, changed: bool) -> DamagedError:
    problems = "".join(f"\n  step {entry.step}: {problem}" for entry, problem in damaged.values())
    variables = "Variables may have been overwritten on the way" if changed else "No variable was changed"
    return DamagedError(f"{writer.store.url} has no good checkpoint to restore:{problems}\n{variables}.")
