"""How often to take snapshots, for `snapshot_every: auto`."""

import math
import statistics
from typing import NamedTuple

_TIME_SHARE = 0.02
_STEPS, _COSTS = 21, 3  # that are remembered
_FIRST_USES = 3  # are not counted: they pay for each buffer's pages, and for the one copy of what is frozen


class Pace(NamedTuple):
    """Finds the period, in steps, at which snapshots take their share of the time and no more."""

    period: int = 1
    steps: tuple[float, ...] = ()
    costs: tuple[float, ...] = ()
    snapshots: int = 0

    def after(self, step_seconds: float, snapshot_seconds: float) -> "Pace":
        period, steps, costs, snapshots = self
        steps = (*steps, step_seconds)[-_STEPS:]
        snapshots += bool(snapshot_seconds)
        if snapshot_seconds and snapshots > _FIRST_USES:
            costs = (*costs, snapshot_seconds)[-_COSTS:]
        if costs:
            wanted = math.ceil(statistics.median_low(costs) / (_TIME_SHARE * max(statistics.median(steps), 1e-6)))
            if not 0.5 * period < wanted <= period:  # a change costs a sync point, so small gains are passed up
                period = math.ceil(wanted * 1.2) if wanted > 1 else 1
        return Pace(period, steps, costs, snapshots)
