"""Removing what no record lists."""

import logging
import re
from dataclasses import dataclass

from shardpoint.errors import StorageError
from shardpoint.format.records import Folder
from shardpoint.runs.log import View, folders
from shardpoint.stores.local import DRAFT
from shardpoint.stores.store import Store
from shardpoint.stores.threads import REMOTE_THREADS, in_parallel

logger = logging.getLogger("shardpoint")

_FILE = re.compile(r"state\.index|state\.data-\d+-of-\d+|manifest\.json")


@dataclass(frozen=True)
class Garbage:
    folders: list[str]
    uploads: list[tuple[str, str]]


def is_garbage(folder: Folder, view: View) -> bool:
    """A folder above the newest record may yet be committed. One at or below it never can be."""
    listed = view.record is not None and any(entry.folder == str(folder) for entry in view.record.checkpoints)
    return folder.record <= view.number and not listed and folder.record not in view.spared()


def garbage_folders(view: View) -> list[str]:
    return [str(folder) for folder in folders(view.names) if is_garbage(folder, view)]


def find_garbage(store: Store, view: View) -> Garbage:
    try:
        begun = [(Folder.parse(path.partition("/")[0]), path, upload) for path, upload in store.uploads()]
    except StorageError as error:  # listing them is a right over the whole bucket, which many lack
        logger.warning("%s. They stay, unless a lifecycle rule of the bucket aborts them", error)
        begun = []
    # A listed folder is whole, so an upload into it is left over from a try that failed.
    uploads = [(path, upload) for folder, path, upload in begun if folder and folder.record <= view.number]
    return Garbage(garbage_folders(view), uploads)


def _is_ours(name: str) -> bool:
    draft = DRAFT.fullmatch(name)
    return bool(_FILE.fullmatch(draft[1] if draft else name))


def remove_folder(store: Store, folder: str) -> None:
    """Deletes our files by their exact names, and nothing else that someone has put there."""
    in_parallel(store.delete, [f"{folder}/{name}" for name in store.names(folder) if _is_ours(name)], REMOTE_THREADS)
    store.delete(f"{folder}/")


def collect(store: Store, garbage: Garbage) -> None:
    for folder in garbage.folders:
        remove_folder(store, folder)
    for path, upload in garbage.uploads:
        store.abort(path, upload)
