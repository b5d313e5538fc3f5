"""Keeping Python's garbage collector out of work that makes a few objects for every variable."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Those objects would set off full collections, of 0.2 s each with TensorFlow imported.

    Only for work that the program waits for: in the background, it would undo the program's own setting.
    """
    if not gc.isenabled():  # by the program or by another thread, which then turns it on again
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
