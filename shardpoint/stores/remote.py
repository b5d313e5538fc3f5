"""Any fsspec file system, through those of its calls that are literal and hide no denial."""

import contextlib
import io
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import fsspec

from shardpoint.plan.reads import REQUEST_BYTES
from shardpoint.stores.backend import Bytes, Readable

_SLOWEST_BYTES_A_SECOND = 1 << 20
_LASTING = (FileNotFoundError, FileExistsError, PermissionError, TypeError, ValueError, NotImplementedError)


class FsspecBackend:
    remote = True
    links = False

    def __init__(self, url: str, options: dict[str, Any], timeout: float) -> None:
        self.fs, root = fsspec.url_to_fs(url, **{**options, "use_listings_cache": False, "skip_instance_cache": True})
        self._root = root.rstrip("/")
        self._timeout = timeout

    def _full(self, path: str) -> str:
        return f"{self._root}/{path}".rstrip("/")

    def _call(self, method: str, *args: object, nbytes: int = 0, **kwargs: object) -> Any:
        """Calls with a deadline, where the file system is asynchronous and so can be given one."""
        if not self.fs.async_impl:
            return getattr(self.fs, method)(*args, **kwargs)
        return self._in_time(getattr(self.fs, f"_{method}"), *args, nbytes=nbytes, **kwargs)

    def _in_time(self, call: Callable[..., Awaitable[Any]], *args: object, nbytes: int = 0, **kwargs: object) -> Any:
        timeout = self._timeout + nbytes / _SLOWEST_BYTES_A_SECOND
        return fsspec.asyn.sync(self.fs.loop, call, *args, timeout=timeout, **kwargs)

    def _info(self, path: str) -> dict[str, Any]:
        return dict(self._call("info", self._full(path)))

    def size(self, path: str) -> int:
        return int(self._info(path)["size"])

    def version(self, path: str) -> str:
        info = self._info(path)
        return "/".join(str(info.get(key)) for key in ("size", "etag", "generation", "mtime", "created"))

    @contextlib.contextmanager
    def open(self, path: str, start: int, size: int) -> Iterator[Readable]:
        yield _Ranges(self, path, start, start + size)

    def read_range(self, path: str, start: int, stop: int) -> bytes:
        return bytes(self._call("cat_file", self._full(path), start=start, end=stop, nbytes=stop - start))

    def write(self, path: str, data: Bytes) -> None:
        self._put(path, bytes(data), "overwrite")

    def create(self, path: str, data: bytes) -> None:
        try:
            self._put(path, data, "create")
        except OSError:  # not every library calls a failed condition FileExistsError
            if self._call("exists", self._full(path)):
                raise FileExistsError(path) from None
            raise

    def copy(self, source: str, path: str, size: int) -> int | None:
        raise NotImplementedError("fsspec does not say whether a copy stays on the server, or appears whole")

    def inode(self, path: str) -> int:
        raise NotImplementedError

    def _put(self, path: str, data: bytes, mode: str) -> None:
        if not self.fs.async_impl:  # object stores have no folders, and would take this to mean a bucket
            self.fs.makedirs(self._full(path).rpartition("/")[0], exist_ok=True)
        self._call("pipe_file", self._full(path), data, mode=mode, nbytes=len(data))

    def names(self, folder: str) -> list[str]:
        full = self._full(folder)
        try:
            entries = self._call("ls", full, detail=True)
        except FileNotFoundError:
            if self.fs.async_impl:  # an absent bucket looks the same, and must not pass for an empty run
                self._call("info", full.partition("/")[0])
            return []
        inside = (entry for entry in entries if entry["name"].strip("/") != full.strip("/"))
        return [entry["name"].rstrip("/").rpartition("/")[2] + "/" * (entry["type"] == "directory") for entry in inside]

    def delete(self, path: str) -> None:
        if not path.endswith("/"):
            with contextlib.suppress(FileNotFoundError):
                self._call("rm_file", self._full(path))
        else:
            self._remove_folder(path)

    def _remove_folder(self, path: str) -> None:
        if not self.fs.async_impl:
            with contextlib.suppress(OSError):
                self.fs.rmdir(self._full(path))

    def uploads(self) -> Iterator[tuple[str, str]]:
        return iter(())  # fsspec has no call for them; GCS and Azure let theirs expire

    def abort(self, path: str, upload: str) -> None:
        raise FileNotFoundError(path)

    def passing(self, error: Exception) -> bool:
        if status := self._status(error):
            return status >= 500 or status in (408, 409, 429)
        return not isinstance(error, _LASTING) and not str(error).startswith("Forbidden")  # how gcsfs says 403

    def throttled(self, error: Exception) -> bool:
        return self._status(error) in (429, 503)

    def _status(self, error: Exception) -> int | None:
        status = getattr(error, "status_code", None) or getattr(error, "code", None)
        return status if isinstance(status, int) else None


class _Ranges:
    def __init__(self, backend: FsspecBackend, path: str, start: int, stop: int) -> None:
        self._backend, self._path, self._position, self._stop = backend, path, start, stop
        self._held = io.BytesIO()

    def readinto(self, buffer: memoryview, /) -> int:
        count = self._held.readinto(buffer)
        if count or self._position >= self._stop:
            return count
        stop = min(self._position + REQUEST_BYTES, self._stop)
        try:
            data = self._backend.read_range(self._path, self._position, stop)
        except Exception:
            if self._backend.size(self._path) > self._position:
                raise
            data = b""  # each store has its own error for a range past the end
        self._position = stop if len(data) == stop - self._position else self._stop
        self._held = io.BytesIO(data)
        return self._held.readinto(buffer)
