"""The command line. Each command imports what it needs, so that the quick ones stay quick."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

from shardpoint.errors import DamagedError, ShardpointError, UsageError
from shardpoint_orchestrator import output
from shardpoint_orchestrator.cli import steering, tools
from shardpoint_orchestrator.config.secrets import redactor, secrets_in
from shardpoint_orchestrator.runtime.signals import INTERRUPTED, InterruptedRunError

app = typer.Typer(
    help="Train TensorFlow on Ray, and lose nothing.",
    epilog="Exit codes: 0 done, 1 failed, 2 bad usage or config, 3 damage or a difference, 75 interrupted and saved.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ConfigPath = Annotated[Path, typer.Argument(metavar="CONFIG", help="The run's YAML file.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Overrides a key, such as workers.count=3.")
]


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("shardpoint"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
def init() -> None:
    """Write a config and a training function into the current folder."""
    templates = [Path(__file__).parent / "templates" / name for name in ("run.yaml", "train.py")]
    for template in templates:
        if os.path.lexists(template.name):
            raise UsageError(f"{template.name} is already here. Move it away, or use an empty folder")
    try:
        for template in templates:
            Path(template.name).write_bytes(template.read_bytes())
    except OSError as error:
        raise ShardpointError(f"cannot write {error.filename}: {error.strerror}") from None
    output.say("Wrote run.yaml and train.py. Next: shardpoint run run.yaml")


@app.command()
def run(
    config: ConfigPath,
    overrides: Overrides = None,
    exit_zero_on_stop: Annotated[
        bool,
        typer.Option(
            "--exit-zero-on-stop",
            help="Exit with 0 after `shardpoint stop`, for a scheduler that restarts on any other code.",
        ),
    ] = False,
    debug: Annotated[
        bool,
        typer.Option("--debug", help="Run the function as one worker in this process. The real run is only read."),
    ] = False,
    set_from: Annotated[Path | None, typer.Option(hidden=True)] = None,
) -> None:
    """Train, or resume. Joins the Ray cluster in RAY_ADDRESS, or else starts a private one."""
    from shardpoint_orchestrator.config.file import ConfigFile
    from shardpoint_orchestrator.runtime.launch import launch

    submitted = json.loads(set_from.read_bytes()) if set_from else []
    file = ConfigFile.read(config, [*submitted, *(overrides or ())])
    if debug:
        from shardpoint_orchestrator.runtime.debug import debug as run_here

        output.end_as_python_does()
        output.mask_streams()
        run_here(file)
        return
    try:
        launch(file, file.resolve())
    except InterruptedRunError as interruption:
        if not (exit_zero_on_stop and interruption.was_asked):
            raise


@app.command()
def submit(
    config: ConfigPath,
    address: Annotated[str, typer.Option(metavar="URL", help="Ray's dashboard, such as http://head:8265.")],
    overrides: Overrides = None,
    wait: Annotated[bool, typer.Option(help="Follow the log, and exit with the job's result.")] = True,
) -> None:
    """Run a config as a Ray job."""
    from shardpoint_orchestrator.cli.submit import submit_job

    raise typer.Exit(submit_job(config, overrides or [], address, wait))


@app.command()
def drill(config: ConfigPath, overrides: Overrides = None) -> None:
    """Find out whether the program really resumes. Exits with 3 if a kill or a resize changes its result."""
    from shardpoint_orchestrator.config.file import ConfigFile
    from shardpoint_orchestrator.drill.runs import drill as run_drill

    raise typer.Exit(0 if run_drill(ConfigFile.read(config, overrides or ())) else 3)


@app.command("config")
def show_config(config: ConfigPath, overrides: Overrides = None) -> None:
    """Check a config and print it resolved, as JSON, with secrets masked."""
    from shardpoint_orchestrator.config.file import ConfigFile
    from shardpoint_orchestrator.config.program import doubt_about

    file = ConfigFile.read(config, overrides or ())
    resolved = file.resolve()
    if doubt := doubt_about(resolved.train, file.folder):
        output.complain(f"warning: {file.origin(('train',))}: train: {doubt}")
    output.say(json.dumps(redactor.data(resolved.model_dump(mode="json")), indent=2, sort_keys=True))


@app.command()
def schema() -> None:
    """Print the config's JSON Schema, for editors."""
    from shardpoint.protocol.config import json_schema

    print(json.dumps(json_schema(), indent=2))


app.add_typer(steering.app)
app.add_typer(tools.app)


def main() -> None:
    output.print_log()
    redactor.learn(secrets_in(dict(os.environ)))
    code = 0
    try:
        app(prog_name="shardpoint")
    except SystemExit as end:
        code = int(end.code or 0)
    except InterruptedRunError:
        code = INTERRUPTED
    except ShardpointError as error:
        output.complain(f"error: {error}")
        code = 2 if isinstance(error, UsageError) else 3 if isinstance(error, DamagedError) else 1
    output.end(code)
