"""`shardpoint run`: the checks that need no cluster, then the coordinator with all that it uses."""

import contextlib
import logging
import os
import queue
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from pathlib import Path
from typing import TypeVar

from shardpoint.errors import ConfigKeyError, ReplacedError, ShardpointError, StorageError, UsageError, suggestion
from shardpoint.protocol.config import Config
from shardpoint.runs.identity import run_id
from shardpoint.runs.writer import Writer
from shardpoint.stores.store import open_store
from shardpoint.stores.threads import in_background
from shardpoint_orchestrator import output
from shardpoint_orchestrator.config.file import ConfigFile
from shardpoint_orchestrator.control.heartbeats import State
from shardpoint_orchestrator.machine.commands import Exit
from shardpoint_orchestrator.machine.events import Event, Request
from shardpoint_orchestrator.report.logbook import Logbook
from shardpoint_orchestrator.runtime import preflight
from shardpoint_orchestrator.runtime.cluster import connection
from shardpoint_orchestrator.runtime.display import Display, OnLog
from shardpoint_orchestrator.runtime.heartbeat import Heartbeat
from shardpoint_orchestrator.runtime.signals import InterruptedRunError, Signals
from shardpoint_workers.environment import Forwarded
from shardpoint_workers.sources import read_code

logger = logging.getLogger("shardpoint")

T = TypeVar("T")

_SLOW_SECONDS = 15
_HAS_FINISHED = "%s has finished, at step %d. To train on, raise steps"


def launch(file: ConfigFile, config: Config, on_log: OnLog = lambda step, metrics: None) -> None:
    began = time.time()
    output.print_in_background()
    signals = Signals()
    signals.install()
    os.environ.update(config.job.env_vars)
    for folder in (file.folder, Path.cwd()):
        preflight.refuse_shadowing(folder)
    code = read_code(file.folder)
    preflight.refuse_temporary(config)
    preflight.warn_of_variable(config)
    checkpoint = config.checkpoint
    writer = Writer(
        open_store(checkpoint.url, checkpoint.storage_options), checkpoint.keep.retention(), checkpoint.fencing
    )
    view = _in_time(writer.look, writer.store.url, config)
    lineage = view.lineage()
    preflight.refuse_resume(config, bool(lineage))
    finished = (view.record.finished or 0) if view.record and lineage and not view.damaged else 0
    is_done = bool(config.steps and finished >= config.steps)  # without steps, only the function knows
    if is_done and not _in_time(lambda: preflight.has_source(writer.store, lineage[-1]), writer.store.url, config):
        logger.info(_HAS_FINISHED, writer.store.url, lineage[-1].step)
        return
    config = preflight.with_best_of_run(config, view.record.best if view.record else None)
    warm = None if lineage else _in_time(lambda: preflight.warm_start(config), "init_from.url", config)
    identity = _in_time(lambda: run_id(writer.store), writer.store.url, config)
    events: queue.SimpleQueue[Event] = queue.SimpleQueue()
    heartbeat = Heartbeat(writer.store, config.steps, not view.number, events.put)
    logbook, end = Logbook(writer.store), None
    output.record_with(logbook.add)
    signals.before_leaving = lambda: heartbeat.close("stopped", patience=0.5)

    @contextlib.contextmanager
    def closing() -> Iterator[None]:
        """The log comes first, as whoever follows it stops when the heartbeat has ended."""

        def close(state: State, error: ShardpointError | None = None) -> None:
            output.record_with(None)
            patience = 1 if end and end.store_is_away else 5
            if error:
                logbook.add(f"error: {error}")
            cause = end.error if end and end.error else error
            logbook.close(patience, keeps=not heartbeat.leaves_no_trace(cause))
            heartbeat.close(state, cause, patience)

        try:
            yield
        except (InterruptedRunError, ShardpointError) as error:
            close("failed", error) if isinstance(error, ShardpointError) else close("stopped")
            raise
        close("finished")

    with contextlib.ExitStack() as stack, closing():  # It closes before Ray is left, which takes a while.
        stack.enter_context(connection.connected(config.workers))
        display = stack.enter_context(Display(config.steps))
        signals.install()
        # These import Ray, which had to wait for its environment.
        from shardpoint_orchestrator.runtime.assignments import Assignments, policy_of
        from shardpoint_orchestrator.runtime.loop import Runtime
        from shardpoint_orchestrator.runtime.observer import Observer

        forwarded = Forwarded.of(os.environ, config.job.env_vars)
        if forwarded.expires and not connection.is_private() and checkpoint.url.startswith("s3"):
            logger.warning("AWS_SESSION_TOKEN will expire, so only nodes with no credentials of their own get it")
        params = file.param_digests()
        observer = Observer(writer.store, display, heartbeat, logbook, events.put, on_log, config, params, began)
        assignments = Assignments(file, config, identity, lineage[-1].step if finished else None, code)
        runtime = Runtime(events, config, assignments, writer, observer, heartbeat, forwarded)
        signals.listener = lambda: events.put(Request())
        end = runtime.run(policy_of(config, bool(lineage), warm, runtime.inheritance(view)))
        observer.close(end)
        _conclude(end, file, config, writer, heartbeat.was_asked_to_leave)
        if is_done and writer.record.lineage()[-1:] == lineage[-1:]:
            logger.info(_HAS_FINISHED, writer.store.url, end.saved)
        else:
            logger.info("Finished at step %d. The checkpoints are in %s", end.saved, writer.store.url)


def _in_time(read: Callable[[], T], what: str, config: Config) -> T:
    """A call to a mounted disk has no deadline of its own."""
    result, limit = in_background(read), config.recovery.outage_timeout
    waited = 0
    while not wait([result], _SLOW_SECONDS).done:
        if waited >= limit.total_seconds():
            raise StorageError(f"{what} has not answered within recovery.outage_timeout ({limit})")
        waited += _SLOW_SECONDS
        logger.warning("%s has not answered for %d s", what, waited)
    return result.result()


def _conclude(end: Exit, file: ConfigFile, config: Config, writer: Writer, was_asked: bool) -> None:
    if end.outcome == "interrupted":
        saved = "Nothing new is saved" if end.saved is None else f"Step {end.saved} is saved"
        logger.info("Interrupted. %s; the same command resumes", saved)
        raise InterruptedRunError(was_asked)
    if isinstance(end.error, ConfigKeyError):
        raise UsageError(f"{file.origin(end.error.key)}: {end.error}")
    if end.error:
        if end.saved is not None and not isinstance(end.error, ReplacedError):
            logger.info("The newest checkpoint is of step %d", end.saved)
        raise end.error
    best, lineage = config.checkpoint.keep.best, writer.record.lineage()
    if best and not any(best.metric in entry.metrics for entry in lineage):
        hint = suggestion(best.metric, sorted({name for entry in lineage for name in entry.metrics}))
        logger.warning("no best checkpoint was kept, as %s was never logged in the loop. %s", best.metric, hint)
