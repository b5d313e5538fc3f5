"""The errors that Shardpoint raises.

Each is made from one message, which is how pickle and AutoGraph make it again. What code needs to know of an error is
in its attributes, and never taken from that message.
"""

import difflib
from collections.abc import Iterable, Sequence
from typing import Self


class ShardpointError(Exception):
    """Every error that Shardpoint raises is one of these."""

    def reworded(self, message: str) -> Self:
        """Gives the same error with another message."""
        error = type(self)(message)
        vars(error).update(vars(self))
        return error


class UsageError(ShardpointError):
    """A config, argument or call is wrong."""


class ConfigKeyError(ShardpointError):
    """The training function and the config do not fit."""

    key: tuple[str, ...] = ()

    @classmethod
    def at(cls, key: tuple[str, ...], problem: str) -> Self:
        error = cls(f"{'.'.join(key)}: {problem}")
        error.key = key
        return error


class StorageError(ShardpointError):
    """The store failed or refused. This says nothing about the stored bytes."""


class MissingError(StorageError):
    """The store answered that a file is not there."""


class DamagedError(ShardpointError):
    """Stored bytes are not the ones that were written."""

    file: str | None = None  # the URL of the data file, where one is to blame

    @classmethod
    def of(cls, file: str, problem: str) -> Self:
        error = cls(f"{file} {problem}")
        error.file = file
        return error


class PeerError(ShardpointError):
    """Another worker has died, or could not read its part of a checkpoint. That worker has the reason."""


class RemovedError(ShardpointError):
    """The run's writer removed a checkpoint while it was being read."""


class VersionError(ShardpointError):
    """A file is in a format that this release does not read."""


class ReplacedError(ShardpointError):
    """A newer writer has claimed the run."""


class MismatchError(ShardpointError, AssertionError):
    """The program's objects and the checkpoint do not fit each other."""


class DivergedError(ShardpointError):
    """Replicas that must be equal are not."""

    ranks: Sequence[int] = ()  # of the workers that the message names

    @classmethod
    def among(cls, ranks: Iterable[int], message: str) -> Self:
        error = cls(message)
        error.ranks = sorted(set(ranks))
        return error


class TrainingError(ShardpointError):
    """The training function raised. The text has the worker's traceback."""


class NotFiniteError(ShardpointError):
    """A weight has turned NaN or infinite."""


class TimedOutError(ShardpointError, TimeoutError):
    """A wait has ended with nothing new."""


def plain(error: BaseException) -> ShardpointError:
    """Copies an error without its cause, for another process, which lacks the subclasses that AutoGraph raises."""
    for kind in type(error).__mro__:
        if issubclass(kind, ShardpointError) and kind.__module__ == __name__:
            copy = kind(str(error))
            vars(copy).update({name: value for name, value in vars(error).items() if hasattr(kind, name)})
            return copy
    return ShardpointError(f"{type(error).__name__}: {error}")


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Gives a sentence for a message about a name that does not exist."""
    known = list(choices)
    close = difflib.get_close_matches(word, known, n=1)
    return f"Did you mean {close[0]}?" if close else f"There are: {', '.join(known) or 'none'}"
