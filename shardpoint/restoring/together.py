"""Resuming on all workers of a script's own strategy. Worker 0 is the run's writer, and chooses the checkpoint."""

import contextlib
from collections.abc import Callable

from shardpoint.errors import DamagedError, RemovedError
from shardpoint.group.team import Team
from shardpoint.restoring.fallback import Restorer
from shardpoint.runs.reader import CheckpointReader, open_folder
from shardpoint.runs.resume import confirmed, resume
from shardpoint.runs.writer import Writer

_LOAD, _END = "load", "end"  # any other order is the folder to check


def resume_together(team: Team, writer: Writer, restorer: Restorer, step: int | None) -> None:
    if team.rank:
        _follow(team, writer, restorer)
    else:
        try:
            resume(writer, _Leader(team, restorer), step)
        except Exception as error:
            team.fail(error)
        team.first(lambda: _END)


def _follow(team: Team, writer: Writer, restorer: Restorer) -> None:
    def obey() -> None:
        restorer.load() if order == _LOAD else restorer.check(open_folder(writer.store, order), order)

    while (order := team.first(str)) != _END:
        with contextlib.suppress(Exception):  # Worker 0 then orders another checkpoint, or has all raise.
            team.each(obey)


class _Leader:
    def __init__(self, team: Team, restorer: Restorer) -> None:
        self._team, self._restorer = team, restorer

    def check(self, reader: CheckpointReader, folder: str) -> None:
        self._reader = reader
        self._order(folder, lambda: self._restorer.check(reader, folder))

    def load(self) -> None:
        self._order(_LOAD, self._restorer.load)

    def _order(self, order: str, work: Callable[[], None]) -> None:
        has_worked = False

        def own_part() -> None:
            nonlocal has_worked
            work()
            has_worked = True

        self._team.first(lambda: order)
        try:
            self._team.each(own_part)
        except (DamagedError, RemovedError) as error:
            if has_worked:
                raise confirmed(error, self._reader, "another worker", "worker 0") from None
            raise
