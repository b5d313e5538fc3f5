"""The coordinator's one loop: it hands each event to the machine, and each command to what carries it out."""

import queue
import time
from typing import assert_never

from shardpoint.protocol.config import Config
from shardpoint.protocol.messages import WriteFiles
from shardpoint.runs.log import View
from shardpoint.runs.writer import Writer
from shardpoint.stores.threads import in_background
from shardpoint_orchestrator.control.heartbeats import Stacks
from shardpoint_orchestrator.machine import commands as c
from shardpoint_orchestrator.machine.events import Event, Located, Tick
from shardpoint_orchestrator.machine.state import Inheritance, Policy, initial
from shardpoint_orchestrator.machine.step import step
from shardpoint_orchestrator.runtime.assignments import Assignments
from shardpoint_orchestrator.runtime.cluster import connection
from shardpoint_orchestrator.runtime.cluster.attempt import Attempt
from shardpoint_orchestrator.runtime.cluster.keeper_calls import KeeperCalls
from shardpoint_orchestrator.runtime.cluster.keepers import Keepers
from shardpoint_orchestrator.runtime.cluster.outputs import Outputs
from shardpoint_orchestrator.runtime.cluster.reservations import Reservations, Standbys
from shardpoint_orchestrator.runtime.heartbeat import Heartbeat
from shardpoint_orchestrator.runtime.observer import Observer
from shardpoint_orchestrator.runtime.storing import Assembler, StoreCalls
from shardpoint_orchestrator.runtime.threads import TaskQueue
from shardpoint_workers.environment import Forwarded
from shardpoint_workers.snapshots.keeper import Destination
from shardpoint_workers.worker import TRAINING

_TICK_SECONDS = 0.1
_TIDY_SECONDS = 30.0  # at the end, for old checkpoints to be removed
_RELEASE_SECONDS = 7.0  # and for the cluster to take its resources back


class Runtime:
    def __init__(
        self,
        events: queue.SimpleQueue[Event],
        config: Config,
        assignments: Assignments,
        writer: Writer,
        observer: Observer,
        heartbeat: Heartbeat,
        environment: Forwarded,
    ) -> None:
        self._events, self._heartbeat = events, heartbeat
        self._post = post = events.put
        self._config, self._observer, self._environment = config, observer, environment
        self._ray_tasks, self._store_tasks = TaskQueue(post), TaskQueue(post)
        preload = [] if config.workers.tpus else [TRAINING]  # the TPU library reads its variables when it is loaded
        preload += ["shardpoint.stores.s3", "s3fs"] if config.checkpoint.url.startswith("s3") else []
        assembler = Assembler(config)
        self._assignments = assignments
        keep_seconds = config.recovery.keep_snapshots.total_seconds() * config.recovery.takes_snapshots
        self._keepers = Keepers(writer, keep_seconds, self._ray_tasks, post)
        standbys = Standbys(environment, preload, assignments.program, assignments.role)
        self._reservations = Reservations(config.workers, standbys, self._keepers, self._ray_tasks, post)
        self._calls = KeeperCalls(self._keepers, assembler, self._ray_tasks, post)
        self._store = StoreCalls(writer, config, assembler, post)
        self._outputs = Outputs(self._keepers, self._ray_tasks, observer.logbook.add)
        self._attempt: Attempt | None = None
        heartbeat.look = lambda: self._attempt.stacks() if self._attempt else Stacks()

    def inheritance(self, view: View) -> Inheritance | None:
        return None if connection.is_private() or self._config.resume == "never" else self._keepers.find(view)

    def run(self, policy: Policy) -> c.Exit:
        self._ray_tasks.submit(self._reservations.open)
        state, tick_at = initial(policy, time.monotonic()), 0.0
        while True:
            try:
                event = self._events.get(timeout=wait) if (wait := tick_at - time.monotonic()) > 0 else Tick()
            except queue.Empty:
                event = Tick()
            if isinstance(event, Tick):
                tick_at = time.monotonic() + _TICK_SECONDS
                self._observer.tick()
                self._reservations.tick()
                self._outputs.tick()
            state, commands = step(state, event, time.monotonic())
            for command in commands:
                if isinstance(command, c.Exit):
                    self._ray_tasks.submit(self._outputs.close)
                    self._ray_tasks.submit(self._reservations.close)
                    self._ray_tasks.close(_RELEASE_SECONDS)
                    self._store_tasks.close(0 if command.store_is_away else _TIDY_SECONDS)
                    return command
                if isinstance(command, c.Emit):
                    self._observer.tell(command.notice)
                elif isinstance(command, c.TakeOver):
                    self._heartbeat.take_over()
                elif isinstance(command, c.Store):
                    self._store_tasks.submit(self._store.call, command.request)
                else:
                    self._ray_tasks.submit(self._on_cluster, command)

    def _on_cluster(self, command: c.ClusterCommand) -> None:
        """The machine has one attempt at a time, and ends it before it starts another."""
        attempt = self._attempt
        match command:
            case c.Place():
                self._reservations.place(command)
            case c.ReplaceKeeper(keeper):
                self._keepers.replace(keeper)
            case c.StartWorkers():
                self._attempt = Attempt(
                    command, self._reservations, self._assignments, self._outputs, self._ray_tasks, self._post
                )
                self._reservations.on_new_keeper = self._attempt.introduce_keeper
                self._attempt.start(attempt)
            case c.Send(_, sequence, message):
                assert attempt is not None
                attempt.send(sequence, message)
            case c.KillWorkers(_, spared):
                assert attempt is not None
                attempt.end(spared)
            case c.CheckRoutes():
                assert attempt is not None
                attempt.check_routes()
            case c.Locate(number):
                in_background(lambda: self._post(Located(number, self._heartbeat.look().verdict)))
            case c.ListSnapshots():
                self._calls.list(command, attempt.pids_on if attempt else lambda node: [])
            case c.OpenSnapshot(snapshot):
                self._calls.open(snapshot)
            case c.CopySnapshot():
                self._calls.copy(command)
            case c.ReleaseSnapshots():
                self._keepers.release(command)
            case c.Upload(attempt=None):
                store = self._config.checkpoint
                self._calls.upload(
                    command, Destination(store.url, store.storage_options, self._environment, self._store.claim)
                )
            case c.Upload():
                assert attempt is not None
                attempt.send_each(
                    command.sequence, [WriteFiles(p, self._store.claim) for p in command.save.save.targets]
                )
            case _:
                assert_never(command)
