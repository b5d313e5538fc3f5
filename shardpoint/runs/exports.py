"""A SavedModel's files to and from a store. The graph is written last, so where it is there, all the rest is."""

import mmap
from collections.abc import Iterator
from pathlib import Path

from shardpoint.errors import MissingError, RemovedError, UsageError
from shardpoint.plan.reads import REQUEST_BYTES
from shardpoint.stores.store import Store
from shardpoint.stores.threads import REMOTE_THREADS, in_parallel

_GRAPH = "saved_model.pb"
_FOLDERS = ("variables", "assets", "assets.extra")


def publish(folder: str, store: Store) -> None:
    files = [path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file()]

    def write(name: str) -> None:
        with open(Path(folder, name), "rb") as file:
            size = Path(folder, name).stat().st_size
            store.write(name, memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)) if size else b"")

    store.delete(_GRAPH)
    in_parallel(write, [name for name in files if name != _GRAPH], REMOTE_THREADS)
    for name in store.names("variables"):
        if name.startswith("variables.data-") and f"variables/{name}" not in files:
            store.delete(f"variables/{name}")
    write(_GRAPH)


def fetch(store: Store, folder: str) -> None:
    if _GRAPH not in store.names():
        raise UsageError(f"there is no SavedModel at {store.url}, or its export has not finished")

    def read(name: str) -> None:
        size, path = store.size(name), Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "wb") as file:
            for start in range(0, size, REQUEST_BYTES):
                file.write(store.read_range(name, start, min(REQUEST_BYTES, size - start)))

    def versions() -> list[str]:
        """The graph is asked for first and last: it is absent for as long as an export replaces the rest."""
        return [store.version(name) for name in (_GRAPH, "variables/variables.index", _GRAPH)]

    try:
        before = versions()
        in_parallel(read, [_GRAPH, *(name for top in _FOLDERS for name in _files_under(store, top))], REMOTE_THREADS)
        if versions() == before:
            return
    except MissingError as error:
        if store.exists(_GRAPH) and not store.exists("variables/variables.index"):
            raise UsageError(f"the SavedModel at {store.url} has no variables/variables.index") from error
    raise RemovedError(f"the SavedModel at {store.url} was replaced while it was being read. Load it again")


def _files_under(store: Store, folder: str) -> Iterator[str]:
    for name in store.names(folder):
        if name.endswith("/") and name not in ("/", "./", "../"):  # in a bucket these are keys like any other
            yield from _files_under(store, f"{folder}/{name[:-1]}")
        elif not name.endswith("/") and name not in (".", ".."):
            yield f"{folder}/{name}"
