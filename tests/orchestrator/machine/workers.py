"""A simulated worker. It follows the protocol of the real loop, mailbox and saver, as a generator that yields waits."""

from functools import partial
from typing import NamedTuple

from shardpoint.errors import DamagedError, ShardpointError, StorageError
from shardpoint.plan.snapshots import Part, SnapshotId
from shardpoint.protocol import messages as m
from shardpoint_orchestrator.machine import events as e


class Program(NamedTuple):
    steps: int
    step_seconds: float = 0.4
    breaks_at: int | None = None
    stops_at: int | None = None
    scores_at: int | None = None
    is_sharded: bool = False  # so that no other node covers a worker
    first_loop_ends_at: int | None = None  # as a call of run.fit does before the next
    poison: int | None = None  # the batch, counted from 1, that makes the weights NaN
    nan_lag: int = 0  # steps until a worker sees that, unless a snapshot does
    stays: str = "nowhere"  # where a survivor can go on: "anywhere", "at its rank" or "among as many"

    @property
    def end(self):
        """Where it ends if nothing fails."""
        ends = [m.Moment(self.steps), *(m.Moment(at, self.steps) for at in (self.breaks_at, self.stops_at) if at)]
        return min(ends, key=lambda end: (end.step, not end.stopped_before))


class Content(NamedTuple):
    moment: m.Moment
    workers: int
    is_complete: bool = True
    is_finite: bool = True
    skips: tuple[int, ...] = ()
    era: int = 0  # counts the other writers that have had the run


class Leave(Exception):
    pass


class Spoilt(Exception):
    pass


class Flaky(Exception):
    pass


class Worker:
    """Serves one attempt. `before` served the last one in the same process."""

    def __init__(self, world, command, rank, covers, before=None):
        self.world, self.program, self.attempt, self.rank = world, world.program, command.attempt, rank
        reservation, self.count = command.reservations[rank], len(command.reservations)
        self.node, self.reservation, self.keeper = reservation.node, reservation.number, reservation.keeper
        self.covers = None if self.program.is_sharded else covers[rank]
        self.covered_by = covers.index(rank) if rank in covers else None
        self.is_alive, self.frozen_until, self.hangs, self.raises = True, 0.0, False, False
        self._batches, self._received, self._early, self._replies = 0, 0, {}, []
        self._holding, self._sync_at, self._passed = False, None, 0
        self.moment, self.restored, self.has_stepped, self.reached = m.Moment(0), None, False, -1
        self.buffers, self._order, self._pinned, self.newest = {}, [0, 1, 2], None, None
        self._period, self._is_saving, self._is_writing, self._offered = None, False, False, None
        self.flakes, self._skips, self._suspects, self._spoilt_at, self._finite_step = False, (), range(0), None, 0
        self._sees_nan = rank == self.count - 1 or not self.program.is_sharded  # in rows that it alone has
        self._function, self._condition, self._sent_at = self._main(), None, 0.0
        self.survivors, self.refuses, self.has_halted, self._is_at_barrier = command.survivors, False, False, False
        self.process, self.standing = before.process if before else object(), before and before.standing
        if before:
            self.is_alive, self.frozen_until, before.is_alive = before.is_alive, before.frozen_until, False

    @property
    def finite_moment(self):
        return self.moment if self._spoilt_at is None else m.Moment(self._spoilt_at - 1)

    # The process.

    def start(self):
        if self.keeper in self.world.keepers and self.is_alive:
            self.world.keepers[self.keeper].is_warm &= self.rank in self.survivors
            self.world.after(0.1, self._resume, self._function)
        else:
            self.is_alive = True
            self.die()

    def die(self):
        if self.is_alive:
            self.is_alive = False
            self.world.post((self.attempt, self.rank), e.WorkerLost(self.attempt, self.rank, "killed"))
            self.wake_peers()

    def wake_peers(self):
        for worker in self.world.workers:
            worker.wake()

    def wake(self):
        if self._condition and self._condition():
            self._condition = None
            self.world.after(0, self._resume, self._function)

    def _when_running(self, action, *args):
        """Gives whether it may act now. A frozen one acts when it thaws."""
        if self.is_alive and self.world.now < self.frozen_until:
            self.world.after(self.frozen_until - self.world.now, action, *args)
        return self.is_alive and self.world.now >= self.frozen_until

    def _resume(self, function):
        if function is not self._function or not self._when_running(self._resume, function):
            return
        for wait in self._function:
            if isinstance(wait, float):
                self.world.after(wait, self._resume, function)
                return
            if not wait():
                self._condition = wait
                return

    def send(self, *messages):
        self._batches, self._sent_at = self._batches + 1, self.world.now
        self.world.post((self.attempt, self.rank), e.FromWorker(self.attempt, self.rank, self._batches, messages))

    def beat(self):
        if self.is_alive and self.world.now >= max(self.frozen_until, self._sent_at + 0.3):
            self.send()

    def deliver(self, sequence, message):
        if not self._when_running(self.deliver, sequence, message):
            return
        self._early[sequence] = message
        while self._received + 1 in self._early:
            self._received += 1
            match message := self._early.pop(self._received):
                case m.Hold():
                    self._holding = True
                    self.send(m.NextBoundary(self._passed + 1))
                case m.SyncAt(step):
                    self._sync_at, self._holding = step, False
                case m.WriteFiles(folder):
                    assert self._is_saving and not self._is_writing and folder.content == self._offered
                    self._is_writing = True
                    self.world.after(folder.size / 5e6, self.world.write, self.node, partial(self._written, folder))
                case m.SaveEnded():
                    assert self._is_saving, "a save ended twice"
                    self._is_saving = False
                case m.Decision():
                    self._sync_at = None
                    self._replies.append(message)
                case m.Halt(ranks) if self.rank not in ranks:
                    pass
                case m.Halt():
                    self._function, self._condition = self._halt(), None
                    self.world.after(0.05, self._resume, self._function)
                case m.Passed() if not self._is_at_barrier:
                    pass
                case m.GoOn(_, staying) if self.rank in staying:
                    pass
                case _:
                    self._replies.append(message)
        self.wake()

    def _halt(self):
        yield lambda: not self.hangs
        if self.standing:
            self.has_halted = True
            self.send(m.Halted(self.standing))

    def _stand(self, obstacle=""):
        stays = self.program.stays
        rank, count = self.rank if stays == "at its rank" else None, self.count if stays == "among as many" else None
        self.standing = m.Standing("it cannot" if stays == "nowhere" else obstacle, rank, count)
        self.send(self.standing)

    def _written(self, folder, error):
        if self._when_running(self._written, folder, error):
            self._is_writing = False
            folder.written.update(() if error else [self.rank])
            self.send(m.Uploaded(folder.content.moment, error=error))

    # Snapshots and saves.

    def introduce(self, keeper):
        if keeper.reservation == self.reservation and self.is_alive:
            self.keeper = keeper.number
            keeper.parts.update(self.buffers)

    def _snapshot(self):
        pinned = self._pinned if self._is_saving or self._is_writing else None
        number = next(number for number in self._order if number != pinned)
        self._order = [*(other for other in self._order if other != number), number]
        is_complete, is_finite = self.has_stepped or self.restored is None, self._spoilt_at is None
        content = Content(self.moment, self.count, is_complete, is_finite, self._skips, self.world.era)
        name, ranks = f"{self.attempt}/{self.rank}/{number}", (self.rank, *[self.covers] * (self.covers is not None))
        if self._sees_nan and not is_finite:  # the buffer is overwritten, and gets no header
            self.buffers.pop(name, None)
            if keeper := self.world.keepers.get(self.keeper):
                keeper.parts.pop(name, None)
            raise Spoilt
        if self.world.policy.snapshot_every == "never":
            return content
        part = Part(SnapshotId(*self.moment, self.attempt), name, self.count, self.rank, ranks)
        self.buffers[name], self.newest = (part, content), self.moment
        if keeper := self.world.keepers.get(self.keeper):
            keeper.parts[name] = part, content
        if self.covered_by is not None and (keeper := self.world.keepers.get(self._peers[self.covered_by].keeper)):
            keeper.parts[f"{name}/report"] = part._replace(name=f"{name}/report", data=()), content
        return content

    def _checkpoint(self, content=None):
        yield lambda: not self._is_saving
        if self._is_writing:
            self._offered = None
            if self._period and not content:
                self._snapshot()
        else:
            self._offered = content or self._snapshot()
            self._pinned = self._order[-1]
        self._is_saving = True
        self.send(m.Offer(self.moment, self._offered))

    # The training function.

    def _ask(self, request):
        self.send(request)
        yield lambda: self._replies
        return self._replies.pop(0)

    def _main(self):
        self._peers = self.world.workers
        try:
            if self.survivors and self.rank not in self.survivors:
                self._is_at_barrier = True
                yield from self._ask(m.Barrier())
                self._is_at_barrier = False
            yield from self._ask(m.Average({}))  # they have all connected
            yield from self._restore()
            if self.survivors and (self.refuses or not self.moment.step or self._is_over_for_good()):
                self.send(m.Failed(ShardpointError("it cannot go back"), is_joining=True))
                return
            self._ends_at = self.program.first_loop_ends_at
            if self._ends_at and self.moment.step <= self._ends_at and not self.moment.stopped_before:
                yield from self._loop()
                self._stand("the loop has ended")
                yield 0.3  # the code between the loops
            self._ends_at = None
            has_ended = yield from self._loop()
            self._stand("the loop has ended")
            yield 0.3  # the code after the loop
            yield lambda: not self.hangs
            if not has_ended:
                self.moment = self.moment._replace(stopped_before=self.program.steps)
                yield from self._park(has_returned=True)
        except Leave:
            self._stand("the loop has ended")
            yield lambda: not self.hangs
        except Spoilt:
            yield from self._ask(m.NotFinite("kernel", self.moment.step, self._finite_step, True, self.newest))
        except Flaky:
            self.standing = None
            self.send(m.Failed(ShardpointError("a read failed"), snapshot=self.newest, retry="ConnectionResetError"))
            return
        except ShardpointError as error:
            is_op = isinstance(error, StorageError)
            is_waiting = is_op and bool(self.standing) and not self.standing.obstacle
            self.standing = self.standing if is_waiting else None
            self.send(m.Failed(ShardpointError(str(error)), is_op, is_op, self.newest, is_waiting=is_waiting))
            return
        yield from self._ask(m.Returned())

    def _restore(self):
        failure = source = loaded = None
        while not isinstance(order := (yield from self._ask(m.Ready(failure))), m.Proceed):
            failure = None
            if isinstance(order, m.Load):
                yield 0.1
                yield lambda: not self.hangs
                loaded = source[1] if source[0] == "checkpoint" else self.world.content_of_all(source[1])
                failure = None if loaded else DamagedError("a part is gone with its keeper")
            else:
                source = order
        if order.progress:
            assert loaded.moment == m.Moment.of(order.progress)
            self.moment = self.restored = loaded.moment
        self._skips, self._suspects, self._finite_step = order.skips, order.suspects, self.moment.step
        self.world.observer.restored(self.world, self, loaded if order.restored else None)

    def _is_over_for_good(self):
        return max(self.moment) >= self.program.steps or self.moment.step == self.program.first_loop_ends_at

    def _is_over(self):
        return max(self.moment) >= self.program.steps or self.moment.step == self._ends_at

    def _loop(self):
        program, first = self.program, self.moment.step
        if not self._is_over():
            self._passed = first
            yield from self._act((yield from self._ask(m.SyncRequest(first))), saves=False)
        while not self._is_over():
            if self.moment.step == program.breaks_at:
                self.send(m.LoopExited())
                return False
            yield from self._step(is_first=self.moment.step == first)
            step = self.moment.step
            stops, score = step == program.stops_at, {"loss": (1.0, 1)} if step == program.scores_at else {}
            decision = m.Decision(snapshot_every=self._period)
            if (yield from self._must_sync(step, wanted=stops or bool(score))):
                decision = yield from self._ask(m.SyncRequest(step, stop=stops, score=score))
            every = self.world.policy.save_steps
            has_saved = yield from self._act(decision, saves=bool(every and step % every == 0))
            if not (has_saved or self._is_over()) and self._period and (step == first + 1 or step % self._period == 0):
                self._snapshot()
        yield from self._park()
        return True

    def _step(self, is_first):
        yield self.program.step_seconds * (0.5 + self.world.random.random())
        yield lambda: not self.hangs
        if self.raises or self.flakes:
            self.send(m.LoopExited())
            raise ShardpointError("the function raised") if self.raises else Flaky
        self.reached = self.moment.step  # the collective
        self.wake_peers()
        peers = self._peers
        yield lambda: all(one.reached >= self.reached for one in peers) or not all(one.is_alive for one in peers)
        if not all(one.reached >= self.reached for one in peers):
            self.send(m.LoopExited())
            raise StorageError("a collective failed")
        self.moment, self.has_stepped = m.Moment(self.moment.step + 1), True
        if is_first:
            is_later = self.program.first_loop_ends_at and self._ends_at is None
            self._stand("it is in a later loop" if is_later else "")
        self._look_for_nan(self.moment.step)
        self.world.observer.finished_step(self.world, self)
        self.send(m.StepDone(self.moment.step, {}, self.program.step_seconds, 0.02 * bool(self._period), 0.0))

    def _look_for_nan(self, step):
        if self._spoilt_at is None and step + sum(skip <= step for skip in self._skips) == self.program.poison:
            self._spoilt_at = step
        looks_at_all = step in self._suspects or not self.program.nan_lag
        if self._spoilt_at is None:
            self._finite_step = step if looks_at_all else self._finite_step
        elif self._sees_nan and (looks_at_all or step >= self._spoilt_at + self.program.nan_lag):
            raise Spoilt

    def _must_sync(self, step, wanted):
        if wanted and self._sync_at is None:
            self.send(m.SyncWanted())
        if wanted or self._holding:
            yield lambda: self._sync_at is not None
        self._passed, syncs = step, self._sync_at is not None and self._sync_at <= step
        self._sync_at = None if syncs else self._sync_at
        return syncs

    def _act(self, decision, saves):
        self._period = decision.snapshot_every
        if decision.stop:
            self.moment = self.moment._replace(stopped_before=self.program.steps)
        if self._is_over():
            return False
        if decision.leave:
            yield from self._park(is_leaving=True)
        if saves or decision.save:
            yield from self._checkpoint()
        return saves or decision.save

    def _park(self, is_leaving=False, has_returned=False):
        can_save = self.has_stepped or self.restored is None
        content = self._snapshot() if can_save and self._period else None
        parked = m.Parked(self.moment if can_save else self.restored, can_save, is_leaving, has_returned)
        yield lambda: not self._is_saving
        while not isinstance(reply := (yield from self._ask(parked)), m.GoOn):
            yield from self._checkpoint(content)
            yield lambda: not self._is_saving
        if reply.leave:
            raise Leave
