"""Saving and restoring from a script of the user's own, without Ray."""

import functools
import logging
import operator
from collections.abc import Mapping, Sequence
from types import TracebackType
from typing import Any, Literal, Self, SupportsFloat

import keras
from pydantic import ValidationError

from shardpoint.errors import ShardpointError, UsageError
from shardpoint.format.manifest import Progress
from shardpoint.format.records import Best, storable
from shardpoint.group.rank import rank_of, spanning_strategy
from shardpoint.group.team import Team
from shardpoint.objects import collector
from shardpoint.objects.directions import mode_of
from shardpoint.objects.walk import ObjectGraph, walk
from shardpoint.plan.changes import RowChanges
from shardpoint.plan.rules import Rules
from shardpoint.restoring.fallback import Restorer
from shardpoint.restoring.restore import Restore
from shardpoint.restoring.status import RestoreStatus
from shardpoint.restoring.together import resume_together
from shardpoint.runs.locations import locate
from shardpoint.runs.log import require_visible
from shardpoint.runs.retention import Retention
from shardpoint.runs.writer import Writer
from shardpoint.saving import exiting
from shardpoint.saving.capture import Plan, check_savable
from shardpoint.saving.saver import Saver
from shardpoint.saving.sequence import Assembler
from shardpoint.saving.snapshot import PrivateBuffer
from shardpoint.saving.together import save_together
from shardpoint.stores.store import Options, open_store
from shardpoint.stores.urls import Url

logger = logging.getLogger("shardpoint")


def restore(
    root: object,
    location: Url,
    *,
    partial: bool = False,
    include: str | Sequence[str] = (),
    rename: Mapping[str, str] | None = None,
    grow: bool = False,
    storage_options: Options = None,
) -> RestoreStatus:
    """Restores objects from any checkpoint, ours or TensorFlow's, and writes nothing.

    Args:
        root: A model, a tf.train.Checkpoint or another trackable object, or a dict of them.
        location: A run, RUN@STEP, RUN@best, a TensorFlow checkpoint, a SavedModel or safetensors.
        partial: Whether variables may be left without a stored value.
        include: The paths to take, after renaming. A * stands within one part, and a leading ! leaves a path out.
        rename: From stored paths to the program's.
        grow: Whether tables may have more rows than the stored ones, and vocabularies other tokens. Each row then
            follows its token, and new rows keep their values.
        storage_options: For fsspec.

    Returns:
        A status that tells what was restored.
    """
    patterns = (include,) if isinstance(include, str) else tuple(include or ())
    rules = Rules(partial, patterns, dict(rename or {}), grow=grow)
    with collector.paused():
        live = walk(root)
        rank = rank_of(live)
        loaded = Restore(root, live, locate(location, storage_options).reader, rank, rules)
        loaded.load()
    return RestoreStatus(root, loaded)


class Checkpointer:
    """Saves and restores in a script of your own, with any number of devices and without Ray.

    Under a MultiWorkerMirroredStrategy, every worker makes the same calls with the same URL. They share the writing.

    Its first `restore` or `save` makes it the run's only writer. Leaving a `with` block waits for the last save, and so
    does a normal exit. A `keep_` argument that is left out has the value that the run last had, and False turns it off.

    Args:
        url: The run's folder, on a disk or in a bucket.
        keep_last: How many of the newest checkpoints stay. A new run keeps 3.
        keep_every: Also keeps the first checkpoint at or after each multiple of so many steps.
        keep_best: Also keeps the best: a metric's name, or {"metric": name, "mode": "min" or "max", "count": n}.
            The mode may be left out for a loss, and for the usual name of one of Keras's metrics.
        fencing: False for a store that cannot create a file only if it is absent. Two writers can then lose data.
        storage_options: For fsspec.
        replica_check: "error", "warn" or "off": what a save does when replicas that must agree differ.
        changed_rows: Whether a large table is stored as a base, which saves reuse, and the rows that differ from it.
            Stock TensorFlow reads such a table only after `shardpoint copy`.
    """

    def __init__(
        self,
        url: Url,
        *,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: str | Mapping[str, Any] | Literal[False] | None = None,
        fencing: bool = True,
        storage_options: Options = None,
        replica_check: Literal["error", "warn", "off"] = "error",
        changed_rows: bool = False,
    ) -> None:
        best = best_rule(keep_best, None)
        for name, switch in {"fencing": fencing, "changed_rows": changed_rows}.items():
            if not isinstance(switch, bool):
                raise UsageError(f"{name} is True or False, not {switch!r}")
        self._row_changes = RowChanges.IN_CHECKPOINTS if changed_rows else RowChanges.NOWHERE
        if replica_check not in ("error", "warn", "off"):
            raise UsageError(f'replica_check is "error", "warn" or "off", not {replica_check!r}')
        self._compares, self._assembler = replica_check != "off", Assembler(replica_check)
        every = None if keep_every is None or keep_every is False else _whole("keep_every", keep_every, least=1)
        last = Retention.last if keep_last is None else _whole("keep_last", keep_last, least=1)
        given = {"last": keep_last, "every": keep_every, "best": keep_best}
        retention = Retention(last, every, best, left_out=frozenset(name for name in given if given[name] is None))
        self._writer = Writer(open_store(url, storage_options), retention, fencing)
        self._saver = Saver([PrivateBuffer()], self._row_changes)
        self._unsettled: Restore | None = None
        self._may_save = False
        self._team = self._saving_team = Team()

    def restore(self, root: object, step: int | None = None, *, partial: bool = False) -> RestoreStatus:
        """Restores the newest good checkpoint, if there is one.

        Args:
            root: A model, a tf.train.Checkpoint or another trackable object, or a dict of them.
            step: Rolls the run back to this checkpoint instead.
            partial: Whether variables may be left without a stored value.

        Returns:
            A status, whose `step` is None for a new run.
        """
        step = None if step is None else _whole("step", step, least=0)
        self.wait()
        self._saver.start_from(None)
        with collector.paused():
            restorer = Restorer(root, Rules(partial), self._writer)
            check_savable(restorer.live, restorer.rank)
            self._may_save = False  # a restore that fails midway leaves variables that must not be saved
            resume_together(self._join(restorer.live), self._writer, restorer, step)
            self._require_shared_store()
            self._team.each(restorer.require_no_remains)
        self._unsettled, self._may_save = restorer.restore, True
        self._saver.start_from(restorer.restore.reader.catalog if restorer.restore else None)
        return RestoreStatus(root, restorer.restore)

    def save(self, step: int, root: object, metrics: Mapping[str, SupportsFloat] | None = None) -> None:
        """Returns once the values are fixed, and saves them in the background.

        It first waits for the save before, and raises if that failed. Without a `restore` first, it refuses a run that
        has checkpoints.

        Args:
            step: The number of the checkpoint.
            root: What to save, as for `restore`.
            metrics: Numbers by name, which `keep_best` goes by.
        """
        self._save(Progress(step=_whole("step", step, least=0)), root, metrics)

    def _save(self, progress: Progress, root: object, metrics: Mapping[str, SupportsFloat] | None) -> None:
        try:
            numbers = storable({str(name): float(value) for name, value in (metrics or {}).items()})
        except (TypeError, ValueError) as error:
            raise UsageError(f"each metric must be one number: {error}") from error
        self.wait()
        with collector.paused():
            plan = self._plan(root)
        if not self._may_save:
            self._team.first(self._claim_empty_run)
            self._require_shared_store()
            self._may_save = True

        self._saver.save(
            functools.partial(plan.capture, compare=self._compares),
            progress,
            functools.partial(
                save_together, self._saving_team, self._writer, metrics=numbers, assembler=self._assembler
            ),
            self._saving_team.fail,
        )
        exiting.wait_at_exit(self._saver)

    def wait(self) -> None:
        """Returns when the last save is committed, or raises what it failed with."""
        exiting.wait_now(self._saver)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            self.wait()
        except ShardpointError as failure:
            if error is None:
                raise
            logger.error("the last save failed too: %s", failure)
        finally:
            self._saver = Saver([PrivateBuffer()], self._row_changes)  # frees the buffer

    def _plan(self, root: object) -> Plan:
        live = self._unsettled.settle(root, complete=False) if self._unsettled else walk(root)
        self._unsettled = None
        plan = Plan(live, rank_of(live))
        if (self._team if self._may_save else self._join(live)).workers != plan.rank.layout.workers:
            raise UsageError(
                "only some of the objects that this Checkpointer was given are of a strategy with several workers. "
                "Call restore and save inside that strategy's scope"
            )
        return plan

    def _join(self, live: ObjectGraph) -> Team:
        if self._team.workers == 1 and (strategy := spanning_strategy(live)):
            team = Team(strategy)
            if len(urls := set(team.meet(self._writer.store.url))) > 1:
                raise UsageError(f"every worker must give the same URL, as they share the writing: {sorted(urls)[:3]}")
            self._team, self._saving_team = team, team.for_background()
        return self._team

    def _require_shared_store(self) -> None:
        claim = self._team.first(lambda: self._writer.record.number)
        self._team.each(lambda: require_visible(self._writer.store, claim) if self._team.rank else None)

    def _claim_empty_run(self) -> None:
        """Looks first, so that a refusal replaces no writer; and again, as one may have committed in between."""
        writer = self._writer
        is_empty = not writer.look().lineage()
        if is_empty:
            writer.claim()
        if not is_empty or writer.record.checkpoints:
            raise UsageError(f"{writer.store.url} already has checkpoints. Call restore first, or save to another URL")


def save_at(checkpointer: Checkpointer, progress: Progress, root: object, metrics: Mapping[str, float]) -> None:
    """Is for Shardpoint's own use, and so no method."""
    checkpointer._save(progress, root, metrics)


def best_rule(keep_best: object, model: keras.Model | None) -> Best | None:
    rule: Any = {"metric": keep_best} if isinstance(keep_best, str) else keep_best
    try:
        best = Best(**rule) if rule else None
    except (TypeError, ValidationError):
        raise UsageError(
            "keep_best is a metric's name, or {'metric': name, 'mode': 'min' or 'max', 'count': n}"
        ) from None
    if best and "mode" not in rule:
        return best.model_copy(update={"mode": mode_of(best.metric, model, "the 'mode' of keep_best")})
    return best


def _whole(name: str, value: Any, least: int) -> int:
    try:
        number = operator.index(value.numpy() if hasattr(value, "numpy") else value)
    except TypeError:
        number = least - 1
    if not least <= number < 1 << 63:
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return number
