"""Where a run's time went, from its events."""

import statistics
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

from shardpoint.errors import UsageError
from shardpoint_orchestrator.report.journal import Event
from shardpoint_orchestrator.report.listing import table
from shardpoint_orchestrator.report.starts import SETBACKS, STAGES, Start, starts

PARTS = {
    "useful": "useful steps",
    "redone": "steps done again",
    "saving": "saving",
    "recovering": "recovering",
    "starting": "starting",
    "other": "other",
}


@dataclass
class Span:
    """One attempt, in seconds of the run's own clock, which stands still between commands."""

    begin: float
    end: float
    workers: int
    step: int
    source: str


@dataclass
class Account:
    run: str
    seconds: Counter[str] = field(default_factory=Counter)
    steps: list[Event] = field(default_factory=list)  # one for each, the latest
    steps_redone: int = 0
    attempts: list[Span] = field(default_factory=list)
    marks: list[Event] = field(default_factory=list)  # setbacks, resizes and checkpoints, with `at` on that clock
    wall: float = 0.0
    starts: list[Start] = field(default_factory=list)


def account(events: list[Event], run: str) -> Account:
    if not events:
        raise UsageError(f"{run} has no events. `shardpoint run` records them; a Checkpointer does not")
    result = Account(run, starts=starts(events))
    seconds: dict[str, float] = result.seconds  # type: ignore[assignment]
    typical = statistics.median([event["seconds"] for event in events if event["kind"] == "step"] or [0.0])
    previous, idle_since, idle_as, is_first = events[0]["time"], 0.0, "starting", True
    for event in events:
        kind = event["kind"]
        result.wall += 0 if kind == "start" else max(event["time"] - previous, 0)
        previous, now = event["time"], result.wall
        if kind == "start":
            idle_since, idle_as = now, "starting"
        elif kind == "attempt":
            while result.steps and result.steps[-1]["step"] > event["step"]:
                seconds["redone"] += result.steps.pop()["seconds"]
                result.steps_redone += 1
            result.attempts.append(Span(now, now, event["workers"], event["step"], event["source"]))
            is_first = True
        elif kind == "step":
            if is_first:  # tracing, which makes it long, is part of starting
                event = {**event, "seconds": min(event["seconds"], typical)}
                seconds[idle_as] += max(now - idle_since - event["seconds"], 0)
            else:
                seconds["saving"] += event["waited"]
            result.steps.append(event)
            idle_since, idle_as, is_first = now, "recovering", False
            result.attempts[-1].end = now
        elif kind == "logs" and result.steps:
            result.steps[-1] = {**result.steps[-1], "logs": {**result.steps[-1]["logs"], **event["logs"]}}
        elif kind in (*SETBACKS, "skip", "resize", "checkpoint"):
            result.marks.append({**event, "at": now})
    seconds["useful"] = sum(step["seconds"] for step in result.steps)
    seconds["other"] = max(result.wall - sum(seconds.values()), 0)
    return result


def count(account: Account, kind: str) -> int:
    return sum(mark["kind"] == kind for mark in account.marks)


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
        "failures": count(account, "failure"),
        "retries": count(account, "retry"),
        "rollbacks": count(account, "rollback"),
        "checkpoints": count(account, "checkpoint"),
        "starts": [asdict(start) for start in account.starts],
        "metrics": metrics(account),
    }


def metrics(account: Account) -> dict[str, list[tuple[int, float | None]]]:
    """By name: each step's latest value."""
    curves: dict[str, list[tuple[int, float | None]]] = {}
    for event in account.steps:
        for name, value in event["logs"].items():
            curves.setdefault(name, []).append((event["step"], value))
    return curves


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
        f"{count(account, 'failure')}, retries: {count(account, 'retry')}, rollbacks: {count(account, 'rollback')}, "
        f"checkpoints: {count(account, 'checkpoint')}, steps done again: {account.steps_redone}"
    )


def stage_rows(account: Account) -> list[list[str]]:
    """A heading, and a row for each stage: its median over each kind of start."""
    kinds = {one.kind: [start for start in account.starts if start.kind == one.kind] for one in account.starts}
    rows = [["median seconds", *(f"{kind} ({len(of_kind)})" for kind, of_kind in kinds.items())]]
    for stage, label in STAGES.items():
        rows.append([label, *(f"{statistics.median(s.seconds[stage] for s in some):.2f}" for some in kinds.values())])
    return rows


def text(account: Account) -> str:
    rows = [[label, duration(account.seconds[part]), f"{share(account, part):.1%}"] for part, label in PARTS.items()]
    stages = ["", table(stage_rows(account), right=range(1, 4))] if account.starts else []
    return "\n".join([account.run, headline(account), table(rows, right=(1, 2)), *stages])
