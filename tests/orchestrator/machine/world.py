"""A simulated cluster and store around the real machine, on a clock of its own.

State is a number: the step that it is from. What makes a checkpoint hold less is modelled too: a program's variables
may exist only once it has done a step, and a save before that is not `complete`.
"""

import heapq
import itertools
import random
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from shardpoint.errors import DamagedError, StorageError
from shardpoint.format.manifest import Progress
from shardpoint.format.records import CheckpointEntry
from shardpoint.plan.snapshots import cover
from shardpoint.protocol import messages as m
from shardpoint_orchestrator.machine import commands as c
from shardpoint_orchestrator.machine import events as e
from shardpoint_orchestrator.machine import step as machine
from shardpoint_orchestrator.machine.state import initial
from tests.orchestrator.machine.workers import Content, Worker

ENTRY = CheckpointEntry(folder="step-000000000-a1-r2", time=0, size=0, workers=1)


@dataclass(eq=False)
class Keeper:
    number: int
    reservation: int
    node: str
    parts: dict = field(default_factory=dict)  # by name: a Part, and its content
    is_warm: bool = False
    silent_until: float = 0.0


class Folder(NamedTuple):
    content: Content
    snapshot: object
    written: set
    size: float = 0


def restorable(content, workers=1):
    step, stopped_before, _ = content.moment
    progress = Progress.model_construct(step=step, stopped_before=stopped_before, skips=content.skips)
    return e.Restorable(progress, workers, "")


class World:
    def __init__(self, policy, program, head, seed, observer):
        self.policy, self.program, self.observer = policy, program, observer
        self.random, self.now, self.handled = random.Random(seed), 0.0, 0
        self._agenda, self._order, self._lines = [], itertools.count(), defaultdict(float)
        self.state, self.paused_until, self.exit = initial(policy, 0.0), 0.0, None

        self.keepers, self.workers, self.attempt = {}, [], 0
        self.spared, self.refuses = [], False  # the workers that outlast an attempt; whether the next regroup fails
        self.nodes, self.draining, self.place = [f"node {n}" for n in range(policy.most)], frozenset(), c.Place()
        self.next_number, self.coming = itertools.count().__next__, 0
        self.slow_until = 0.0  # messages take seconds
        self.cut, self.takeover_seconds = set(), 0.0  # two nodes that cannot reach each other
        self.lost_messages = 0  # so many of the next ones

        self.head, self.has_claimed, self.in_doubt, self.is_finished = head, False, None, False
        self.store_fails_until = self.store_frozen_until = 0.0
        self.blocked = {}  # by node: until when its writes block
        self._orders, self.size = None, 1000  # bytes that a worker uploads, at 5 MB a second
        self.refusal = None  # of the next commit
        self.orphans, self.command, self.era, self.is_next = {}, 0, 0, True  # see succession.py

        for node in self.nodes:
            self.start_keeper(self.next_number(), node)
        self._tick()

    # Time and messages.

    def after(self, seconds, action, *args):
        heapq.heappush(self._agenda, (self.now + seconds, next(self._order), action, args))

    def delay(self):
        return self.random.random() * (3.0 if self.now < self.slow_until else 0.02)

    def carry(self, line, action, *args, can_be_lost=True):
        """What travels on one line stays in order."""
        if can_be_lost and self.lost_messages:
            self.lost_messages -= 1
            return
        self._lines[line] = arrival = max(self._lines[line], self.now + self.delay())
        heapq.heappush(self._agenda, (arrival, next(self._order), action, args))

    def post(self, line, event, can_be_lost=True):
        self.carry(line, self._arrive, event, self.command, can_be_lost=can_be_lost)

    def advance(self):
        self.now, _, action, args = heapq.heappop(self._agenda)
        action(*args)

    def _tick(self):
        if self.now >= self.paused_until:
            self._handle(e.Tick(), self.command)
        for worker in (*self.workers, *self.spared):
            worker.beat()
        self.after(0.9, self._tick)

    def _arrive(self, event, command):
        if self.now < self.paused_until or self._lines["paused"] >= self.now > 0:
            self._lines["paused"] = arrival = max(self.paused_until, self._lines["paused"], self.now)
            heapq.heappush(self._agenda, (arrival, next(self._order), self._handle, (event, command)))
        else:
            self._handle(event, command)

    def _handle(self, event, command):
        if self.exit or command != self.command:
            return
        self.handled += 1
        self.state, commands = machine.step(self.state, event, self.now)
        self.observer.stepped(self, event, commands)
        for command in commands:
            getattr(self, f"do_{type(command).__name__}")(command)

    def do_Emit(self, command):
        self.observer.told(self, command.notice)

    def do_Exit(self, command):
        self.exit = command

    # Reservations.

    def start_keeper(self, reservation, node):
        command = self.command

        def come_up():
            self.coming -= 1
            if node in self.nodes and command == self.command:
                keeper = Keeper(self.next_number(), reservation, node, is_warm=True)
                self.keepers[keeper.number] = keeper
                for worker in self.workers:
                    worker.introduce(keeper)
            self.reservations_changed()

        self.coming += 1
        self.after(0.5, come_up)
        self.reservations_changed()

    def reservations_changed(self):
        ready = (e.Reservation(k.reservation, k.number, k.node, k.node, k.is_warm) for k in self.keepers.values())
        self.post("cluster", e.ReservationsChanged(tuple(ready), bool(self.coming)), can_be_lost=False)

    def add_node(self):
        self.nodes.append(f"node {self.next_number() + 100}")
        self.start_keeper(self.next_number(), self.nodes[-1])

    def remove_node(self, node):
        if node in self.nodes:
            self.nodes.remove(node)
            self.keepers = {number: keeper for number, keeper in self.keepers.items() if keeper.node != node}
            for orphan in [orphan for orphan in self.orphans.values() if orphan.node == node]:
                self.lose_orphan(orphan.number)
            for worker in (*self.workers, *self.spared):
                if worker.node == node:
                    worker.die()
            self.reservations_changed()

    def lose_orphan(self, number):
        if self.orphans.pop(number, None):
            self.post("cluster", e.OrphanLost(number), can_be_lost=False)

    def do_ReplaceKeeper(self, command):
        self.lose_orphan(command.keeper)
        if keeper := self.keepers.pop(command.keeper, None):
            self.start_keeper(keeper.reservation, keeper.node)

    def do_Place(self, command):
        self.place = command
        for keeper in self.keepers.values():
            if keeper.reservation in command.warm and not keeper.is_warm:
                self.after(0.5, self._warmed, keeper)

    def _warmed(self, keeper):
        keeper.is_warm = True
        self.reservations_changed()

    # Workers.

    def do_StartWorkers(self, command):
        assert not self.workers, "two attempts at once"
        self.attempt, covers = command.attempt, cover([one.node for one in command.reservations])
        spared, self.spared = {worker.reservation: worker for worker in self.spared}, []
        assert spared.keys() == {command.reservations[rank].number for rank in command.survivors}
        assert sorted(set(command.seats)) == list(command.seats), "the ranks are not in the order of the seats"
        for rank, one in enumerate(command.reservations):
            before = spared.get(one.number)
            self.workers.append(worker := Worker(self, command, rank, covers, before))
            worker.seat, worker.refuses = command.seats[rank], self.refuses
            if before:
                assert before.has_halted, "a worker was given an attempt while it was still in the last"
                assert before.standing.fits(rank, len(covers)) and before.seat == worker.seat, "a survivor has moved"
        self.refuses &= not spared
        for worker in self.workers:
            worker.start()

    def do_KillWorkers(self, command):
        assert command.attempt == self.attempt
        alive, self.workers = [*self.workers, *self.spared], []
        self.spared = [worker for worker in alive if worker.rank in command.spared]
        for worker in alive:
            worker.is_alive &= worker in self.spared

    def do_Send(self, command):
        assert command.attempt == self.attempt
        for worker in self.workers:
            self.carry((self.attempt, worker.rank, "in"), worker.deliver, command.sequence, command.message)

    def do_Locate(self, command):
        self.post("stacks", e.Located(command.number, "Every worker is somewhere"))

    def do_CheckRoutes(self, command):
        nodes = [worker.node for worker in self.workers]
        faults = tuple({b: "timed out" for b, other in enumerate(nodes) if {a, other} == self.cut} for a in nodes)
        frozen = {worker.rank: m.NO_ANSWER for worker in self.workers if self.now < worker.frozen_until}
        faults = tuple(own | frozen for own in faults)
        self.post("routes", e.RoutesChecked(command.attempt, faults, tuple(f"{node}:20000" for node in nodes)))

    def do_TakeOver(self, command):
        self.after(self.takeover_seconds, self.post, "takeover", e.TookOver(self.head is not None), False)

    # Keepers.

    @property
    def holders(self):
        return {**self.keepers, **self.orphans}

    def ask_keeper(self, number, answer):
        command = self.command

        def arrive():
            if (keeper := self.holders.get(number)) and command == self.command:
                if self.now < keeper.silent_until:
                    self.after(keeper.silent_until - self.now, arrive)
                else:
                    answer(keeper)

        self.carry(("keeper", number), arrive)

    def do_ListSnapshots(self, command):
        assert all(worker.has_halted for worker in self.spared), "the keepers were asked while a survivor could write"

        def answer(keeper):
            parts = tuple(part for part, _ in keeper.parts.values())
            self.post(("keeper", keeper.number, "out"), e.SnapshotsFound(command.number, keeper.number, parts))

        for number in sorted(command.keepers):
            self.ask_keeper(number, answer)

    def content_of(self, held):
        keeper = self.holders.get(held.keeper)
        part, content = keeper.parts.get(held.part.name, (0, 0)) if keeper else (0, 0)
        return content if part == held.part else None

    def content_of_all(self, snapshot):
        contents = {self.content_of(held) for held in (*snapshot.descriptions, *snapshot.data)}
        assert len(contents - {None}) <= 1, "a snapshot joins different states"
        return None if None in contents else contents.pop()

    def do_OpenSnapshot(self, command):
        snapshot, result = command.snapshot, DamagedError("a keeper is gone")
        if content := self.content_of_all(snapshot):
            result = e.Opened(restorable(content), ("snapshot", snapshot), Folder(content, snapshot, set()))
        self.post("open", e.SnapshotOpened(snapshot, result))

    def do_CopySnapshot(self, command):
        def answer(keeper):
            if content := self.content_of(command.held):
                keeper.parts[command.held.part.name] = command.held.part, content

        self.ask_keeper(command.to, answer)

    def do_ReleaseSnapshots(self, command):
        inheritance = self.policy.inheritance
        if inheritance and all(snapshot.attempt > inheritance.attempt for snapshot in command.except_for):
            for number in list(self.orphans):
                self.lose_orphan(number)
        for keeper in self.holders.values():
            for name, (part, _) in list(keeper.parts.items()):
                if part.snapshot.attempt < command.before_attempt and part.snapshot not in command.except_for:
                    del keeper.parts[name]

    # The store.

    def write(self, node, done):
        """Calls `done` with an error or None, once the store or the node's mount lets it."""
        until = max(self.store_frozen_until, self.blocked.get(node, 0))
        if self.now < until:
            self.after(until - self.now, self.write, node, done)
        else:
            self.after(self.delay(), done, StorageError("it is away") if self.now < self.store_fails_until else None)

    def do_Upload(self, command):
        folder = command.save
        if command.attempt is not None:
            self.do_Send(c.Send(command.attempt, command.sequence, m.WriteFiles(folder, 0)))
            return

        def answer(keeper):
            ranks = [rank for rank, held in enumerate(folder.snapshot.data) if held.keeper == keeper.number]

            asked_by = self.command

            def done(error):
                if asked_by != self.command:
                    return
                if not all(self.content_of(folder.snapshot.data[rank]) for rank in ranks):
                    error = DamagedError("it is no longer held")
                folder.written.update(() if error else ranks)
                outcome = m.Uploaded(command.moment, error=error)
                self.post(("keeper", keeper.number, "out"), e.KeeperUploaded(command.number, keeper.number, outcome))

            self.write(keeper.node, done)

        for number in sorted({held.keeper for held in folder.snapshot.data}):
            self.ask_keeper(number, answer)

    def do_Store(self, command):
        asked_by, era = self.command, self.era

        def done(error):
            if asked_by != self.command:  # a dead coordinator's record may still arrive, until the next one's claim
                if isinstance(command.request, c.Commit) and not (error or self.has_claimed) and era == self.era:
                    self._commit(command.request.save)
                return
            result = self._store_result(command.request, error)
            head = e.Head(self.head and self.head.moment, (), 1) if self.has_claimed else e.Head()
            self.post("store", e.StoreReplied(result, head), can_be_lost=False)

        self.write(None, done)

    def _commit(self, folder):
        assert folder.written == set(range(folder.content.workers)), "a checkpoint was committed with files missing"
        self.observer.committing(self, folder.content)
        self.head, self.in_doubt, self.is_finished = folder.content, None, False

    def _resume_orders(self):
        """As the real `resume_orders`: until the claim, a dead coordinator's commit may still move the head."""
        if checked := self.head:
            yield e.Order(("checkpoint", checked))
        self.has_claimed = True
        if self.head != checked:
            yield e.Order(("checkpoint", self.head))
        if self.head:
            yield e.Order(m.Load())
        yield e.Resumed(self.head and restorable(self.head))

    def _store_result(self, request, error):
        if error:
            if isinstance(request, c.Commit) and self.random.random() < 0.5:
                self.in_doubt = request.save  # the record is sent again before the next one
            return error
        if self.in_doubt:
            self._commit(self.in_doubt)
        match request:
            case c.Resume(is_first, failure):
                self._orders = self._resume_orders() if is_first else self._orders
                return failure or next(self._orders)
            case c.Inherit():
                self.has_claimed = True
                return e.Inherited(self.is_next)
            case c.Begin(_, reports, snapshot):
                assert self.has_claimed, "a save began before the claim"
                assert len(set(reports)) <= 1, "a save joins different states"
                return e.Begun(
                    snapshot._replace(written=set()) if snapshot else Folder(reports[0], None, set(), self.size),
                    self.size,
                )
            case c.Commit() if self.refusal:
                refusal, self.refusal = self.refusal, None
                self.in_doubt = request.save if isinstance(refusal, StorageError) else None
                return refusal
            case c.Commit(folder):
                self._commit(folder)
                return ENTRY
            case c.Finish():
                self.is_finished = True
        return None
