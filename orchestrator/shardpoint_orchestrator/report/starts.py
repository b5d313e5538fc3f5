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
    kind: str  # start, recovery or resize
    step: int  # that it went on from
    seconds: dict[str, float]  # by stage
    survivors: int = 0  # the workers that kept running. With none, all were restarted
    restarted_as: str | None = None  # why, if that is known


class Starts:
    """Attempts that fail before their first step count as `processes` of the one that gets there."""

    def __init__(self) -> None:
        self.found: list[Start] = []
        self._begin("start", 0.0, None)

    def _begin(self, kind: str, since: float, noticed: float | None) -> None:
        self._kind, self._since, self._noticed = kind, since, noticed
        self._attempt: Event | None = None
        self._reason: str | None = None

    def see(self, event: Event) -> None:
        kind, time, attempt = event["kind"], event["time"], self._attempt
        if kind == "start":
            self._begin("start", time, time)
        elif kind in (*SETBACKS, "search", "resize") and self._noticed is None:
            self._kind, self._noticed = "resize" if kind == "resize" else "recovery", time
        elif kind == "restart":
            self._reason = event["cause"]
        elif kind == "attempt":
            self._attempt = event if "entered" in event else None
        elif kind == "step":
            if attempt:
                stages = _stages(self._since, self._noticed or self._since, attempt, time)
                self.found.append(Start(self._kind, attempt["step"], stages, attempt.get("survivors", 0), self._reason))
            if attempt or self._noticed is None or self._kind == "start":  # else it has overtaken its step's failure
                self._begin("recovery", time, None)


def _stages(since: float, noticed: float, attempt: Event, stepped: float) -> dict[str, float]:
    entered, restored = attempt["entered"], attempt["time"]
    waited = entered - noticed
    imports = sum(max(min(began, waited) - ended, 0) for began, ended in attempt["imports"])
    function = restored - attempt["restoring"] - entered
    seconds = noticed - since, waited - imports, imports, function, attempt["restoring"], stepped - restored
    return {stage: round(max(one, 0.0), 4) for stage, one in zip(STAGES, seconds, strict=True)}
