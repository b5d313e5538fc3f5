"""Which checkpoints stay. A policy picks from the head's lineage, oldest first; what any policy picks is kept."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from shardpoint.format.manifest import Metrics, Mode
from shardpoint.format.records import Best, CheckpointEntry, Keep, Record

Policy = Callable[[list[CheckpointEntry]], Iterable[CheckpointEntry]]


def last(count: int) -> Policy:
    return lambda lineage: lineage[-count:]


def every(steps: int) -> Policy:
    """Gives the first checkpoint at or after each multiple, since saves on a timer seldom land on one."""

    def pick(lineage: list[CheckpointEntry]) -> Iterable[CheckpointEntry]:
        firsts = {entry.step // steps: entry for entry in reversed(lineage)}
        return [entry for period, entry in firsts.items() if period or entry.step == 0]

    return pick


def best(rule: Best) -> Policy:
    """Gives the best first. Of equals, the earlier wins."""

    def pick(lineage: list[CheckpointEntry]) -> Iterable[CheckpointEntry]:
        scored = [entry for entry in lineage if rule.cost(entry.metrics) < math.inf]
        return sorted(scored, key=lambda entry: rule.cost(entry.metrics))[: rule.count]

    return pick


def last_finite(lineage: list[CheckpointEntry]) -> Iterable[CheckpointEntry]:
    return [entry for entry in lineage if entry.finite][-1:]


@dataclass(frozen=True)
class Retention:
    last: int = 3
    every: int | None = None
    best: Best | None = None
    until: int = 0  # as in Keep
    left_out: frozenset[str] = frozenset()  # which of the first three the user has not given

    @property
    def stored(self) -> Keep:
        return Keep(last=self.last, every=self.every, until=self.until)

    def directed(self, mode: Mode | None) -> "Retention":
        """Takes the direction that the workers have found, where the config has none."""
        return replace(self, best=self.best.model_copy(update={"mode": mode})) if self.best and mode else self

    def over(self, record: Record | None) -> "Retention":
        """Takes what was left out from the run's log, so that nothing goes that was kept on purpose."""
        if record is None or not record.lineage():
            return self
        found = replace(self, best=record.best) if "best" in self.left_out else self
        if not (names := self.left_out - {"best"}):
            return found
        if record.keep:
            return replace(found, until=record.keep.until, **{name: getattr(record.keep, name) for name in names})
        return replace(found, until=record.number) if found.dropped(record.lineage()) else found

    def dropped(self, lineage: list[CheckpointEntry]) -> set[int]:
        """Gives the records to remove. Saving a step again replaces it, unless that loses something."""
        *earlier, head = lineage
        counted = [*(entry for entry in earlier if entry.place != head.place), head]
        picked = [*last(self.last)(counted), *last_finite(lineage), *(e for e in earlier if e.record <= self.until)]
        if self.every:
            picked += every(self.every)(counted)
        if self.best:
            again = [entry for entry in earlier if entry.place == head.place]
            picked += best(self.best)([*counted, *again])
        return {entry.record for entry in lineage} - {entry.record for entry in picked}

    def may_precede(self, lineage: list[CheckpointEntry], place: tuple[int, int]) -> list[CheckpointEntry]:
        """Gives those that may be the last before the head once `place` is committed, whatever its metrics are."""
        others = [number for number, entry in enumerate(lineage) if entry.place != place]
        return lineage[others[-1] :] if others and self.last > 1 else lineage

    def would_rank(self, known: Iterable[Metrics], metrics: Metrics) -> bool:
        """Tells whether a checkpoint with these metrics would be among the best."""
        if self.best is None:
            return False
        cost = self.best.cost(metrics)
        return cost < math.inf and sum(self.best.cost(other) <= cost for other in known) < self.best.count
