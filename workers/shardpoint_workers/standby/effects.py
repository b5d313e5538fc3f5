"""Stopping a standby before it does anything that the worker beside it, or the world, could notice.

Python's audit events show what goes through Python. Native code shows none, so the calls that lead to it are known by
name for the libraries that every worker has. With any other native library, the standby goes no further.
"""

import importlib.machinery
import os
import sys
import tempfile
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

_CHANGING = {"os.remove", "os.rmdir", "os.rename", "os.link", "os.symlink", "os.truncate", "os.chmod", "os.chown"}
_CHANGING |= {"os.utime", "os.mkdir", "shutil.rmtree", "sqlite3.connect", "open"}
_STARTING = {"subprocess.Popen", "os.system", "os.exec", "os.fork", "os.forkpty", "os.posix_spawn", "os.kill"}
_CALLING_OUT = {"socket.connect", "socket.sendto", "socket.bind"}
_TEMPORARY = {"tempfile.mkstemp", "tempfile.mkdtemp"}
_WATCHED = frozenset({*_CHANGING, *_STARTING, *_CALLING_OUT, *_TEMPORARY, "import"})

# By package: its Python functions whose native code writes, or has another process work.
_WRITERS = {
    "tensorflow": "_prewrite_check delete_file_v2 delete_recursively_v2 create_dir_v2 recursive_create_dir_v2 copy_v2 "
    "rename_v2 write_file save_v2 merge_v2_checkpoints create_summary_file_writer save_dataset_v2 snapshot_dataset_v2 "
    "TFRecordWriter.__init__ start_server",
    "multiprocessing": "BaseProcess.start spawnv_passfds",
    "h5py": "make_fid",
    "pyarrow": "ParquetWriter.__init__ write_dataset write_feather new_file new_stream",
    "safetensors": "save_file",
    "sentencepiece": "_Train",
    "fsspec": "sync",
    "grpc": "Channel.__init__",
    "ray": "RemoteFunction._remote ActorClass._remote ActorMethod._remote",
    "shardpoint": "Store.write Store.create Store.delete",
}
# These have native code that computes, and that leaves files to Python or to the functions above.
_COMPUTING = (
    "PIL charset_normalizer contourpy kiwisolver markupsafe matplotlib numba llvmlite pandas regex safetensors scipy "
    "sentencepiece skimage sklearn tensorflow_text xxhash yaml pyarrow aiohttp frozenlist multidict "
    "propcache yarl psutil google wrapt"
)

_WRITING_PARTS = ("pyarrow._csv", "pyarrow._orc")


class Effects:
    """`stop` takes a reason, and returns once the standby is needed. `is_needed` tells whether it is by now."""

    def __init__(self, stop: Callable[[str], object], is_needed: Callable[[], bool]) -> None:
        self._stop, self._is_needed = stop, is_needed
        self._harmless = {
            *sys.stdlib_module_names,
            *_COMPUTING.split(),
            *(one.partition(".")[0] for one in _native_modules()),
        }
        self._private = [os.devnull]  # paths that only this process knows, with all below them
        self._verdicts: dict[CodeType, bool] = {}

    def begin(self) -> None:
        """Watches the calling thread, and those that begin from now on."""
        tempfile.gettempdir()  # which tries to write there
        for module in sorted(_native_modules()):
            self._before_native(module)
        ours = {thread.ident for thread in threading.enumerate()} - {threading.get_ident()}

        def audit(event: str, args: tuple[Any, ...]) -> None:
            if event in _WATCHED and not self._is_needed() and threading.get_ident() not in ours:
                self._audit(event, args)

        sys.addaudithook(audit)
        threading.settrace(self._on_call)
        sys.settrace(self._on_call)

    def _before_native(self, module: str) -> None:
        if (package := module.partition(".")[0]) not in self._harmless or module in _WRITING_PARTS:
            self._stop(f"the program has imported {package}, whose native code could write files unseen")

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event in _TEMPORARY:
            self._private.append(os.fsdecode(args[0]))
        elif event == "import":
            self._before_native(args[0] if args[1] else "sys")  # only a native module comes with its file
        elif event in _STARTING:
            self._stop("the function starts or signals a process")
        elif event in _CALLING_OUT:
            is_probe = event == "socket.bind" and isinstance(args[1], tuple) and not args[1][1]
            if not is_probe and threading.current_thread().name != "fsspecIO":  # whose callers are watched
                self._stop("the function uses the network")
        elif event in ("os.remove", "os.rmdir") and args[1] != -1:  # within shutil.rmtree, which has its own event
            pass
        elif not isinstance(args[0], int) and (event != "open" or args[2] & (os.O_WRONLY | os.O_RDWR)):
            for path in map(os.fsdecode, args[: 2 if event in ("os.rename", "os.link", "os.symlink") else 1]):
                is_there = event in ("os.mkdir", "open") and os.path.isdir(path)
                if not (is_there or "__pycache__" in path or path.startswith(tuple(self._private))):
                    self._stop(f"the function writes {path}")

    def _on_call(self, frame: FrameType, event: str, argument: object) -> None:
        if self._is_needed():
            sys.settrace(None)
            return
        if (code := frame.f_code) not in self._verdicts:
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            names = _WRITERS.get(package, "").split()
            self._verdicts[code] = code.co_name in names or code.co_qualname in names
        if self._verdicts[code] and not _only_reads(frame):
            self._stop(f"the function calls {frame.f_globals['__name__']}.{code.co_qualname}")


def _only_reads(frame: FrameType) -> bool:
    if frame.f_code.co_name == "make_fid":
        return bool(frame.f_locals["mode"] == "r")
    caller = frame.f_back if frame.f_code.co_name == "sync" else None
    while caller and not str(caller.f_globals.get("__name__")).startswith("shardpoint.stores."):
        caller = caller.f_back
    return caller is not None  # Our stores are watched where they write.


def _native_modules() -> set[str]:
    suffixes = tuple(importlib.machinery.EXTENSION_SUFFIXES)
    files = (
        (name, vars(module).get("__file__"))
        for name, module in list(sys.modules.items())
        if hasattr(module, "__dict__")
    )
    return {name for name, file in files if isinstance(file, str) and file.endswith(suffixes)}
