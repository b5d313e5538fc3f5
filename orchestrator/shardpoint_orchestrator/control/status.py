"""What `shardpoint status` shows: the newest heartbeat, put together with the log."""

import time
from datetime import UTC, datetime
from typing import Any

from shardpoint.runs.log import View, read_log, refuse_foreign
from shardpoint.stores.store import Store
from shardpoint_orchestrator.control import heartbeats
from shardpoint_orchestrator.control.heartbeats import CommandStatus, State
from shardpoint_orchestrator.report.account import duration, slowness
from shardpoint_orchestrator.report.listing import table


def read_status(store: Store) -> dict[str, Any]:
    beat = next(iter(heartbeats.current(store)), None)
    view = read_log(store)
    refuse_foreign(store, view)
    view.warn()
    head, state = next(reversed(view.lineage()), None), _state(beat, view)
    saved = head.step if head else None
    live = beat if beat and beat.is_live else None
    reached = beat.step if beat and state not in ("stopped", "finished") else None
    step, rate = max(reached or 0, saved or 0), live.rate if live else None
    failure = beat.failure if beat else None
    return {
        "run": store.url,
        "state": state,
        "step": step,
        "steps": beat.steps if beat else None,
        "steps_per_second": rate,
        "seconds_left": max(live.steps - step, 0) / rate if live and live.steps and rate else None,
        "saved_step": saved,
        "saved_seconds_ago": _ago(head.time) if head else None,
        "workers": len(live.hosts) if live else 0,
        "hosts": live.hosts if live else [],
        "straggler": live.straggler.model_dump() if live and live.straggler else None,
        "input_share": live.input_share if live else None,
        "coordinator": beat.coordinator if beat else None,
        "heard_seconds_ago": _ago(beat.time) if beat else None,
        "last_failure": failure and {**failure.model_dump(), "time": datetime.fromtimestamp(failure.time, UTC)},
    }


def _state(beat: CommandStatus | None, view: View) -> State:
    """The log knows better of a rollback, and of a coordinator that died just after it had recorded the finish."""
    is_finished = view.record is not None and view.record.finished is not None
    if beat is None or beat.state == "finished":
        return "finished" if is_finished else "stopped" if view.number else "new"
    has_finished_since = view.record is not None and view.record.kind == "finish" and 0 < beat.claim < view.number
    return "finished" if beat.state == "lost" and has_finished_since else beat.state


def _ago(then: float) -> float:
    return round(max(time.time() - then, 0), 1)


def text(status: dict[str, Any]) -> str:
    if status["state"] == "new":
        return f"{status['run']} is new: no run has been started there"
    rows = [
        ["State", status["state"]],
        ["Step", f"{status['step']}" + f" of {status['steps']}" * bool(status["steps"])],
    ]
    if rate := status["steps_per_second"]:
        left = "" if status["seconds_left"] is None else f", {duration(status['seconds_left'])} left"
        rows.append(["Rate", (f"{rate:,.1f} steps a second" if rate >= 1 else f"{1 / rate:,.1f} s a step") + left])
    if status["input_share"] is not None:
        rows.append(["Input", f"{status['input_share']:.0%} of a step is spent waiting for it"])
    if status["straggler"]:
        rows.append(["Straggler", slowness(status["straggler"])])
    if status["saved_step"] is None:
        rows.append(["Checkpoint", "none"])
    else:
        rows.append(["Checkpoint", f"step {status['saved_step']}, {duration(status['saved_seconds_ago'])} ago"])
    if status["coordinator"]:
        rows.append(["Coordinator", f"{status['coordinator']}, heard {duration(status['heard_seconds_ago'])} ago"])
    for number, host in enumerate(dict.fromkeys(status["hosts"])):
        ranks = ", ".join(str(rank) for rank, other in enumerate(status["hosts"]) if other == host)
        rows.append(["Workers" * (not number), f"{'ranks' if ',' in ranks else 'rank'} {ranks} on {host}"])
    if failure := status["last_failure"]:
        first, *rest = failure["cause"].splitlines() or [""]
        when = f"at step {failure['step']}, {failure['time']:%Y-%m-%d %H:%M:%S} UTC"
        rows += [["Last failure", f"{when}: {first}"], *(["", line] for line in rest[-1:])]
    return f"{status['run']}\n{table(rows)}"
