"""The commands that look after checkpoints. They import neither TensorFlow nor Ray."""

import contextlib
import dataclasses
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import typer

from shardpoint.errors import DamagedError, ShardpointError, UsageError
from shardpoint.format.replicas import EXTRA
from shardpoint.format.safetensors import SUFFIX
from shardpoint.runs import comparing, garbage, retention
from shardpoint.runs.copying import copy_checkpoint, step_of
from shardpoint.runs.locations import locate, open_run, select, split_selector
from shardpoint.runs.log import View, read_log, refuse_foreign
from shardpoint.runs.reader import CheckpointReader, open_folder
from shardpoint.runs.reading import describe
from shardpoint.runs.retention import Retention
from shardpoint.runs.writer import Writer
from shardpoint.stores.store import open_store
from shardpoint.stores.urls import split_url
from shardpoint_orchestrator import output
from shardpoint_orchestrator.cli.arguments import LOCATION_HELP, Fencing, Json, Location, Options, Run, show, target_of
from shardpoint_orchestrator.config.options import parse_options
from shardpoint_orchestrator.report import listing

app = typer.Typer()


@contextlib.contextmanager
def _progress(verb: str, total: int) -> Iterator[Callable[[int], None]]:
    if not sys.stderr.isatty():
        yield lambda count: None
        return
    from rich import progress
    from rich.console import Console

    columns = (verb, progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn())
    with progress.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(verb, total=total)
        yield lambda count: bar.advance(task, count)


def _bytes(reader: CheckpointReader) -> int:
    return sum(tensor.nbytes for tensor in reader.tensors.values())


@app.command("list")
def list_checkpoints(
    run: Run,
    options: Options = None,
    as_json: Json = False,
    everything: Annotated[
        bool, typer.Option("--all", help="Also those that were rolled back or found damaged.")
    ] = False,
) -> None:
    """List a run's committed checkpoints, oldest first."""
    store = open_store(*target_of(run, options))
    view = read_log(store)
    refuse_foreign(store, view)
    view.warn()
    live, abandoned = view.lineage(), view.record.abandoned() if view.record else []
    shown = sorted([*live, *(abandoned if everything else ())], key=lambda entry: entry.record)
    states = {entry.record: "damaged" if entry.damaged else "abandoned" for entry in abandoned}
    best = list(retention.best(view.record.best)(live))[:1] if view.record and view.record.best else []
    rows = [
        {
            **dataclasses.asdict(describe(store, entry)),
            "state": states.get(entry.record, "head" if entry is live[-1] else "kept"),
            "best": entry in best,
        }
        for entry in shown
    ]
    nothing = f"{store.url} has no checkpoints" if view.number else f"There is no run at {store.url}"
    text = listing.checkpoint_table(rows) if rows else nothing
    show(as_json, rows, text + f"\n{len(abandoned)} abandoned: see --all" * bool(abandoned and not everything))


@app.command()
def inspect(location: Location, options: Options = None, as_json: Json = False) -> None:
    """Show what a checkpoint holds."""
    contents = listing.contents(locate(*target_of(location, options)).reader)
    show(as_json, contents, "" if as_json else listing.tree(contents))


@app.command()
def verify(location: Location, options: Options = None, as_json: Json = False) -> None:
    """Check every byte of a checkpoint. Exits 3 on damage."""
    url, storage_options = target_of(location, options)
    checked, problems = 0, []
    try:
        located = locate(url, storage_options)
        url, checked, problems = located.reader.files.url, _bytes(located.reader), list(located.damaged_records)
        with _progress("Verifying", checked) as advance:
            problems += located.reader.verify(advance)
    except DamagedError as error:
        problems.append(str(error))
    if as_json or not problems:
        result = {"location": url, "ok": not problems, "size": checked, "problems": problems}
        show(as_json, result, f"{url} is whole: {output.size(checked)} checked")
    if problems:
        raise DamagedError("\n".join(problems))


@app.command()
def diff(
    a: Annotated[str, typer.Argument(metavar="A", help=LOCATION_HELP)],
    b: Annotated[str, typer.Argument(metavar="B")],
    options: Options = None,
    as_json: Json = False,
) -> None:
    """Show which tensors differ, and by how much. Exits 3 if any does."""
    left, right = (locate(*target_of(location, options)).reader for location in (a, b))
    names = {**listing.names(right), **listing.names(left)}
    with _progress("Comparing", _bytes(left)) as advance:
        found = sorted(comparing.differences(left, right, names, advance), key=lambda one: one.key.startswith(EXTRA))
    count = len(comparing.compared_keys(left, right))
    result = {"equal": not found, "tensors": count, "differences": list(map(dataclasses.asdict, found))}
    show(as_json, result, listing.difference_lines(found, count))
    if found:
        raise typer.Exit(3)


@app.command()
def copy(
    location: Location,
    new_run: Annotated[str, typer.Argument(metavar="NEW_RUN", help="A path or URL with no checkpoints.")],
    step: Annotated[
        int | None, typer.Option(min=0, max=1 << 62, help="The steps that a TensorFlow checkpoint has trained.")
    ] = None,
    options: Options = None,
    as_json: Json = False,
    fencing: Fencing = True,
) -> None:
    """Make a verified copy of one checkpoint, as a new run that resumes from it."""
    located = locate(*target_of(location, options))
    source, store = located.reader, open_store(*target_of(new_run, options))
    if source.manifest and step is not None:
        raise UsageError("--step is for a checkpoint that TensorFlow wrote. One of Shardpoint's knows its own")
    step = step_of(source, located.prefix) if step is None else step
    with _progress("Copying and verifying", 2 * _bytes(source)) as advance:
        info = describe(store, copy_checkpoint(source, Writer(store, Retention(), fencing), step, advance))
    show(as_json, dataclasses.asdict(info), f"Copied step {step} ({output.size(info.size)}) to {store.url}")


@app.command()
def export(
    location: Location,
    out: Annotated[str, typer.Argument(metavar="OUT", help="A path or URL. It gets .safetensors, unless it has that.")],
    include: Annotated[
        list[str] | None, typer.Option(metavar="RULE", help="Only this path, such as model/encoder; !PATH leaves out.")
    ] = None,
    options: Options = None,
    as_json: Json = False,
) -> None:
    """Write a checkpoint's weights as safetensors. An optimizer is left out unless it is included."""
    from shardpoint.runs import weights

    url, storage_options = target_of(location, options)
    if not out or out.endswith("/"):
        raise UsageError(f"OUT names a file and not a folder, such as {out}model")
    folder, name = split_url(out.removesuffix(SUFFIX) + SUFFIX)
    is_same_kind = out.partition("://")[0] == url.partition("://")[0]
    store = open_store(folder, storage_options if is_same_kind else parse_options(options or ()))
    reader = locate(url, storage_options).reader
    keys = weights.choose(reader, tuple(include or ()))
    size = sum(reader.tensors[key].nbytes for key in keys.values())
    with _progress("Exporting", size) as advance:
        files = list(map(store.url_of, weights.write(reader, keys, store, name.removesuffix(SUFFIX), advance)))
    text = f"Wrote {len(keys)} tensors ({output.size(size)}) of {reader.files.url} to {', '.join(files)}"
    show(as_json, {"files": files, "size": size, "keys": keys}, text)


@app.command()
def rollback(
    location: Annotated[str, typer.Argument(metavar="RUN@STEP", help="Or RUN@best.")],
    options: Options = None,
    as_json: Json = False,
    fencing: Fencing = True,
) -> None:
    """Make an older checkpoint the one that resumes. This stops a writer that is running."""
    target, storage_options = target_of(location, options)
    url, selector = split_selector(target)
    if selector is None:
        raise UsageError("say which checkpoint to go back to: RUN@STEP or RUN@best")
    store, view = open_run(url, storage_options)
    entry = select(store, view, selector)
    reader = open_folder(store, entry.folder)
    with _progress("Verifying", _bytes(reader)) as advance:
        if problems := reader.verify(advance):
            raise DamagedError(f"step {entry.step} is damaged, so nothing was changed: {problems[0]}")
    writer = Writer(store, Retention(), fencing)
    writer.claim()
    if all(listed.folder != entry.folder for listed in writer.record.checkpoints):
        raise ShardpointError(f"the run's writer removed step {entry.step} just before it was stopped")
    writer.move_head(entry)
    writer.tidy()
    abandoned = [other.step for other in writer.record.abandoned()]
    text = f"{store.url} now resumes from step {entry.step}. {len(abandoned)} abandoned, kept until `gc --abandoned`"
    show(as_json, {"step": entry.step, "abandoned": abandoned}, text)


@app.command()
def gc(
    run: Run,
    options: Options = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    abandoned: Annotated[
        bool, typer.Option("--abandoned", help="Also what was rolled back or damaged. This stops a running writer.")
    ] = False,
    as_json: Json = False,
    fencing: Fencing = True,
) -> None:
    """Remove what failed saves have left behind. Safe beside a running writer."""
    store, view = open_run(*target_of(run, options))
    given_up = [entry.folder for entry in view.record.abandoned()] if abandoned and view.record else []
    if given_up and not dry_run:
        writer = Writer(store, Retention(), fencing)
        writer.claim()
        writer.drop_abandoned()
        if writer.record.finished is not None:
            writer.finish(writer.record.finished)  # so that followers still see the run's end
        view = View(writer.record.number, writer.record, {}, store.names())
    found = garbage.find_garbage(store, view)
    if not dry_run:
        garbage.collect(store, found)
    folders = sorted({*found.folders, *given_up})
    verb = "Would remove" if dry_run else "Removed"
    lines = [
        *(f"{verb} {folder}" for folder in folders),
        *(f"{verb} the unfinished upload of {p}" for p, _ in found.uploads),
    ]
    result = {"dry_run": dry_run, "folders": folders, "uploads": [path for path, _ in found.uploads]}
    staying = len(view.record.abandoned()) if view.record and not abandoned else 0
    hint = f"\n{staying} abandoned, which only --abandoned removes" * bool(staying)
    show(as_json, result, ("\n".join(lines) or "Nothing to remove") + hint)


@app.command()
def report(
    run: Run,
    options: Options = None,
    as_json: Json = False,
    html: Annotated[bool, typer.Option("--html", help="Write one self-contained page.")] = False,
    page: Annotated[
        Path | None, typer.Argument(metavar="[PAGE]", help="Where --html writes; report.html by default.")
    ] = None,
) -> None:
    """Show where a run's time went."""
    from shardpoint_orchestrator.report import account as reports
    from shardpoint_orchestrator.report.journal import read_events
    from shardpoint_orchestrator.report.page import render

    if page and not html:
        raise UsageError("a second argument is the page to write, and needs --html")
    store, _ = open_run(*target_of(run, options))
    with tempfile.TemporaryDirectory(prefix="shardpoint-report-") as folder:
        account = reports.account(read_events(store), store.url, Path(folder))
        show(as_json, reports.summary(account) if as_json else None, reports.text(account))
        rendered = render(account) if html else ""
    if html:
        page = page or Path("report.html")
        try:
            page.write_text(rendered, "utf-8")
        except OSError as error:
            raise ShardpointError(f"cannot write {page}: {error.strerror}") from None
        output.complain(f"Wrote {page}")
