"""Checksums of the program's own source files, by which the coordinator notices an edit during a run."""

import contextlib
import os
import sys
from pathlib import Path
from types import ModuleType

from crc32c import crc32c

from shardpoint.training.messages import Imported


class Sources:
    """The training module, wherever it lies, and the modules that were imported from the config's folder."""

    def __init__(self, function: str, folder: str) -> None:
        self._module, self._folder = function.partition(":")[0], os.path.abspath(folder) + os.sep
        self._seen: set[str] = set()

    def newly_imported(self) -> Imported:
        found = {}
        for name, module in list(sys.modules.items()):
            path = vars(module).get("__file__") if type(module) is ModuleType else None
            if not isinstance(path, str) or path in self._seen:
                continue
            self._seen.add(path)
            shown = path.removeprefix(self._folder)
            if name == self._module or (shown != path and "-packages" not in shown):  # such as a .venv's
                with contextlib.suppress(OSError):
                    found[shown] = crc32c(Path(path).read_bytes())
        return Imported(found)
