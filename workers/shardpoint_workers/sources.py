"""The program's own source files as they were when the command began, which every worker of that command runs.

The coordinator reads those in the config's folder at its start. Any other is kept as the first worker imports it. Files
keep their paths, so `__file__` and tracebacks are as usual.
"""

import contextlib
import functools
import importlib.util
import itertools
import linecache
import logging
import os
import re
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

import shardpoint
from shardpoint.protocol.messages import Imported

logger = logging.getLogger("shardpoint")

Code = dict[str, bytes]  # by absolute path

_LIBRARY = tuple(
    one + os.sep
    for one in (sysconfig.get_path("stdlib"), os.path.dirname(__file__), os.path.dirname(shardpoint.__file__))
)
_ENVIRONMENTS = {"pyvenv.cfg", "conda-meta"}  # what marks the folder of one
_ENTRIES_A_FOLDER, _ENTRIES, _BYTES = 2_000, 50_000, 64 << 20  # beyond which it is data, and not searched


def read_code(folder: Path) -> Code:
    """Reads the modules that could be imported from a folder, the nearest first."""
    code, folders, entries, size = Code(), deque([folder]), 0, 0
    while folders and entries < _ENTRIES and size < _BYTES:
        with contextlib.suppress(OSError), os.scandir(current := folders.popleft()) as scan:
            found = list(itertools.islice(scan, _ENTRIES if current == folder else _ENTRIES_A_FOLDER))
            entries += len(found)
            for entry in found if current == folder or _ENVIRONMENTS.isdisjoint(one.name for one in found) else ():
                with contextlib.suppress(OSError):
                    if entry.name.endswith(".py") and entry.is_file():
                        code[os.path.abspath(entry)] = source = Path(entry).read_bytes()
                        size += len(source)
                    elif entry.name.isidentifier() and entry.name != "node_modules" and entry.is_dir():
                        folders.append(Path(entry))
    return code


def is_own(path: str) -> bool:
    is_generated = os.path.basename(path).startswith("__autograph_generated")
    return not (path.startswith(_LIBRARY) or bool(re.search(r"/(site|dist)-packages/", path)) or is_generated)


class Sources:
    def __init__(self, tell: Callable[[Imported], None]) -> None:
        self._code, self._tell = Code(), tell

    def take(self, code: Code) -> bool:
        """Gives whether this process can still run that code, which it cannot once it has imported other."""
        return all(self._code.setdefault(path, source) == source for path, source in code.items())

    def install(self) -> None:
        stock, stock_lines = SourceFileLoader.get_code, linecache.updatecache

        @functools.wraps(stock)
        def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
            path = os.path.abspath(loader.path)
            if not is_own(path):
                return stock(loader, name)
            return loader.source_to_code(self._source(path), loader.path)

        def lines(filename: str, module_globals: dict[str, Any] | None = None) -> list[str]:
            """AutoGraph compiles a function anew from these, and has them read again first."""
            if (source := self._code.get(os.path.abspath(filename))) is None:
                return stock_lines(filename, module_globals)
            found = [f"{line}\n" for line in importlib.util.decode_source(source).split("\n")]
            linecache.cache[filename] = len(source), None, found, filename
            return found

        linecache.updatecache = lines
        SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]
        sys.meta_path.insert(0, self)

    def _source(self, path: str) -> bytes:
        if path not in self._code:
            self._tell(Imported({path: self._code.setdefault(path, Path(path).read_bytes())}))
        elif not os.path.isfile(path) or Path(path).read_bytes() != self._code[path]:
            logger.info("%s has been edited. This command goes on with the code that it began with", path)
        return self._code[path]

    def find_spec(self, name: str, folders: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        """Finds a module whose file has since been removed."""
        for folder in sys.path if folders is None else folders:
            stem = os.path.abspath(os.path.join(folder, name.rpartition(".")[2]))
            for path, within in ((os.path.join(stem, "__init__.py"), [stem]), (f"{stem}.py", None)):
                if path in self._code and not os.path.exists(path):
                    return importlib.util.spec_from_file_location(name, path, submodule_search_locations=within)
        return None
