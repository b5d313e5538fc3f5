"""How often to take snapshots, for `snapshot_every: auto`."""

import math
import statistics
from collections import deque
from collections.abc import Sequence

from shardpoint.training.protocol import StepDone
from shardpoint_workers.messages import GENERATIONS

_TIME_SHARE = 0.02
_MESSAGE_SECONDS = 0.001  # to tell the coordinator of one


class Pace:
    """The period, in steps, at which snapshots take their share of the time and no more."""

    def __init__(self) -> None:
        self.period = 1
        self._steps: deque[float] = deque(maxlen=21)
        self._costs: deque[float] = deque(maxlen=5)

    def observe(self, reports: Sequence[StepDone]) -> None:
        self._steps.append(reports[0].seconds)
        if cost := max(report.snapshot_seconds for report in reports):
            self._costs.append(cost)
        if len(self._costs) > GENERATIONS:  # the first use of each buffer pays for its pages
            cost = statistics.median_low(list(self._costs)[-3:]) + _MESSAGE_SECONDS
            wanted = math.ceil(cost / (_TIME_SHARE * max(statistics.median(self._steps), 1e-6)))
            if not 0.5 * self.period < wanted <= self.period:  # a change costs a meeting, so small gains are passed up
                self.period = math.ceil(wanted * 1.2) if wanted > 1 else 1
