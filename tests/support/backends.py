"""Backends that count, crash and lose replies."""

import contextlib
import io
import threading

from shardpoint.stores.store import Store


class Crash(BaseException):
    """The process is gone: nothing after this call happens."""


class Intercepted:
    """Passes each call through `around(name, args, call)`."""

    def __init__(self, backend, around):
        self._backend, self._around = backend, around

    def __getattr__(self, name):
        method = getattr(self._backend, name)
        if name in ("remote", "links", "passing", "throttled"):
            return method
        return lambda *args: self._around(name, args, lambda: method(*args))


def intercepted(store, around, timeout=30):
    return Store(Intercepted(store.backend, around), store.url, timeout)


def crashing(store, at, after_effect):
    calls, lock = iter(range(1 << 30)), threading.Lock()

    def around(name, args, call):
        with lock:
            number = next(calls)
            if number < at:
                return call()
            if number == at and after_effect:
                with contextlib.suppress(OSError):
                    call()
            raise Crash

    return intercepted(store, around)


class Memory:
    """An object store in a dict."""

    remote = links = False

    def __init__(self):
        self.files = {}

    def _get(self, path):
        if path not in self.files:
            raise FileNotFoundError(path)
        return self.files[path]

    def size(self, path):
        return len(self._get(path))

    def open(self, path, start, size):
        return io.BytesIO(self._get(path)[start : start + size])

    def write(self, path, data):
        self.files[path] = bytes(data)

    def copy(self, source, path, size):
        self.files[path] = self._get(source)

    def create(self, path, data):
        if self.files.setdefault(path, data) is not data:
            raise FileExistsError(path)

    def names(self, folder):
        prefix = f"{folder}/" if folder else ""
        inside = (path[len(prefix) :].partition("/") for path in list(self.files) if path.startswith(prefix))
        return list({name + slash for name, slash, _ in inside})

    def delete(self, path):
        self.files.pop(path, None)

    def uploads(self):
        return iter(())

    def throttled(self, error):
        return False

    def passing(self, error):
        return False
