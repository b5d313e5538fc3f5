"""A folder on a local or mounted disk. fsspec's own neither syncs nor creates atomically."""

import contextlib
import errno
import io
import os
import re
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path

from shardpoint.errors import UsageError
from shardpoint.stores.backend import Bytes, NoCreateError, Readable

DRAFT = re.compile(r"\.(.+)\.[0-9a-f]{8}\.tmp")  # what a write of the named file leaves if it is killed
_BUFFER_BYTES = 32 << 10  # for small tensors. A larger read goes past it
_NO_LINKS = {errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EMLINK, errno.EXDEV}
_NO_RENAMES = {errno.EPERM, errno.ENOTSUP, errno.ENOSYS}
_PASSING = {errno.ESTALE, errno.EAGAIN, errno.EINTR, errno.ETIMEDOUT}  # from network mounts


class LocalBackend:
    remote = False
    links = True

    def __init__(self, root: str) -> None:
        self._root = Path(root)

    def size(self, path: str) -> int:
        return (self._root / path).stat().st_size

    def version(self, path: str) -> str:
        status = (self._root / path).stat()
        return f"{status.st_size}/{status.st_mtime_ns}"

    @contextlib.contextmanager
    def open(self, path: str, start: int, size: int) -> Iterator[Readable]:
        with io.BufferedReader(io.FileIO(self._root / path), _BUFFER_BYTES) as file:
            file.seek(start)
            yield file

    def write(self, path: str, data: Bytes) -> None:
        self._publish(self._root / path, data, _rename)

    def create(self, path: str, data: bytes) -> None:
        self._publish(self._root / path, data, _link)

    def copy(self, source: str, path: str, size: int) -> None:
        target = self._root / path
        _make_folder(target.parent)
        os.link(self._root / source, target)  # the manifest's write syncs the folder

    def inode(self, path: str) -> int:
        return (self._root / path).stat().st_ino

    def _publish(self, target: Path, data: Bytes, move: Callable[[Path, Path], None]) -> None:
        _make_folder(target.parent)
        draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}.tmp")
        try:
            with open(draft, "xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            move(draft, target)
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()
        _sync_folder(target.parent)

    def names(self, folder: str) -> list[str]:
        try:
            with os.scandir(self._root / folder) as entries:
                return [entry.name + "/" * entry.is_dir() for entry in entries]
        except FileNotFoundError:
            return []

    def delete(self, path: str) -> None:
        try:
            (os.rmdir if path.endswith("/") else os.unlink)(self._root / path)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTEMPTY):
                raise

    def uploads(self) -> Iterator[tuple[str, str]]:
        return iter(())

    def abort(self, path: str, upload: str) -> None:
        raise FileNotFoundError(path)

    def passing(self, error: Exception) -> bool:
        return isinstance(error, OSError) and error.errno in _PASSING

    def throttled(self, error: Exception) -> bool:
        return False


def _link(draft: Path, target: Path) -> None:
    try:
        os.link(draft, target)
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        spare = draft.with_name(draft.name[:-12] + secrets.token_hex(4) + ".tmp")
        _rename(draft, spare)  # doing without fencing would be no help if this fails too
        spare.unlink()
        raise NoCreateError("its file system has no hard links") from error


def _rename(draft: Path, target: Path) -> None:
    try:
        os.replace(draft, target)
    except OSError as error:
        if error.errno not in _NO_RENAMES:
            raise
        raise UsageError(
            f"the file system of {target.parent} cannot rename a file, so it cannot hold a run. If it is a mounted "
            "bucket, give the bucket's own URL, such as s3://bucket/run"
        ) from error


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
        _sync_folder(folder.parent)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some mounts cannot sync a folder
            raise
    finally:
        os.close(descriptor)
