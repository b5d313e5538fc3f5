"""The time between two saves, for `checkpoint.every: auto`.

Saving every T seconds at a cost of C loses C/T of the time, and a failure every M seconds loses T/2M of it. The sum is
least where T is the root of 2CM (Young, 1974). Snapshots serve most failures, so only the others count.
"""

import math
import statistics
import time
from collections import deque
from typing import NamedTuple

SHORTEST_SECONDS, _LONGEST_SECONDS = 60.0, 3600.0
_PRIOR_SECONDS = 86_400.0  # A run counts as having had one such failure in this time, before it began.
_UPLOAD_SHARE = 0.25  # of the time, at the most
_STEPS, _SAVES = 10_000, 5


class Choice(NamedTuple):
    seconds: float
    cost: float  # by which a save delays training
    upload: float  # that it takes in all
    between_failures: float
    failures: int
    trained: float


class Interval:
    def __init__(self) -> None:
        self._steps: deque[tuple[float, float]] = deque(maxlen=_STEPS)  # when each ended, and what it took
        self._saves: deque[tuple[float, float]] = deque(maxlen=_SAVES)  # the cost and the length of each
        self._pending: tuple[float, float] | None = None  # when the last save began, and its length

    def stepped(self, seconds: float) -> None:
        self._steps.append((time.monotonic(), seconds))

    def saved(self, seconds: float) -> None:
        self._pending = time.monotonic() - seconds, seconds

    def choose(self, trained: float, failures: int) -> Choice | None:
        """Gives a new choice once after each save, whose cost is what the steps since have taken beyond the usual."""
        if self._pending is None:
            return None
        (began, length), self._pending = self._pending, None
        usual = statistics.median([seconds for _, seconds in self._steps] or [0.0])
        self._saves.append((max(sum(seconds - usual for ended, seconds in self._steps if ended > began), 0.0), length))
        cost, upload = (statistics.median_low(values) for values in zip(*self._saves, strict=True))
        between = (trained + _PRIOR_SECONDS) / (failures + 1)
        best = max(math.sqrt(2 * cost * between), upload / _UPLOAD_SHARE, SHORTEST_SECONDS)
        return Choice(min(best, _LONGEST_SECONDS), cost, upload, between, failures, trained)
