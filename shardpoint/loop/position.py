"""Where a run stands: its step, its place in the data, and its call of run.fit. Only this module changes that."""

import itertools
from collections.abc import Iterator, Mapping

from shardpoint.data.source import Batch, Epochs, Identity, Source
from shardpoint.errors import MismatchError
from shardpoint.format.manifest import FitProgress, Mode, Progress
from shardpoint.protocol.messages import Proceed, Skipped
from shardpoint.protocol.worker import ENDLESS, Peers, Settings


class Position:
    def __init__(self, settings: Settings, peers: Peers) -> None:
        self.last_step, self._peers = settings.steps, peers
        self.is_resumed = settings.resumes
        self.has_batches = False  # that a rollback could skip
        self._given: dict[str, object] = {"seed": settings.config.seed, "param_digests": settings.param_digests}
        self._given["best_mode"] = None
        self._progress = Progress(step=0).model_copy(update=self._given)
        self._finished_at, self._change = settings.finished_at, ""
        self.had_finished = self._finished_at is not None  # until it trains again
        self._is_reseeded = False
        self._shown: tuple[int, int] | None = None
        self._after_step: dict[str, object] = {}

    @property
    def progress(self) -> Progress:
        return self._progress

    @property
    def step(self) -> int:
        return self._progress.step

    @property
    def shown(self) -> tuple[int, int]:
        """Gives the step and the epoch, as the program is to see them."""
        return self._shown or (self.step, self._progress.epochs_done)

    @property
    def steps_left(self) -> int:
        """A run that was stopped has 0, until `steps` is raised. Where it had none, any number counts as raised."""
        stopped_before = self._progress.stopped_before or 0
        is_stopped = stopped_before == self.last_step or self.last_step < stopped_before < ENDLESS
        return 0 if is_stopped else max(self.last_step - self.step, 0)

    def _update(self, **fields: object) -> None:
        self._progress = self._progress.model_copy(update=fields)

    def resume(self, order: Proceed) -> None:
        self.is_resumed, self._progress = order.progress is not None, order.progress or self._progress
        self.had_finished &= self._finished_at == self.step
        self._is_reseeded = self._progress.seed not in (None, self._given["seed"])
        self._update(**self._given, skips=list(order.skips))

    def direct(self, mode: Mode) -> None:
        self._given["best_mode"] = mode
        self._update(best_mode=mode)

    def note_first_rates(self, rates: Mapping[str, float]) -> None:
        self._update(rates={**(self._progress.rates or {}), **rates} or None)

    def leave_fits(self) -> None:
        """Forgets the data and the rates of the last call of run.fit, as another follows."""
        self._progress = Progress(**{name: getattr(self._progress, name) for name in ("step", "skips", *self._given)})

    def keep_fits(self, ended: list[FitProgress]) -> None:
        self._update(ended_fits=ended)

    def at_end(self, at: FitProgress) -> FitProgress:
        """Gives what to keep of a call that ends now."""
        now = {"run_step": self.step, "run_epoch": self._progress.epochs_done, "rates": self._progress.rates or {}}
        return at.model_copy(update={**now, "data": Identity.of(self._progress).checksum})

    def show_call(self, ended: FitProgress | None) -> None:
        """Has the program see where the run stood after a call that a resume has passed over."""
        self._shown = (ended.run_step or 0, ended.run_epoch) if ended else None

    def adopt(self, source: Source, fit: FitProgress | None = None) -> None:
        """Carries the stored place in the data over to this source."""
        if fit:
            self._update(fit=fit)
        self.note_change(source.identity().change_since(Identity.of(self._progress)))
        self._progress = source.adopt(self._progress, self._is_reseeded)

    def note_change(self, change: str) -> None:
        if not self._peers.rank:
            self._change = self._change or change

    def require_trained_on_changes(self) -> None:
        """Raises if a run that had finished has other data now, and has trained on none of it."""
        if self.had_finished and self._change:
            raise MismatchError(
                f"the run had finished, and its data has changed since: {self._change}. Nothing was trained on that. "
                "To train on, raise steps or epochs. To train anew, give checkpoint.url another place"
            )

    def read(self, source: Source, epochs: Epochs | None = None) -> Iterator[Batch]:
        """Gives the batches of the remaining steps, among them those that must be skipped."""
        self.has_batches = True
        skips = sum(step > self.step for step in self._progress.skips)
        return source.read(self._progress, self.steps_left + skips, epochs)

    def skipped(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Takes the batches that must not be trained on before the step under way."""
        for batch in itertools.islice(batches, self._progress.skips.count(self.step + 1)):
            if not self._peers.rank:
                self._peers.send(Skipped(self.step + 1, batch.describe()))
            yield batch

    def train_on(self, batch: Batch, fit: FitProgress | None = None) -> None:
        """Says where the run will stand once the step under way has finished."""
        self._after_step = {**batch.after, "fit": fit} if fit else batch.after

    def finish_step(self) -> int:
        self._update(step=self.step + 1, **self._after_step)
        return self.step

    def stop(self) -> None:
        self._update(stopped_before=self.last_step)

    def mark_ending(self) -> None:
        self._update(is_ending=True)

    def go_on(self) -> None:
        self.had_finished = False
        self._update(stopped_before=None, is_ending=False)
