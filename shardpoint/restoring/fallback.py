"""Resuming in a script's own process, which has to go on with its variables after it has rejected a checkpoint.

A run needs none of this, because it replaces the workers that have read such a checkpoint.
"""

import contextlib
import functools
from collections.abc import Iterable

from shardpoint.adapters import private
from shardpoint.errors import DamagedError
from shardpoint.format.records import CheckpointEntry
from shardpoint.group.rank import rank_of
from shardpoint.objects.walk import walk
from shardpoint.plan.rules import Rules
from shardpoint.restoring.restore import Restore
from shardpoint.runs.reader import CheckpointReader, open_folder
from shardpoint.runs.writer import Writer


class Restorer:
    """Checks and loads each checkpoint that `resume` tries."""

    def __init__(self, root: object, rules: Rules, writer: Writer) -> None:
        self._root, self._rules, self._writer = root, rules, writer
        self.live = walk(root)
        self.rank = rank_of(self.live)
        self.restore: Restore | None = None
        self._folder = ""
        self._overwritten: dict[str, object] = {}  # by label: variables that were assigned before all was verified

    def check(self, reader: CheckpointReader, folder: str) -> None:
        self.restore, self._folder = Restore(self._root, self.live, reader, self.rank, self._rules), folder

    def load(self) -> None:
        assert self.restore is not None
        replaceable = functools.partial(self._also_in_older, self.restore.reader.tensors)
        self.restore.load_before_fallback(replaceable, self._overwritten)

    def _also_in_older(self, keys: Iterable[str]) -> set[str]:
        """There may be thousands of older checkpoints, so it looks at the one before and at the smallest."""
        lineage = (self._writer.look() if self.rank.number else self._writer.record).lineage()
        older = lineage[: next((n for n, entry in enumerate(lineage) if entry.folder == self._folder), 0)]
        chosen: list[CheckpointEntry] = [older[-1], min(reversed(older), key=lambda entry: entry.size)] if older else []
        common = set(keys)
        for folder in {entry.folder for entry in chosen}:
            with contextlib.suppress(DamagedError):
                common &= open_folder(self._writer.store, folder).tensors.keys()
        return common

    def require_no_remains(self) -> None:
        """Raises if a variable holds something of a rejected checkpoint all the same."""
        for label, variable in self._overwritten.items():
            if self.restore and private.restored_at(variable) != self.restore.uid:
                raise DamagedError(
                    f"{label} was overwritten from a damaged checkpoint, and the one that is resumed instead has no "
                    "value for it. The damage is recorded now, so run the program again"
                )
