"""A group of one worker that is its own coordinator, and so needs no other process."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn

import tensorflow as tf

from shardpoint.entry import enter
from shardpoint.errors import NotFiniteError, ShardpointError
from shardpoint.format.records import storable
from shardpoint.group.ties import Ties
from shardpoint.plan.logs import means
from shardpoint.protocol import messages as m
from shardpoint.protocol.worker import PartAnswer, Settings, Ticket
from shardpoint.run import Run
from shardpoint.runs.reader import Files
from shardpoint.runs.writer import Writer
from shardpoint.saving.sequence import Assembler, Save
from shardpoint_workers.ray_data.feed import Feed


class Alone:
    """Is both the Process and the Peers of the loop. It saves with a writer that has claimed its run.

    It starts from the checkpoint that `start` names, if any. That may lie in another run.
    """

    rank = asked = 0
    is_halted = is_standby = False
    settings: Settings
    expected: tuple[int, Settings]

    def __init__(
        self, writer: Writer, start: m.Check | None, on_log: Callable[[int, dict[str, float]], object]
    ) -> None:
        self._writer, self._on_log, self.feed = writer, on_log, Feed(list)
        progress = start.catalog.manifest.progress if start and start.catalog.manifest and not start.rules else None
        proceed = m.Proceed(start is not None, progress, None, tuple(progress.skips) if progress else ())
        self._orders: list[object] = [start, m.Load(), proceed] if start else [proceed]
        self._head = m.Moment.of(progress) if progress else None

    def enter(self, function: Callable[[Run], object], strategy: tf.distribute.Strategy, settings: Settings) -> None:
        self.settings, self.expected = settings, (self.rank, settings)
        enter(function, strategy, self, Ties())

    def ask(self, request: m.Request) -> Any:
        match request:
            case m.Ready(failure):
                if failure:
                    raise failure
                return self._orders.pop(0)
            case m.SyncRequest():
                return m.Decision(request.save, request.stop)
            case m.Average(sums):
                return m.Means(means([sums]))
            case m.Parked(moment):
                return m.GoOn(leave=False) if self._head == moment else m.SaveNow()
            case m.NotFinite(name, step, finite_step):
                raise NotFiniteError(f"{name} has turned NaN or infinite after step {finite_step}, and by step {step}")
        return None

    def send(self, message: object) -> None:
        match message:
            case m.Offer(_, report) if report:
                self._save = Save(
                    self._writer, Assembler(self.settings.config.checkpoint.replica_check).assemble([report])
                )
                self._metrics = storable(means([report.logs]))
                self._ticket.files.set_result(m.WriteFiles(self._save.targets[0], self._writer.record.number))
            case m.Uploaded(moment, sent, error):
                try:
                    if error:
                        raise error
                    self._save.commit(self._metrics, sent)
                    self._writer.tidy()
                    self._head = moment
                finally:
                    self._ticket.ended.set()
            case m.StepDone(step, logs) | m.LoggedAfterLoop(step, logs) if logs:
                self._on_log(step, means([logs]))

    def tell(self, message: Callable[[], object]) -> None:
        self.send(message())

    def must_sync(self, step: int, wanted: bool) -> bool:
        return wanted

    def new_ticket(self) -> Ticket:
        self._ticket = Ticket()
        return self._ticket

    def peers(self, where: str) -> "Alone":
        return self

    def connect(self) -> Hashable:
        return ()

    def buffers(self) -> Sequence[Any]:
        return []

    def suspect_peer(self, error: BaseException) -> bool:
        return False

    def give_up(self, reason: str) -> NoReturn:
        raise ShardpointError(reason)

    def keep_files(self, is_last: bool = False) -> None:
        """Its folder is no job's."""

    def answer_with(self, answer: Callable[[m.PartWanted], PartAnswer]) -> None:
        """Nobody asks it."""

    def fetch(self, rank: int, wanted: m.PartWanted) -> NoReturn:
        self.give_up("there is no other worker")

    def open_snapshot(self, source: Any) -> Files:
        self.give_up("there are no snapshots")

    def wait_for_halt(self) -> None:
        self.give_up("there is no other attempt")

    def leave(self, standing: m.Standing) -> None:
        self.wait_for_halt()
