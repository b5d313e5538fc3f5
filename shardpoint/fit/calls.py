"""Several calls of run.fit in turn: what is kept of those that have ended, and how a resume finds the right one.

A checkpoint holds the model and the callbacks of the call that was under way, under the names that a lone call has. The
run's own state holds, for each earlier call, its callbacks and a copy of all the state that it ended on. A resume gives
those back one call after another, so the code between the calls does what it did the first time.
"""

import contextlib
import logging
from collections.abc import Callable
from typing import NamedTuple

import keras

from shardpoint.adapters.keras_objects import Holder
from shardpoint.callbacks.rates import Rates, edited, set_rates
from shardpoint.callbacks.state import CallbackState
from shardpoint.errors import MismatchError, UsageError
from shardpoint.fit.epochs import Fit
from shardpoint.fit.kept import Copier
from shardpoint.fit.outside import OUTSIDE, held_outside
from shardpoint.fit.prepared import Prepared
from shardpoint.format.manifest import FitProgress, Progress
from shardpoint.loop.boundary import Loop, Stage
from shardpoint.loop.custom import ONE_LOOP
from shardpoint.loop.joining import Joining
from shardpoint.loop.position import Position
from shardpoint.loop.restoring import Restored
from shardpoint.loop.seeds import GlobalStreams
from shardpoint.loop.tracking import Tracker
from shardpoint.objects.copies import LAST_STEP, WEIGHTS, Copy, Place, holder_of
from shardpoint.objects.randomness import python_held
from shardpoint.objects.walk import walk
from shardpoint.restoring.own_values import put_back, restore_own, stored_places

logger = logging.getLogger("shardpoint")


class _Ended(NamedTuple):
    at: FitProgress
    copies: dict[Place, Copy]
    callbacks: CallbackState

    def holder(self) -> Holder:
        return Holder({**holder_of(self.copies).children, "callbacks": self.callbacks})


class FitCalls:
    def __init__(
        self,
        new_fit: Callable[[Prepared], Fit],
        tracker: Tracker,
        position: Position,
        restored: Restored,
        loop: Loop,
        streams: GlobalStreams,
        copier: Copier,
        joining: Joining,
    ) -> None:
        self._new_fit, self._tracker, self._position = new_fit, tracker, position
        self._restored, self._loop, self._streams = restored, loop, streams
        self._copier, self._joining, self._count = copier, joining, 0
        self._ended: list[_Ended] = []
        self._is_exact = True  # whether the calls that had ended came back as they ended, which old runs cannot give

    @property
    def ended(self) -> int:
        return len(self._ended)

    def call(self, prepared: Prepared) -> keras.callbacks.History:
        if not self._loop.stage.may_begin_loop:
            raise UsageError("a run has one loop at a time. run.fit may only follow another that has returned")
        number, self._count = prepared.number, self._count + 1
        self._joining.require_as_restored()
        self._streams.install()
        with python_held() if prepared.is_built else contextlib.nullcontext():  # only the first build counts
            fit = self._new_fit(prepared)
        with self._streams.lent(number, fit.sees_whole_batch):
            if self._loop.stage.has_begun and not self._position.steps_left:
                logger.warning(
                    "call %d of run.fit trains nothing, as the run's steps are done or it was stopped", self._count
                )
                fit.train_nothing()
                return fit.callbacks.history
            at = self._train_or_recall(fit, number)
        fit.callbacks.state.freeze()
        state = {**fit.state(), **held_outside(fit.outside.saved.children)}
        self._ended.append(_Ended(at, self._copier.copies(state), fit.callbacks.state))
        return fit.callbacks.history

    def _train_or_recall(self, fit: Fit, number: int) -> FitProgress:
        tracker, position, restored, is_new = self._tracker, self._position, self._restored, self._loop.stage.has_begun
        position.show_call(None)
        if is_new and fit.is_done(Progress(step=0, fit=fit.start(Progress(step=0)))):
            return position.at_end(fit.train_nothing()).model_copy(update={"data": None})
        if is_new:
            restored.start_over()
            position.leave_fits()
        tracker.track_fit(fit.model, fit.callbacks.state, fit.source.state, fit.shapes)
        live = walk(tracker.root)
        with tracker.taking_in(live):
            given = tracker.given_rates(live, is_first_call=not number)
            if is_first := self._loop.stage is Stage.NEW:
                self._loop.resume(live)
            stored = position.progress.ended_fits
            if number < len(stored):
                return self._recall(fit, number, stored[number], given)
            if stored and not is_new:
                fit.release_replicas()
                restored.restore_all()
            elif not is_first:
                restored.take_in()
            self._restore_outside(fit)
            if restored.restore and restored.progress and restored.progress.is_ending:
                put_back(restored.restore, (LAST_STEP,), fit.state(), WEIGHTS, tracker.root)
            tracker.note_rates(given, live, self._is_exact)
        if self._ended:
            position.keep_fits([ended.at for ended in self._ended])
            tracker.keep_own("ended", Holder({str(n): ended.holder() for n, ended in enumerate(self._ended)}))
            self._copier.count([ended.copies for ended in self._ended])
        if restored.progress is None:  # a warm start takes none of this
            fit.callbacks.state.discard()
            if fit.source.state:
                fit.source.state.mark = None
        self._loop.adopt(fit.source, fit.start(position.progress))
        at = fit.train(is_resumed=restored.progress is not None)
        if fit.given.epochs is not None and not fit.is_done(position.progress) and position.step >= position.last_step:
            text = "the config's steps end the run in epoch %d of %d. Raise them, or leave them out"
            logger.warning(text, at.epoch + 1, at.epochs)
        return position.at_end(at)

    def _restore_outside(self, fit: Fit) -> None:
        restore, saved = self._restored.restore if self._restored.progress else None, fit.outside.saved
        stored = {place for place in stored_places(restore, ()) if place[0] == OUTSIDE} if restore else set()
        for name in saved.children.keys() - {name for _, name in stored}:
            self._joining.require(False, f"the step has changed {name} only since the state that the run goes back to")
        if restore and stored:
            put_back(restore, (), held_outside(fit.find_outside()), OUTSIDE, {})
            saved.children |= {name: fit.outside.used[name] for _, name in sorted(stored)}
        self._tracker.keep_own(OUTSIDE, saved)

    def _recall(self, fit: Fit, number: int, at: FitProgress, rates: Rates) -> FitProgress:
        """A call that had ended trains no more. Everything gets the values that it ended on."""
        restore, within = self._restored.restore, ("ended", str(number))
        assert restore is not None
        fit.introduce()
        fit.release_replicas()
        state, stored = fit.state(), stored_places(restore, within)
        for _, path in sorted(place for place in state.keys() - stored if place[0] == WEIGHTS):
            raise MismatchError(f"call {number + 1} of run.fit had ended, and its {path} has no stored value")
        if outside := sorted(name for group, name in stored if group == OUTSIDE):
            fit.outside.saved.children |= {name: one for name, one in fit.find_outside().items() if name in outside}
        put_back(restore, within, {**state, **held_outside(fit.outside.saved.children)}, WEIGHTS, self._tracker.root)
        restore_own(restore, within, Holder({"callbacks": fit.callbacks.state}))
        fit.callbacks.state.apply(has_ended=True)
        set_rates(walk(self._tracker.root), edited(rates, at.rates))  # for a later call with the same optimizer
        fit.skip(at)
        if at.epochs != fit.given.epochs:
            logger.warning("call %d of run.fit had ended, so it keeps the %s epochs that it had", number + 1, at.epochs)
        if at.data not in (None, fit.source.identity().checksum):
            self._position.note_change(f"call {number + 1} of run.fit has other examples or files")
        if at.run_step is None:
            self._is_exact, at = False, self._position.at_end(at).model_copy(update={"data": None})
            logger.warning(
                "an earlier release did not store what call %d of run.fit ended on, so the code after that call sees "
                "the weights of step %d", number + 1, at.run_step,
            )  # fmt: skip
        self._position.show_call(at)
        return at.model_copy(update={"rates": rates})

    def require_no_calls(self) -> None:
        """Raises unless a custom loop may begin."""
        if self._count:
            raise UsageError(ONE_LOOP)
        self.require_all_calls()

    def require_all_calls(self) -> None:
        """Raises if the program has not got to the call that the run had reached."""
        stored = len(self._position.progress.ended_fits)
        if stored and not self._loop.stage.has_begun:
            raise MismatchError(
                f"the run had reached call {stored + 1} of run.fit, and the program makes {self._count}. For another "
                "program, give checkpoint.url a new place"
            )
