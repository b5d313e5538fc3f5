"""Where a run's time went, from its events."""

import statistics
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from shardpoint.errors import UsageError
from shardpoint_orchestrator.output import size
from shardpoint_orchestrator.report.curves import Curve
from shardpoint_orchestrator.report.journal import Event
from shardpoint_orchestrator.report.listing import table
from shardpoint_orchestrator.report.starts import SETBACKS, STAGES, Start, Starts

PARTS = {
    "useful": "useful steps",
    "redone": "steps done again",
    "saving": "saving",
    "recovering": "recovering",
    "starting": "starting",
    "other": "other",
}
_LISTED_VALUES = 50_000  # of each metric, in JSON
_MARKED_CHECKPOINTS = 2000


@dataclass
class Span:
    """Holds one attempt, in seconds of the run's own clock, which stands still between commands."""

    begin: float
    end: float
    workers: int
    step: int
    source: str


class Account:
    """Adds up a run's events one at a time. It keeps the values of the steps in a folder."""

    def __init__(self, run: str, folder: Path) -> None:
        self.run = run
        self.seconds = dict.fromkeys(PARTS, 0.0)
        self.curves: dict[str, Curve] = {}  # by metric: each step's latest value
        self.steps_redone = 0
        self.attempts: list[Span] = []
        self.counts = Counter[str]()  # of the events, by kind
        self.marks: list[Event] = []  # setbacks and resizes, with `at` on that clock
        self.checkpoints: deque[Event] = deque(maxlen=_MARKED_CHECKPOINTS)  # the same, of the newest
        self.wall = 0.0
        self._folder = folder
        self.steps = Curve(folder / "steps")  # each one's seconds, or 0 for an attempt's first
        self._starts = Starts()
        self.standby: dict[str, Any] | None = None  # the last that got ready
        self.input_seconds = self.step_seconds = 0.0  # of the steps that have recorded both
        self.stragglers: dict[int, dict[str, Any]] = {}  # by rank
        self.interval: dict[str, Any] | None = None  # the last that was chosen
        self._firsts: list[_FirstStep] = []
        self._previous: float | None = None
        self._idle_since, self._idle_as, self._is_first = 0.0, "starting", True

    @property
    def starts(self) -> list[Start]:
        return self._starts.found

    def see(self, event: Event) -> None:
        kind = event["kind"]
        if kind != "start" and self._previous is not None:
            self.wall += max(event["time"] - self._previous, 0)
        self._previous = event["time"]
        self.counts[kind] += 1
        self._starts.see(event)
        if kind == "start":
            self._idle_since, self._idle_as = self.wall, "starting"
        elif kind == "attempt":
            self._begin_attempt(event)
        elif kind == "standby":
            self.standby = {name: event[name] for name in ("where", "seconds", "memory")}
        elif kind == "straggler":
            self.stragglers[event["worker"]] = _fields(event)
        elif kind == "interval":
            self.interval = _fields(event)
        elif kind == "step":
            self._add_step(event)
        elif kind == "logs" and self.steps.last_step >= 0:
            self._add_logs(self.steps.last_step, event["logs"])
        elif kind in (*SETBACKS, "skip", "resize", "checkpoint"):
            (self.checkpoints if kind == "checkpoint" else self.marks).append({**event, "at": self.wall})

    def _begin_attempt(self, event: Event) -> None:
        steps, seconds = self.steps.drop_after(event["step"])
        self.steps_redone += steps
        self.seconds["redone"] += seconds
        for curve in self.curves.values():
            curve.drop_after(event["step"])
        for first in (first for first in self._firsts if first.step > event["step"]):
            first.part = "redone"
        self.attempts.append(Span(self.wall, self.wall, event["workers"], event["step"], event["source"]))
        self._is_first = True

    def _add_step(self, event: Event) -> None:
        if self._is_first:
            idle = self.wall - self._idle_since
            self._firsts.append(_FirstStep(event["step"], event["seconds"], idle, self._idle_as))
        else:
            self.seconds["saving"] += event["waited"]
            self.input_seconds += event.get("input", 0.0)
            self.step_seconds += event["seconds"] * ("input" in event)
        self.steps.add(event["step"], 0.0 if self._is_first else event["seconds"])
        self._add_logs(event["step"], event["logs"])
        self._idle_since, self._idle_as, self._is_first = self.wall, "recovering", False
        for span in self.attempts[-1:]:
            span.end = self.wall

    def _add_logs(self, step: int, logs: dict[str, float | None]) -> None:
        for name, value in logs.items():
            if name not in self.curves:
                self.curves[name] = Curve(self._folder / str(len(self.curves)))
            self.curves[name].add(step, value)

    def finish(self) -> None:
        """Tracing makes a first step long. What it takes beyond a typical step is part of starting or recovering."""
        usual = [seconds for _, seconds in self.steps.sample(_LISTED_VALUES) if seconds]
        typical = statistics.median(usual or [first.seconds for first in self._firsts] or [0.0])
        for first in self._firsts:
            self.seconds[first.part] += (seconds := min(first.seconds, typical))
            self.seconds[first.idle_as] += max(first.idle - seconds, 0)
        self.seconds["useful"] += sum(float(rows[:, 1].sum()) for rows in self.steps.chunks())
        self.seconds["other"] = max(self.wall - sum(self.seconds.values()), 0)


def _fields(event: Event) -> dict[str, Any]:
    return {name: value for name, value in event.items() if name not in ("kind", "time")}


@dataclass
class _FirstStep:
    step: int
    seconds: float
    idle: float  # from the step before it, or from the command's start, to its own end
    idle_as: str
    part: str = "useful"


def account(events: Iterable[Event], run: str, folder: Path) -> Account:
    """The result needs the empty `folder` for as long as it is used."""
    result = Account(run, folder)
    for event in events:
        result.see(event)
    if not result.counts:
        raise UsageError(f"{run} has no events. `shardpoint run` records them; a Checkpointer does not")
    result.finish()
    return result


def share(account: Account, part: str) -> float:
    return account.seconds[part] / account.wall if account.wall else 0.0


def summary(account: Account) -> dict[str, Any]:
    return {
        "run": account.run,
        "wall_seconds": account.wall,
        "seconds": {part: account.seconds[part] for part in PARTS},
        "useful_share": share(account, "useful"),
        "steps": len(account.steps),
        "steps_redone": account.steps_redone,
        "attempts": len(account.attempts),
        "failures": account.counts["failure"],
        "retries": account.counts["retry"],
        "rollbacks": account.counts["rollback"],
        "checkpoints": account.counts["checkpoint"],
        "starts": [asdict(start) for start in account.starts],
        "standby": account.standby,
        "input_share": account.input_seconds / account.step_seconds if account.step_seconds else None,
        "stragglers": list(account.stragglers.values()),
        "interval": account.interval,
        "metrics": {name: curve.sample(_LISTED_VALUES) for name, curve in account.curves.items() if len(curve)},
    }


def duration(seconds: float) -> str:
    return (
        f"{seconds:.1f} s"
        if seconds < 600
        else f"{seconds / 60:.1f} min"
        if seconds < 36_000
        else f"{seconds / 3600:.1f} h"
    )


def headline(account: Account) -> str:
    return (
        f"{len(account.steps):,} steps in {duration(account.wall)}. Attempts: {len(account.attempts)}, failures: "
        f"{account.counts['failure']}, retries: {account.counts['retry']}, rollbacks: {account.counts['rollback']}, "
        f"checkpoints: {account.counts['checkpoint']}, steps done again: {account.steps_redone}"
    )


def stage_rows(account: Account) -> list[list[str]]:
    kinds = {one.kind: [start for start in account.starts if start.kind == one.kind] for one in account.starts}
    rows = [["median seconds", *(f"{kind} ({len(of_kind)})" for kind, of_kind in kinds.items())]]
    for stage, label in STAGES.items():
        rows.append([label, *(f"{statistics.median(s.seconds[stage] for s in some):.2f}" for some in kinds.values())])
    return rows


def remarks(account: Account) -> list[str]:
    reasons = Counter(start.restarted_as for start in account.starts if start.restarted_as)
    in_place = [bool(start.survivors) for start in account.starts if start.kind != "start"]
    lines = [f"In place: {in_place.count(True)}. By a restart of all workers: {in_place.count(False)}"] * bool(in_place)
    lines += [f"  {count}, as {reason}" for reason, count in reasons.most_common()]
    if standby := account.standby:
        cost = f"It was ready in {duration(standby['seconds'])}, and takes {size(standby['memory'])}"
        lines.append(f"A standby waits where {standby['where']}. {cost}")
    if account.step_seconds:
        lines.append(f"Waiting for input takes {account.input_seconds / account.step_seconds:.0%} of the steps' time")
    lines += [f"From about step {one['step']}, {slowness(one)}" for one in account.stragglers.values()]
    return lines + (_reasoning(account.interval) if account.interval else [])


def slowness(straggler: Mapping[str, Any]) -> str:
    delay, step = (f"{straggler[name]:.2g} s" for name in ("seconds", "step_seconds"))
    return (
        f"worker {straggler['worker']} on {straggler['host']} is slower than the others, by {delay} in a step of {step}"
    )


def _reasoning(choice: Mapping[str, Any]) -> list[str]:
    return [
        f"checkpoint.every: auto has chosen an interval of {duration(choice['seconds'])}",
        f"  A save takes {choice['upload']:.2f} s, and costs training {choice['cost']:.2f} s",
        f"  Failures that needed a checkpoint: {choice['failures']} in {duration(choice['trained'])}. With one in a "
        f"day assumed before, that is one in {duration(choice['between_failures'])}",
        "  Least time is lost at the root of twice the cost times that. It stays between a minute and an hour, and "
        "above four saves' time",
    ]


def text(account: Account) -> str:
    rows = [[label, duration(account.seconds[part]), f"{share(account, part):.1%}"] for part, label in PARTS.items()]
    stages = ["", table(stage_rows(account), right=range(1, 4))] if account.starts else []
    return "\n".join([account.run, headline(account), table(rows, right=(1, 2)), *stages, *remarks(account)])
