"""Getting a function that was given to `launch` to the workers."""

import linecache
import os
import sys
from collections.abc import Callable
from pathlib import Path

from shardpoint.errors import UsageError
from shardpoint_orchestrator.config.file import SentFunction


def sent(function: Callable[..., object]) -> tuple[str, SentFunction]:
    """Gives its name for the config. One that no worker could import goes by value, with all that it refers to."""
    module, name = getattr(function, "__module__", None) or "__main__", getattr(function, "__name__", "")
    home = sys.modules.get(module)
    if module != "__main__" and getattr(home, "__spec__", None) and getattr(home, name, None) is function:
        return f"{module}:{name}", SentFunction()
    from ray import cloudpickle

    try:
        pickled = cloudpickle.dumps(function)
    except Exception as error:
        raise UsageError(
            f"train: the function refers to something that cannot be sent to the workers ({error}). Make datasets, "
            "models and open files inside it"
        ) from error
    entries = linecache.cache.items()
    cells = {os.path.abspath(path): "".join(one[2]).encode() for path, one in entries if len(one) == 4 and not one[1]}
    if os.path.isfile(script := getattr(sys.modules["__main__"], "__file__", None) or ""):
        cells[os.path.abspath(script)] = Path(script).read_bytes()
    return f"__main__:{name if name.isidentifier() else 'train'}", SentFunction(pickled, cells)
