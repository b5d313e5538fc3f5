"""`recovery.retry_on`: which exceptions of the training function a run recovers from."""

import builtins
import functools
import pkgutil
import re
from collections.abc import Iterator, Sequence
from types import ModuleType

from shardpoint.errors import ConfigKeyError, ShardpointError

Kinds = tuple[type[BaseException], ...]

# TensorFlow turns an exception in a py_function or a generator into an error of its own, and quotes it.
_LAST_LINE = re.compile(r"^(?:[\w<>]+\.)*(\w+)(?:: .*)?$", re.MULTILINE)


def kinds_named(names: Sequence[str], module: ModuleType | None) -> Kinds:
    """A name means what it would in the training module, or else is one to import."""
    return tuple(_kind_named(name, module) for name in names)


def _kind_named(name: str, module: ModuleType | None) -> type[BaseException]:
    first, *rest = name.split(".")
    try:
        known = {**vars(builtins), **(vars(module) if module else {})}
        kind = functools.reduce(getattr, rest, known[first])
    except (KeyError, AttributeError):
        try:
            kind = pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError):
            kind = None
    if not (isinstance(kind, type) and issubclass(kind, BaseException)):
        raise ConfigKeyError.at(
            ("recovery", "retry_on"),
            f"{name} is no exception that the training module knows. Give another module's by its "
            "full name, such as requests.exceptions.ConnectionError",
        )
    return kind


def reason_to_retry(error: BaseException, kinds: Kinds) -> str | None:
    """Gives the exception in a line, if it is of one of these kinds."""
    if isinstance(error, kinds) and not isinstance(error, ShardpointError):
        return f"{type(error).__name__}: {error}".partition("\n")[0].removesuffix(": ")
    _, is_quoted, quoted = str(getattr(error, "message", "")).rpartition("Traceback (most recent call last):")
    line = _LAST_LINE.search(quoted) if is_quoted else None
    return line[0] if line and line[1] in {kind.__name__ for kind in _with_subclasses(kinds)} else None


def _with_subclasses(kinds: Sequence[type]) -> Iterator[type]:
    for kind in kinds:
        yield kind
        yield from _with_subclasses(kind.__subclasses__())
