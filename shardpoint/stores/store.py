"""A folder in any store, with retries under a deadline and errors that name the file."""

import contextlib
import math
import os
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import tenacity

from shardpoint.errors import DamagedError, MissingError, ShardpointError, StorageError, UsageError
from shardpoint.stores.backend import Backend, Bytes, NoCreateError, Readable
from shardpoint.stores.backoff import jittered
from shardpoint.stores.local import LocalBackend
from shardpoint.stores.urls import Url, local_path, without_password

T = TypeVar("T")
Options = Mapping[str, Any] | None

_REQUEST_TIMEOUT = 30.0
_TIMEOUTS_IN_A_DEADLINE = 4
_FIRST_CONTACT_SECONDS = 8.0  # a store that has never answered is more likely mistyped than busy
# By scheme: the backend, and the extra that installs its library. By name, so that a local run imports none of them.
_KINDS = {
    **dict.fromkeys(["s3", "s3a"], ("shardpoint.stores.s3:S3Backend", None)),
    **dict.fromkeys(["gs", "gcs"], ("shardpoint.stores.gcs:GcsBackend", "gcs")),
    **dict.fromkeys(["az", "abfs", "abfss"], ("shardpoint.stores.azure:AzureBackend", "azure")),
}
_ANY = "shardpoint.stores.remote:FsspecBackend", None


def open_store(url: Url, storage_options: Options = None) -> "Store":
    options = dict(storage_options or {})
    timeout = options.pop("request_timeout", _REQUEST_TIMEOUT)
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise UsageError("the storage option request_timeout must be a positive number of seconds")
    if not os.fspath(url):
        raise UsageError("the URL is empty")
    path = local_path(url)
    if path:
        return Store(LocalBackend(path), path, timeout)
    url = os.fspath(url).rstrip("/")
    scheme = url.partition(":")[0]
    shown = without_password(url)
    kind, extra = _KINDS.get(scheme, _ANY) if "::" not in url.partition("://")[0] else _ANY
    try:
        return Store(pkgutil.resolve_name(kind)(url, options, timeout), shown, timeout)
    except ImportError as error:
        hint = f"Install Shardpoint with its [{extra}] extra" if extra else error
        raise UsageError(f"{scheme}:// needs a package that is not installed. {hint}") from error
    except (TypeError, ValueError) as error:
        raise UsageError(f"cannot open {shown}: {error}") from error


def fill(stream: Readable, buffer: memoryview) -> None:
    """Reads until the buffer is full. An EOFError means that the file is too short."""
    while len(buffer):
        count = stream.readinto(buffer)
        if not count:
            raise EOFError
        buffer = buffer[count:]


class Store:
    def __init__(self, backend: Backend, url: str, timeout: float = _REQUEST_TIMEOUT) -> None:
        self.backend = backend
        self.url = url
        self._deadline = timeout * _TIMEOUTS_IN_A_DEADLINE
        self._has_answered = False

    def url_of(self, path: str) -> str:
        return f"{self.url.rstrip('/')}/{path}" if path else self.url

    def retry(self, verb: str, path: str, call: Callable[[], T]) -> T:
        def is_passing(error: BaseException) -> bool:
            ours = isinstance(error, ShardpointError | NoCreateError)
            if not isinstance(error, Exception) or ours:
                return False
            self._has_answered |= self.backend.throttled(error)  # as it may be when hundreds of workers begin at once
            return self.backend.passing(error)

        def is_out_of_time(state: tenacity.RetryCallState) -> bool:
            limit = self._deadline if self._has_answered else min(self._deadline, _FIRST_CONTACT_SECONDS)
            # One stall or one long upload may outlast the deadline by itself.
            return state.attempt_number > 1 and (state.seconds_since_start or 0) >= limit

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(is_passing),
            wait=jittered(0.05, self._deadline / 12),
            stop=is_out_of_time,
            reraise=True,
        )
        try:
            result = retrying(call)
        except (ShardpointError, NoCreateError):
            raise
        except Exception as error:
            kind = MissingError if isinstance(error, FileNotFoundError) else StorageError
            reason = getattr(error, "strerror", None) or str(error) or "no answer in time"
            raise kind(f"cannot {verb} {self.url_of(path)}: {reason}") from error
        self._has_answered = True
        return result

    def size(self, path: str) -> int:
        return self.retry("read", path, lambda: self.backend.size(path))

    def exists(self, path: str) -> bool:
        with contextlib.suppress(MissingError):
            return self.size(path) >= 0
        return False

    def version(self, path: str) -> str:
        return self.retry("read", path, lambda: self.backend.version(path))

    def inode(self, path: str) -> int | None:
        """Gives None for a file that is absent."""
        with contextlib.suppress(MissingError):
            return self.retry("read", path, lambda: self.backend.inode(path))
        return None

    def stream(self, path: str, start: int, size: int, consume: Callable[[Readable], T]) -> T:
        """Hands a range to `consume`, from its start again after a fault."""

        def once() -> T:
            with self.backend.open(path, start, size) as stream:
                try:
                    return consume(stream)
                except EOFError:
                    raise DamagedError.of(self.url_of(path), "is cut short") from None

        return self.retry("read", path, once)

    def read_range(self, path: str, start: int, size: int) -> bytes:
        # A BytesIO would spare the copy, but Python 3.12.1 crashes when it collects a view of one from a traceback.
        data = bytearray(size)
        if size:
            self.stream(path, start, size, lambda stream: fill(stream, memoryview(data)))
        return bytes(data)

    def read_ranges(self, path: str, starts: Sequence[int], stops: Sequence[int]) -> list[bytes]:
        """On a disk it opens the file once, and a range past the end is short."""
        spans = list(zip(starts, stops, strict=True))
        if self.backend.remote:
            return [self.read_range(path, start, stop - start) for start, stop in spans]

        def read(file: Any) -> list[bytes]:
            return [os.pread(file.fileno(), stop - start, start) for start, stop in spans]

        return self.stream(path, 0, max(stops), read)

    def read(self, path: str, limit: float = math.inf) -> bytes:
        size = self.size(path)
        if size > limit:
            raise DamagedError(f"{self.url_of(path)} has {size:,} bytes, over the limit of {limit:,} for its kind")
        return self.read_range(path, 0, size)

    def write(self, path: str, data: Bytes) -> None:
        self.retry("write", path, lambda: self.backend.write(path, data))

    def create(self, path: str, data: bytes) -> bool:
        """Gives False where the path is taken, which after a lost reply may be by this very call."""

        def once() -> bool:
            try:
                self.backend.create(path, data)
            except FileExistsError:
                return False
            return True

        return self.retry("write", path, once)

    def names(self, folder: str = "") -> list[str]:
        try:
            return sorted(self.retry("list", folder, lambda: self.backend.names(folder)))
        except MissingError as error:  # the bucket, since an absent folder is an empty one
            raise StorageError(str(error)) from error

    def delete(self, path: str) -> None:
        self.retry("delete", path, lambda: self.backend.delete(path))

    def uploads(self) -> list[tuple[str, str]]:
        return self.retry("list the unfinished uploads of", "", lambda: list(self.backend.uploads()))

    def abort(self, path: str, upload: str) -> None:
        with contextlib.suppress(MissingError):
            self.retry("abort the upload of", path, lambda: self.backend.abort(path, upload))
