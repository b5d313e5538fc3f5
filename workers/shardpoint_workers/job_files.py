"""The files that a job's function writes at relative paths. Ray deletes its folder, so they are kept in RUN/files/.

Each node has one copy of the folder, and in it a hidden note of what its workers have sent or fetched.
"""

import contextlib
import fcntl
import functools
import glob
import json
import logging
import mmap
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import NamedTuple

from crc32c import crc32c

from shardpoint.errors import MissingError, StorageError
from shardpoint.runs.exports import download, files_under
from shardpoint.stores.store import Store
from shardpoint.stores.threads import REMOTE_THREADS, in_background, in_parallel

logger = logging.getLogger("shardpoint")

_IN_RUN = "files"
_ORIGINS = "files/.origins"  # the `origin` of each stored file that has one
_NOTE = ".shardpoint-files"
_PATIENCE = 30.0  # seconds, after which training goes on beside the upload


class _Note(NamedTuple):
    look: list[int] = []  # the file's size and time here, when it was last sent or fetched
    version: str | None = None  # in the store
    origin: str | None = None  # the checksum of the file of that name that came with the job


Notes = dict[str, _Note]


class JobFiles:
    def __init__(self, folder: Path) -> None:
        """It must be made before any of the program runs on this node, as it takes what is there for the job's own."""
        self._folder, self._has_fetched = folder, False
        self._pending: Future[None] | None = None
        with self._notes():
            pass

    def fetch(self, store: Store) -> None:
        """Brings the files that workers on other nodes, or of earlier jobs, have written."""
        self._store, self._began, self._has_fetched = store, time.time_ns(), False
        self.keep()

    def keep(self, is_last: bool = False) -> None:
        """Sends what has changed. A store that is away holds up only the last call, which raises if that fails."""
        if self._pending and not self._pending.done() and not is_last:
            return
        self._pending = in_background(self._exchange)
        if is_last:
            self._pending.result()
        elif wait([self._pending], _PATIENCE).done and (error := self._pending.exception()):
            logger.warning("the files that the function writes are not kept for now: %s", error)

    def _exchange(self) -> None:
        try:
            with self._notes() as notes:
                if not self._has_fetched:
                    self._fetch(notes)
                    self._has_fetched = True
                self._send(notes)
        except OSError as error:
            raise StorageError(f"cannot keep the files of {self._folder}: {error}") from error

    @contextlib.contextmanager
    def _notes(self) -> Iterator[Notes]:
        path = self._folder / _NOTE
        with open(path.with_suffix(".lock"), "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            before = path.read_text() if path.exists() else ""
            notes = {name: _Note(*note) for name, note in json.loads(before or "{}").items()}
            for name, look in () if before else self._scan().items():
                notes[name] = _Note(look, None, str(crc32c((self._folder / name).read_bytes())))
            try:
                yield notes
            finally:
                if (text := json.dumps(notes)) != before:
                    _replace(path, lambda draft: draft.write_text(text))

    def _scan(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for top, folders, names in os.walk(self._folder):
            folders[:] = [name for name in folders if not name.startswith(".") and name != "__pycache__"]
            for path in (Path(top, name) for name in names if not name.startswith(".")):
                with contextlib.suppress(FileNotFoundError):
                    found |= {path.relative_to(self._folder).as_posix(): _look(path)} if path.is_file() else {}
        return found

    def _fetch(self, notes: Notes) -> None:
        def bring(stored: str) -> None:
            name = stored.removeprefix(f"{_IN_RUN}/")
            path, note = self._folder / name, notes.get(name, _Note())
            with contextlib.suppress(MissingError):
                if note.origin and self._store.read(f"{_ORIGINS}/{name}").decode() != note.origin:
                    return  # the user has changed it since
                version = self._store.version(stored)
                is_in_use = os.path.realpath(path) in open_files or (path.exists() and _look(path)[1] > self._began)
                if note.version != version and not is_in_use:
                    _replace(path, functools.partial(download, self._store, stored))
                    notes[name] = note._replace(look=_look(path), version=version)

        open_files = _open_files()  # A standby or a newcomer fetches while other workers run.
        in_parallel(bring, [one for one in files_under(self._store, _IN_RUN) if "/." not in one], REMOTE_THREADS)

    def _send(self, notes: Notes) -> None:
        def upload(name: str) -> None:
            with contextlib.suppress(FileNotFoundError), tempfile.TemporaryFile(dir=self._folder) as copy:
                with open(self._folder / name, "rb") as file:  # the program may go on writing it
                    shutil.copyfileobj(file, copy)
                copy.flush()
                data = memoryview(mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ)) if copy.tell() else b""
                self._store.write(f"{_IN_RUN}/{name}", data)
                if origin := notes.get(name, _Note()).origin:
                    self._store.write(f"{_ORIGINS}/{name}", origin.encode())
                notes[name] = _Note(now[name], self._store.version(f"{_IN_RUN}/{name}"), origin)

        now = self._scan()
        if changed := [name for name in now if notes.get(name, _Note()).look != now[name]]:
            in_parallel(upload, changed, REMOTE_THREADS)
            logger.info(
                "The files that the function writes in the job's folder are kept in %s", self._store.url_of(_IN_RUN)
            )
        for name in notes.keys() - now.keys():
            with contextlib.suppress(MissingError):
                if notes[name].version and notes[name].version == self._store.version(f"{_IN_RUN}/{name}"):
                    self._store.delete(f"{_IN_RUN}/{name}")
            del notes[name]


def _open_files() -> set[str]:
    found = set()
    for link in glob.glob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            found.add(os.readlink(link))
    return found


def _look(path: Path) -> list[int]:
    return [(status := path.stat()).st_size, status.st_mtime_ns]


def _replace(path: Path, write: Callable[[Path], object]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write(draft := path.with_name(f".{path.name}.draft"))
    draft.replace(path)
