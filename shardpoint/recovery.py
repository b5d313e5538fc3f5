"""A worker's way from one attempt to the next: waiting as a standby, and going on in place as a survivor."""

import concurrent.futures
import contextlib
import dataclasses
import gc
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

import keras

from shardpoint.adapters import tf_keras_models
from shardpoint.assembly import Attempt, Lasting
from shardpoint.data.tfdata import stages
from shardpoint.errors import UsageError
from shardpoint.fit.callbacks import without_writers
from shardpoint.fit.inputs import Arguments
from shardpoint.fit.outside import Outside
from shardpoint.fit.prepared import Prepared
from shardpoint.fit.steps import StepContext
from shardpoint.group.ties import EARLY_MEETING
from shardpoint.loop.position import Position
from shardpoint.protocol.worker import HaltedError, Process
from shardpoint.saving.copying import NotFiniteSnapshotError

T = TypeVar("T")

_NO_BLOCK = "the loop has no run.recoverable() block"


class Recovery:
    def __init__(self, process: Process, lasting: Lasting) -> None:
        self.lasting, self._process, self._joining, self._ties = lasting, process, lasting.joining, lasting.group.ties
        self.position: Position | None = None  # which a standby lacks
        self._attempt: Attempt | None = None
        self._lock = threading.RLock()
        self._is_in_step = self._has_lost_step = self._has_called_fit = False
        self._ties.on_meeting, self._ties.give_up = self._before_meeting, process.give_up

    def attempt(self, where: str = "") -> Attempt:
        """A standby waits here until it is needed. `where` tells people why."""
        if attempt := self._attempt:
            return attempt
        with self._lock:
            if self._attempt is None:
                peers, before = self._process.peers(where), self.lasting.group.rank
                fits = self._ties.standing(before).fits(peers.rank, peers.settings.workers)
                self._joining.require(fits, "a standby has made its part of the state for another place")
                self._attempt = Attempt(self.lasting, peers)
                self.position = self._attempt.position
            return self._attempt

    def learn(self, what: str, rank: bool = False, count: bool = False) -> None:
        """Notes what the program is about to be told. A standby first waits, unless the answer cannot change."""
        if self.position is None and (rank or self.lasting.config.workers.may_resize):
            self.attempt(f"the function {what}")
        self._ties.learn(rank, count)

    def _before_meeting(self) -> None:
        self.attempt(EARLY_MEETING)
        self._joining.require(not self.lasting.group.is_apart, EARLY_MEETING)

    @contextlib.contextmanager
    def connected(self, where: str = "") -> Iterator[Attempt]:
        """The block may have collectives, which the survivors repeat when a newcomer comes to them."""
        attempt = self.attempt(where)
        self._joining.connect()
        with self._ties.running(is_ours=True):
            yield attempt

    def fit(self, model: keras.Model, given: Arguments) -> keras.callbacks.History:
        lasting, where = self.lasting, ""
        if tf_keras_models.is_model(model):
            lasting.admit_tf_keras(model)
            data = {
                name: tf_keras_models.as_pydataset(getattr(given, name)) for name in ("examples", "validation_data")
            }
            given = dataclasses.replace(given, **data)
        if lasting.settings.trial:
            given = dataclasses.replace(given, callbacks=without_writers(given.callbacks))
        outside, number = Outside(lasting.writes), self._attempt.fits.ended if self._attempt else 0
        context = StepContext(
            model, lasting.roots.tracked, lasting.group, lasting.equal, given.per_replica_statistics, outside,
            self._joining, lasting.streams, lasting.config.seed + 2 * number,
        )  # fmt: skip
        prepared = Prepared(context, given, lasting.config.seed, number)
        if self._has_called_fit:
            self._ties.prevent("the run is past its first call of run.fit", starts_together=True)
        elif self._process.is_standby:
            where = self._rehearse(prepared)
        self._has_called_fit = True
        while True:
            try:
                with self.connected(where) as attempt:
                    if self._joining.is_survivor:
                        attempt.tracker.track_again()
                    return attempt.fits.call(prepared)
            except BaseException as error:
                if not self._outlasts(error):
                    raise
            attempt = None  # type: ignore[assignment]
            self._leave()

    def _rehearse(self, prepared: Prepared) -> str:
        with self.lasting.group.rehearsing(), self._ties.running(is_ours=True):
            where = prepared.rehearse(self.lasting.consumer(feed=None))
        stages.forget_copies()
        return where

    def loop(self, where: str, begin: Callable[[Attempt], Iterator[T]]) -> Iterator[T]:
        """Gives a custom loop's items. `begin` gives those of one attempt."""
        items = self._begin(where, begin)
        self._joining.loop_obstacle = _NO_BLOCK
        return self._in_every_attempt([items], begin)

    def _begin(self, where: str, begin: Callable[[Attempt], Iterator[T]]) -> Iterator[T]:
        with self.connected(where) as attempt:
            if self._joining.is_survivor:
                attempt.tracker.track_again()
            attempt.fits.require_no_calls()
            return begin(attempt)

    def _in_every_attempt(self, begun: list[Iterator[T]], begin: Callable[[Attempt], Iterator[T]]) -> Iterator[T]:
        """`begun` has the first attempt's items. Nothing must hold on to those once they are of no use."""
        try:
            while True:
                try:
                    for item in begun.pop() if begun else self._begin("", begin):
                        self._is_in_step = True
                        yield item
                        self._is_in_step = False
                        if self._has_lost_step:
                            break
                    else:
                        return
                except BaseException as error:
                    if self._is_in_step or not self._outlasts(error):
                        raise
                self._has_lost_step = False
                self._leave()
        finally:
            self._is_in_step = False
            self.require_no_lost_step()
            self._joining.end_loop()

    @contextlib.contextmanager
    def recoverable(self) -> Iterator[None]:
        if not self._is_in_step:
            raise UsageError("use run.recoverable() inside the loop over run.batches or run.steps, around its body")
        self._joining.loop_obstacle = ""
        try:
            yield
        except BaseException as error:
            if not self._outlasts(error):
                raise
            self._has_lost_step = True

    def require_no_lost_step(self) -> None:
        """The state is that of a half-done step, and must not pass for the end of the run."""
        self._joining.require(not self._has_lost_step, "the program left its loop in a step that was interrupted")

    def _outlasts(self, error: BaseException) -> bool:
        """Tells whether this worker is to go on. After a failed op, it waits for the coordinator to find out why."""
        attempt, joining = self._attempt, self._joining
        if attempt is None or isinstance(error, GeneratorExit):
            return False
        if not (attempt.peers.is_halted or isinstance(error, HaltedError)):
            may_stay = (joining.has_stepped or joining.is_survivor) and not (
                self._ties.obstacle or joining.loop_obstacle
            )
            if not may_stay:
                return False
            self._finish_snapshot(attempt)
            if not self._process.suspect_peer(error):
                return False
        self._process.wait_for_halt()
        return True

    def _finish_snapshot(self, attempt: Attempt) -> None:
        with contextlib.suppress(NotFiniteSnapshotError):  # such state is found again, if it comes again
            attempt.saving.finish_snapshot()

    def _leave(self) -> None:
        """Brings all that works for the attempt to rest, as no op may run while the next group is formed."""
        lasting, attempt = self.lasting, self._attempt
        assert attempt is not None
        self._finish_snapshot(attempt)
        begun = [reading for reading in list(lasting.readings) if not reading.cancel()]
        lasting.writes.end()
        self._process.leave(self._joining.standing())
        concurrent.futures.wait(begun)
        attempt.restored.cancel()
        lasting.equal.release()
        lasting.branches.forget()
        stages.forget_copies()
        self._attempt = attempt = None
        gc.collect()  # which frees its snapshots and its iterators
