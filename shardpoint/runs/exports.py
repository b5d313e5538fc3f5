"""A SavedModel's files to and from a store. The graph is written last, so where it is there, all the rest is.

A store cannot replace several files at once. So an export over another is first written whole into a folder inside it,
its stage. Only then are the old files touched. While the top has no graph, readers take the newest whole stage.
"""

import contextlib
import mmap
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from shardpoint.errors import MissingError, RemovedError, UsageError
from shardpoint.plan.reads import REQUEST_BYTES
from shardpoint.stores.local import DRAFT
from shardpoint.stores.store import Store
from shardpoint.stores.swap import swap
from shardpoint.stores.threads import REMOTE_THREADS, in_parallel

_GRAPH = "saved_model.pb"
_FOLDERS = ("variables", "assets", "assets.extra")
_DATA = "variables/variables.data-"
_STAGE = re.compile(r"\.export-([0-9]{1,9})/")


def publish(folder: str, store: Store) -> None:
    current = _current(store)
    _remove_stages(store, but=current)
    if current is None:
        _install(folder, store, "")
        return
    stage = f".export-{max(_stages(store), default=0) + 1}/"
    try:
        _install(folder, store, stage)
    except Exception:
        with contextlib.suppress(Exception):  # a full disk should get its room back
            _remove_stages(store, but=current)
        raise
    if not _swapped(store, stage):
        _install(folder, store, "")
        _remove_stages(store, but=None)


def _stages(store: Store) -> dict[int, str]:
    return {int(match[1]): name for name in store.names() if (match := _STAGE.fullmatch(name))}


def _current(store: Store) -> str | None:
    stages = [stage for _, stage in sorted(_stages(store).items(), reverse=True)]
    return next((within for within in ("", *stages) if store.exists(within + _GRAPH)), None)


def _install(folder: str, store: Store, within: str) -> None:
    files = [path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file()]

    def write(name: str) -> None:
        with open(Path(folder, name), "rb") as file:
            size = Path(folder, name).stat().st_size
            data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)) if size else b""
            store.write(within + name, data)

    store.delete(within + _GRAPH)
    for inside in {"variables/", *(name[: name.rfind("/") + 1] for name in files)}:
        for name in store.names((within + inside).rstrip("/")):
            draft = DRAFT.fullmatch(name)
            meant = inside + (draft[1] if draft else name)
            if meant.startswith(_DATA) or (draft and meant in files):
                store.delete(within + inside + name)
    in_parallel(write, [name for name in files if name != _GRAPH], REMOTE_THREADS)
    write(_GRAPH)


def _swapped(store: Store, stage: str) -> bool:
    """On a disk the stage takes the folder's place in one step, so that TensorFlow's own readers never see a gap."""
    if store.backend.remote:
        return False
    top = Path(store.url).resolve()
    if _holds_more(top, stage):
        return False
    beside = top.with_name(f".{top.name}.export")
    shutil.rmtree(beside, ignore_errors=True)
    try:
        if Path.cwd().is_relative_to(top):
            return False
        shutil.copymode(top, top / stage)
        (top / stage).rename(beside)
    except OSError:  # it is a mount point, or its parent is not ours
        return False
    if not swap(beside, top):
        beside.rename(top / stage)
        return False
    shutil.rmtree(beside, ignore_errors=True)
    return True


def _holds_more(top: Path, stage: str) -> bool:
    """Tells whether there is anything that the new export does not replace. It may be the user's."""
    names = (path.relative_to(top).as_posix() for path in top.rglob("*"))
    others = (name for name in names if not (_STAGE.match(f"{name}/") or name.startswith(_DATA) or name == "assets"))
    return not all((top / stage / name).exists() for name in others)


def _remove_stages(store: Store, but: str | None) -> None:
    for stage in _stages(store).values():
        if stage != but:
            store.delete(stage + _GRAPH)
            in_parallel(store.delete, list(files_under(store, stage[:-1])), REMOTE_THREADS)
            for folder in (f"{stage}variables/", f"{stage}assets/", stage):
                store.delete(folder)


def fetch(store: Store, folder: str) -> None:
    within = _current(store)
    if within is None:
        raise UsageError(f"there is no SavedModel at {store.url}, or its export has not finished")
    graph, index = within + _GRAPH, f"{within}variables/variables.index"

    def read(name: str) -> None:
        path = Path(folder, name.removeprefix(within))
        path.parent.mkdir(parents=True, exist_ok=True)
        download(store, name, path)

    def versions() -> list[str]:
        """The graph is asked for first and last: it is absent for as long as an export replaces the rest."""
        return [store.version(name) for name in (graph, index, graph)]

    try:
        before = versions()
        files = [name for top in _FOLDERS for name in files_under(store, within + top)]
        in_parallel(read, [graph, *files], REMOTE_THREADS)
        if versions() == before:
            return
    except MissingError as error:
        if store.exists(graph) and not store.exists(index):
            raise UsageError(f"the SavedModel at {store.url} has no variables/variables.index") from error
    raise RemovedError(f"the SavedModel at {store.url} was replaced while it was being read. Load it again")


def download(store: Store, name: str, path: Path) -> None:
    size = store.size(name)
    with open(path, "wb") as file:
        for start in range(0, size, REQUEST_BYTES):
            file.write(store.read_range(name, start, min(REQUEST_BYTES, size - start)))


def files_under(store: Store, folder: str) -> Iterator[str]:
    for name in store.names(folder):
        if name.endswith("/") and name not in ("/", "./", "../"):  # in a bucket these are keys like any other
            yield from files_under(store, f"{folder}/{name[:-1]}")
        elif not name.endswith("/") and name not in (".", ".."):
            yield f"{folder}/{name}"
