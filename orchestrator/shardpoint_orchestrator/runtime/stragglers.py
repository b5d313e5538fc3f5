"""Finding a worker that is steadily slower than the others, and the share of the time that goes to input."""

import statistics
from collections import deque
from collections.abc import Sequence

from shardpoint.protocol.messages import StepDone
from shardpoint_orchestrator.control.heartbeats import Straggler

_STEPS, _LEAST_STEPS = 40, 8
_STEADY_SHARE = 0.8  # of those steps, in which it must have been late
_LATE_SHARE, _LATE_SECONDS = 0.1, 0.005  # of a step, and at the least


class Stragglers:
    """Looks at the last steps of one attempt."""

    def __init__(self, hosts: Sequence[str]) -> None:
        self._hosts = hosts
        self._steps: deque[tuple[int, float, float, float]] = deque(maxlen=_STEPS)

    def add(self, reports: Sequence[StepDone]) -> None:
        """Takes one step's reports, by rank."""
        own = [one.own_seconds for one in reports]
        slowest = own.index(max(own))
        excess = own.pop(slowest) - statistics.median(own) if len(own) > 1 else 0.0
        seconds, waited = max(one.seconds for one in reports), max(one.input_seconds for one in reports)
        self._steps.append((slowest, excess, seconds, waited))

    def straggler(self) -> Straggler | None:
        if len(self._steps) < _LEAST_STEPS:
            return None
        usual = statistics.median(seconds for _, _, seconds, _ in self._steps)
        late = [
            (rank, excess) for rank, excess, _, _ in self._steps if excess > max(_LATE_SHARE * usual, _LATE_SECONDS)
        ]
        worker = statistics.mode(rank for rank, _ in late) if late else 0
        delays = [excess for rank, excess in late if rank == worker]
        if len(delays) < _STEADY_SHARE * len(self._steps):
            return None
        return Straggler(worker=worker, host=self._hosts[worker], seconds=statistics.median(delays), step_seconds=usual)

    def input_share(self) -> float | None:
        total = sum(seconds for _, _, seconds, _ in self._steps)
        return min(sum(waited for *_, waited in self._steps) / total, 1.0) if total else None
