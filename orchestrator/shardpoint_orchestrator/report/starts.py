"""Where the time went in each start and each recovery, from a run's events."""

from dataclasses import dataclass

from shardpoint_orchestrator.report.journal import Event

STAGES = {
    "noticing": "noticing",
    "processes": "processes",
    "imports": "imports",
    "function": "function before track",
    "restoring": "restoring",
    "first_step": "first step",
}
SETBACKS = ("failure", "retry", "rollback")


@dataclass(frozen=True)
class Start:
    """From the command's beginning, or from the last step before a setback, to the next finished step."""

    kind: str  # start, recovery or resize
    step: int  # that it went on from
    seconds: dict[str, float]  # by stage


def starts(events: list[Event]) -> list[Start]:
    """Attempts that fail before their first step count as `processes` of the one that gets there."""
    found: list[Start] = []
    kind, since, noticed, attempt = "start", 0.0, None, None
    for event in events:
        if event["kind"] == "start":
            kind, since, noticed, attempt = "start", event["time"], event["time"], None
        elif event["kind"] in (*SETBACKS, "search", "resize") and noticed is None:
            kind, noticed = "resize" if event["kind"] == "resize" else "recovery", event["time"]
        elif event["kind"] == "attempt":
            attempt = event if "entered" in event else None
        elif event["kind"] == "step":
            if attempt:
                found.append(Start(kind, attempt["step"], _stages(since, noticed or since, attempt, event["time"])))
            if attempt or noticed is None or kind == "start":  # else the report of a step has overtaken its failure
                kind, since, noticed, attempt = "recovery", event["time"], None, None
    return found


def _stages(since: float, noticed: float, attempt: Event, stepped: float) -> dict[str, float]:
    entered, restored = attempt["entered"], attempt["time"]
    waited = entered - noticed
    imports = sum(max(min(began, waited) - ended, 0) for began, ended in attempt["imports"])
    function = restored - attempt["restoring"] - entered
    seconds = noticed - since, waited - imports, imports, function, attempt["restoring"], stepped - restored
    return {stage: round(max(one, 0.0), 4) for stage, one in zip(STAGES, seconds, strict=True)}
