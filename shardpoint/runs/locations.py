"""From what a user types to the checkpoint that it means."""

import os
import re
from typing import NamedTuple

from shardpoint.errors import StorageError, UsageError
from shardpoint.format.manifest import INDEX, MANIFEST, PREFIX
from shardpoint.format.records import CheckpointEntry, Folder
from shardpoint.format.safetensors import INDEX_SUFFIX, SUFFIX
from shardpoint.runs import retention
from shardpoint.runs.log import View, find_step, folders, read_log
from shardpoint.runs.reader import CheckpointReader, open_folder, open_foreign, open_safetensors
from shardpoint.stores.store import Options, Store, open_store
from shardpoint.stores.urls import Url, split_url

_SELECTOR = re.compile(r"(.+)@([0-9]{1,19}|best)", re.DOTALL)
_HINT = re.compile(r'^model_checkpoint_path:\s*"(?:.*[/\\])?(.*)"', re.MULTILINE)


class Located(NamedTuple):
    url: str  # of the folder that the prefix is relative to
    prefix: str
    reader: CheckpointReader
    damaged_records: tuple[str, ...] = ()


def _ours(url: str, store: Store, folder: str) -> Located:
    return Located(url, f"{folder}/{PREFIX}".lstrip("/"), open_folder(store, folder))


def _in_run(url: str, store: Store, view: View, selector: str | None) -> Located:
    return _ours(url, store, select(store, view, selector).folder)._replace(
        damaged_records=tuple(view.damaged.values())
    )


def _foreign(url: str, store: Store, prefix: str) -> Located:
    return Located(url, prefix, open_foreign(store, prefix))


def _safetensors(url: str, options: Options, *names: str) -> Located | None:
    """Opens the first of these files that the folder has."""
    store = open_store(url, options)
    return next((Located(url, name, open_safetensors(store, name)) for name in names if store.exists(name)), None)


def split_selector(location: Url) -> tuple[str, str | None]:
    """`RUN@STEP` and `RUN@best` as their two parts. Any other @ is literal."""
    match = _SELECTOR.fullmatch(os.fspath(location))
    return (match[1], match[2]) if match else (os.fspath(location), None)


def open_run(url: Url, options: Options) -> tuple[Store, View]:
    store = open_store(url, options)
    view = read_log(store)
    if not view.number:
        raise UsageError(f"there is no Shardpoint run at {store.url}")
    view.warn()
    return store, view


def select(store: Store, view: View, selector: str | None) -> CheckpointEntry:
    lineage = view.lineage()
    if selector not in (None, "best"):
        return find_step(store, view.record, int(selector))
    if view.record is None or not lineage:
        raise UsageError(f"the run {store.url} has no checkpoint yet")
    if selector is None:
        return lineage[-1]
    if view.record.best is None:
        raise UsageError(f"{store.url} has no best checkpoint, as it was not run with keep.best")
    for entry in retention.best(view.record.best)(lineage):
        return entry
    raise UsageError(f"no checkpoint of {store.url} has a finite value of {view.record.best.metric}")


def locate(location: Url, options: Options = None) -> Located:
    url, selector = split_selector(location)
    if selector is None:
        return _locate_plain(url, options)
    try:
        store, view = open_run(url, options)
    except UsageError:
        return _locate_plain(os.fspath(location), options)  # a folder whose own name ends that way
    return _in_run(url, store, view, selector)


def _locate_plain(url: str, options: Options) -> Located:
    store = open_store(url, options)
    parent, name = split_url(url)
    if name.endswith((SUFFIX, INDEX_SUFFIX)) and (found := _safetensors(parent, options, name, f"{name}.index.json")):
        return found
    try:
        names = store.names()
    except StorageError as error:
        if not isinstance(error.__cause__, NotADirectoryError):
            raise
        names = []
    if "log/" in names or folders(names):
        view = read_log(store)
        if view.number:
            view.warn()
            return _in_run(url, store, view, None)
    if Folder.parse(name):  # through its run, whose log can tell a removal from damage
        return _ours(parent, open_store(parent, options), name)
    if name.removesuffix(".index") == PREFIX and Folder.parse(split_url(parent)[1]):
        return _locate_plain(parent, options)
    if INDEX in names and MANIFEST in names:
        return _ours(url, store, "")
    if "saved_model.pb" in names or "saved_model.pbtxt" in names:
        return _foreign(url, store, "variables/variables")
    hint = _HINT.search(store.read("checkpoint", 1 << 24).decode(errors="replace")) if "checkpoint" in names else None
    prefixes = [name.removesuffix(".index") for name in names if name.endswith(".index")]
    if hint or len(prefixes) == 1:
        return _foreign(url, store, hint[1] if hint else prefixes[0])
    if prefixes:
        raise UsageError(f"{store.url} holds several checkpoints. Name one, such as {store.url_of(prefixes[-1])}")
    weights = [one for one in names if one.endswith(INDEX_SUFFIX)] or [one for one in names if one.endswith(SUFFIX)]
    if len(weights) > 1:
        raise UsageError(f"{store.url} holds several sets of safetensors. Name one, such as {store.url_of(weights[0])}")
    if found := _safetensors(url, options, *weights):
        return found
    if not parent.endswith(":/"):  # else it is a bucket, and no prefix
        beside, prefix = open_store(parent, options), name.removesuffix(".index")
        if beside.exists(f"{prefix}.index"):
            ours = prefix == PREFIX and beside.exists(MANIFEST)
            return _ours(parent, beside, "") if ours else _foreign(parent, beside, prefix)
        if found := _safetensors(parent, options, name + SUFFIX, name + INDEX_SUFFIX):  # as `export` was given it
            return found
    raise UsageError(f"there is no run, checkpoint or SavedModel at {store.url}")
