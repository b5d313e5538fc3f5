"""The arguments that the commands on a store share, and their two kinds of output."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from shardpoint.runs.locations import split_selector
from shardpoint.stores.urls import local_path
from shardpoint_orchestrator import output
from shardpoint_orchestrator.config.options import parse_options

LOCATION_HELP = "A run, RUN@STEP, RUN@best, a TensorFlow checkpoint, a SavedModel, or a config file."
Location = Annotated[str, typer.Argument(metavar="LOCATION", help=LOCATION_HELP)]
Run = Annotated[str, typer.Argument(metavar="RUN", help="A run's path or URL, or its config file.")]
Options = Annotated[
    list[str] | None, typer.Option("--storage-option", metavar="KEY=VALUE", help="For fsspec, such as endpoint_url=...")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Fencing = Annotated[bool, typer.Option(help="Off for a store that cannot create a file only if it is absent.")]


def target_of(location: str, pairs: list[str] | None) -> tuple[str, dict[str, Any]]:
    """A config file stands for its run, with its storage options."""
    path, selector = split_selector(location)
    options = parse_options(pairs or ())
    if not path.lower().endswith((".yaml", ".yml")) or not local_path(path) or os.path.isdir(path):
        return location, options
    from shardpoint_orchestrator.config.file import ConfigFile

    checkpoint = ConfigFile.read(Path(path)).checkpoint()
    return checkpoint.url + f"@{selector}" * bool(selector), {**checkpoint.storage_options, **options}


def show(as_json: bool, data: Any, text: str) -> None:
    if as_json:
        print(json.dumps(data, indent=2, default=lambda time: time.isoformat()))
    else:
        output.say(text)
