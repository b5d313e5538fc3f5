"""What outlasts an attempt."""

from dataclasses import dataclass, field

from shardpoint.errors import ShardpointError, UsageError
from shardpoint.format.records import storable
from shardpoint.runs.writer import Writer
from shardpoint.training.protocol import StepDone
from shardpoint_orchestrator.config.file import ConfigFile
from shardpoint_orchestrator.config.keys import Config
from shardpoint_orchestrator.runtime.committer import Committer
from shardpoint_orchestrator.runtime.display import Display
from shardpoint_orchestrator.runtime.observer import Observer
from shardpoint_orchestrator.runtime.reservations import Reservations
from shardpoint_orchestrator.runtime.signals import InterruptedRunError, Signals
from shardpoint_orchestrator.runtime.snapshots import Snapshots
from shardpoint_workers.messages import ConfigKeyError


@dataclass
class Context:
    file: ConfigFile
    config: Config
    writer: Writer
    committer: Committer
    pool: Reservations
    display: Display
    observer: Observer
    signals: Signals
    takes_snapshots: bool
    attempts: int = 0
    furthest: int = -1  # step that any attempt has finished
    last: int = -1  # step that was finished most recently
    snapshots: Snapshots | None = None  # of the newest attempt that took a whole one
    asked: int = -1  # the last step at which a save was decided on
    scores: dict[int, dict[str, float]] = field(default_factory=dict)  # by step: the best values, that were to be saved

    def unsaved_scores(self) -> dict[int, dict[str, float]]:
        self.scores = {step: score for step, score in self.scores.items() if step > self.saved_step}
        return self.scores

    def is_among_the_best(self, score: dict[str, float]) -> bool:
        known = [
            *(kept.metrics for kept in self.writer.record.lineage()),
            *map(storable, self.unsaved_scores().values()),
        ]
        return self.writer.retention.would_rank(known, storable(score))

    def owes_a_save(self, step: int) -> bool:
        """Whether a failure has cut short one that was due by this step."""
        every, saved = self.config.checkpoint.every, max(self.saved_step, 0)
        return saved < self.asked <= step or (isinstance(every, int) and step // every > saved // every)

    @property
    def has_trained(self) -> bool:
        return self.furthest >= 0

    @property
    def saved_step(self) -> int:
        lineage = self.writer.record.lineage() if self.writer.has_claimed else []
        return lineage[-1].step if lineage else -1

    def step_done(self, report: StepDone, logs: dict[str, float]) -> None:
        self.last, self.furthest = report.step, max(self.furthest, report.step)
        self.observer.step_done(report, logs)

    def adopt_snapshots(self, snapshots: Snapshots) -> None:
        self.snapshots = snapshots
        for seat in self.pool.ready():
            seat.keeper.release.remote(self.attempts, ())

    def leave_if_nothing_is_unsaved(self, in_loop: bool) -> None:
        """After a signal. Workers in their loop leave by a meeting; before it, only a snapshot is worth waiting for."""
        if not self.signals.received:
            return
        self.display.say_once("Saving before leaving. Ctrl-C again leaves at once")
        if not in_loop and (self.snapshots is None or self.saved_step >= self.last):
            raise InterruptedRunError

    def blame(self, rank: int, error: ShardpointError) -> ShardpointError:
        if isinstance(error, ConfigKeyError):
            key = str(error).partition(":")[0]
            return UsageError(f"{self.file.origin(tuple(key.split('.', 1)))}: {error}")
        return type(error)(f"worker {rank}: {error}")
