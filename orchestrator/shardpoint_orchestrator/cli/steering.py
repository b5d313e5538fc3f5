"""The commands that see and steer a live run. They need nothing but its store, and never claim it."""

import time
from datetime import UTC, datetime
from typing import Annotated

import typer

from shardpoint.errors import UsageError
from shardpoint.stores.store import open_store
from shardpoint_orchestrator import output
from shardpoint_orchestrator.cli.arguments import Json, Options, Run, show, target_of
from shardpoint_orchestrator.control import heartbeats, requests
from shardpoint_orchestrator.control import stacks as stacks_shown
from shardpoint_orchestrator.control.status import read_status, text
from shardpoint_orchestrator.report.logbook import LogReader

app = typer.Typer()


@app.command()
def status(run: Run, options: Options = None, as_json: Json = False) -> None:
    """Show whether a run is alive, how far it is, and what last went wrong."""
    found = read_status(open_store(*target_of(run, options)))
    show(as_json, found, text(found))


@app.command()
def save(run: Run, options: Options = None, as_json: Json = False) -> None:
    """Ask the live run for a checkpoint, and wait until it is committed."""
    answer = requests.ask(open_store(*target_of(run, options)), "save")
    show(as_json, answer._asdict(), f"Step {answer.saved_step} is saved")


@app.command()
def stop(run: Run, options: Options = None, as_json: Json = False) -> None:
    """Ask the live run to save and leave, and wait until it has. The same `shardpoint run` resumes."""
    answer = requests.ask(open_store(*target_of(run, options)), "stop")
    saved = "It had no step to save" if answer.saved_step is None else f"Step {answer.saved_step} is saved"
    show(as_json, answer._asdict(), f"The run has {answer.state}. {saved}")


@app.command()
def stacks(run: Run, options: Options = None, as_json: Json = False) -> None:
    """Show where each worker of the live run is, and whom the others wait for."""
    found = requests.ask_for_stacks(open_store(*target_of(run, options)))
    show(as_json, found.model_dump(), stacks_shown.text(found))


@app.command()
def logs(
    run: Run,
    worker: Annotated[int | None, typer.Option(min=0, metavar="N", help="Only what this worker printed.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on printing until the run has ended.")] = False,
    options: Options = None,
) -> None:
    """Print what the workers and the coordinator have printed, with the time in UTC."""
    store = open_store(*target_of(run, options))
    reader, has_any = LogReader(store), False
    while True:
        is_live = follow and any(one.is_live for one in heartbeats.current(store))  # first, so that no line is missed
        for entry in reader.new():
            has_any = True
            if worker in (None, entry.worker):
                who = "coordinator" if entry.worker is None else f"worker {entry.worker}"
                output.say(f"{datetime.fromtimestamp(entry.time, UTC):%m-%d %H:%M:%S} [{who}] {entry.text}")
        if not is_live:
            break
        time.sleep(1)
    if not has_any:
        raise UsageError(f"{store.url} has no logs. `shardpoint run` records them; a Checkpointer does not")
