"""Checksums of the program's own source files, by which the coordinator notices an edit during a run."""

import contextlib
import os
import sys
import threading
import time
from pathlib import Path
from types import ModuleType

from crc32c import crc32c

from shardpoint.protocol.messages import Imported


class Sources:
    """Follows the training module, wherever it lies, and the modules that were imported from the config's folder."""

    def __init__(self, function: str, folder: str) -> None:
        self._module, self._folder = function.partition(":")[0], os.path.abspath(folder) + os.sep
        self._seen: dict[str, float | None] = {}  # by the path of every module: when it was last changed
        self._checksums: dict[str, int] = {}  # by path
        self._told: set[str] = set()
        self._began = time.time()
        self._lock = threading.Lock()

    def note(self) -> None:
        """Takes the checksums of what has been imported since the last call."""
        with self._lock:
            for name, module in list(sys.modules.items()):
                path = vars(module).get("__file__") if type(module) is ModuleType else None
                if not isinstance(path, str) or path in self._seen:
                    continue
                self._seen[path] = _changed_at(path)
                shown = path.removeprefix(self._folder)
                is_ours = name == self._module or (shown != path and "-packages" not in shown)  # such as a .venv's
                if is_ours and (checksum := _checksum(path)) is not None:
                    self._checksums[path] = checksum

    def newly_imported(self) -> Imported:
        self.note()
        fresh, self._told = self._checksums.keys() - self._told, set(self._checksums)
        return Imported({path.removeprefix(self._folder): self._checksums[path] for path in fresh})

    def have_changed(self) -> bool:
        """Tells whether any module was edited since it was imported, or one of the program's own while it was."""
        self.note()
        seen = dict(self._seen)
        is_late = any(self._began < (seen[path] or 0) <= time.time() for path in list(self._checksums))
        return is_late or any(_changed_at(path) != then for path, then in seen.items())


def _changed_at(path: str) -> float | None:
    with contextlib.suppress(OSError):
        return os.stat(path).st_mtime
    return None


def _checksum(path: str) -> int | None:
    with contextlib.suppress(OSError):
        return crc32c(Path(path).read_bytes())
    return None
