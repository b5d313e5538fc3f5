"""Exchanging two local folders in one step, which Linux can do and Python's `os` cannot."""

import ctypes
import os
from pathlib import Path

_CURRENT_FOLDER, _EXCHANGE = -100, 2  # AT_FDCWD and RENAME_EXCHANGE


def swap(a: Path, b: Path) -> bool:
    """Gives False, with nothing changed, where the system or the file system cannot swap."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return bool(rename and not rename(_CURRENT_FOLDER, os.fsencode(a), _CURRENT_FOLDER, os.fsencode(b), _EXCHANGE))
