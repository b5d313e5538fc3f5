"""Where the threads of a worker are, as plain data."""

import linecache
import re
import sys
import traceback
from typing import NamedTuple

from shardpoint_workers.sources import is_own

_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    is_own: bool  # whether it is the program's, and no library's
    source: str = ""

    def __str__(self) -> str:
        return f"{self.function} at {self.file}:{self.line}" + f": {self.source}" * bool(self.source)


Stack = tuple[Frame, ...]  # the innermost first


def frame_at(file: str, line: int, function: str, train: str) -> Frame:
    """`train` names the training function, whose package may be installed like a library."""
    package = re.escape(re.split(r"[.:]", train)[0])
    is_installed = re.search(rf"-packages/{package}(/|\.py$)", file)
    own = bool(is_installed) or (is_own(file) and not file.startswith(("<frozen", "<string>")))
    return Frame(file, line, function, own, linecache.getline(file, line).strip() if own else "")


def of_threads(train: str) -> list[Stack]:
    return [
        tuple(frame_at(one.f_code.co_filename, line or 0, one.f_code.co_name, train) for one, line in frames)
        for frames in map(traceback.walk_stack, sys._current_frames().values())
    ]


def of_dump(text: str, train: str) -> list[Stack]:
    """Reads what faulthandler has printed."""
    threads = (_DUMPED_FRAME.findall(thread) for thread in text.split("(most recent call first):")[1:])
    return [tuple(frame_at(file, int(line), name, train) for file, line, name in thread) for thread in threads]
