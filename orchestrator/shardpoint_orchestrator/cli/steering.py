"""The commands that see and steer a live run. They need nothing but its store, and never claim it."""

import typer

from shardpoint.stores.store import open_store
from shardpoint_orchestrator.cli.arguments import Json, Options, Run, show, target_of
from shardpoint_orchestrator.control import requests
from shardpoint_orchestrator.control.status import read_status, text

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
