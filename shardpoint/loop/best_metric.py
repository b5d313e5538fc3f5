"""Noticing early that the metric of `keep.best` is not among those that a program logs."""

import difflib
import logging
from collections.abc import Collection

logger = logging.getLogger("shardpoint")


class BestMetric:
    def __init__(self, name: str | None) -> None:
        self.is_due = False  # the step under way has validated, so it probably logs all that the program ever does
        self._awaited = name
        self._seen: set[str] = set()

    def see(self, names: Collection[str]) -> None:
        """Takes what one step has logged."""
        awaited, is_due, self.is_due = self._awaited, self.is_due, False
        if awaited in names:
            self._awaited = None
        elif awaited and (is_due or not self._seen.issuperset(names)):
            self._seen.update(names)
            others = [name for name in self._seen if not awaited.endswith(f"_{name}")]  # val_accuracy is no typo
            if is_due or difflib.get_close_matches(awaited, others, cutoff=0.85):
                close = difflib.get_close_matches(awaited, self._seen, n=1)
                logger.warning(
                    "checkpoint.keep.best.metric is %s, which has not been logged so far. No best checkpoint is kept "
                    "until it is. %s", awaited,
                    f"Did you mean {close[0]}?" if close else f"There are: {', '.join(sorted(self._seen)) or 'none'}",
                )  # fmt: skip
                self._awaited = None
