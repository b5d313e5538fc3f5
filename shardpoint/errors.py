"""The errors that Shardpoint raises. Each takes one message, so that it survives a trip between processes."""

import difflib
from collections.abc import Iterable


class ShardpointError(Exception):
    """Base of every error that Shardpoint raises."""


class UsageError(ShardpointError):
    """A config, argument or call is wrong."""


class ConfigKeyError(ShardpointError):
    """The training function and the config do not fit. The text begins with the key and a colon."""


class StorageError(ShardpointError):
    """The store failed or refused. This says nothing about the stored bytes."""


class MissingError(StorageError):
    """The store answered that a file is not there."""


class DamagedError(ShardpointError):
    """Stored bytes are not the ones that were written."""


class PeerError(ShardpointError):
    """Another worker could not read its part of a checkpoint. That worker has the reason."""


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


class TrainingError(ShardpointError):
    """The training function raised. The text has the worker's traceback."""


class NotFiniteError(ShardpointError):
    """A weight has turned NaN or infinite."""


class TimedOutError(ShardpointError, TimeoutError):
    """A wait has ended with nothing new."""


def plain(error: BaseException) -> ShardpointError:
    """Without its cause, and as one of these classes: AutoGraph raises subclasses that no other process has."""
    for kind in type(error).__mro__:
        if kind.__module__ == __name__:
            return kind(str(error))  # type: ignore[no-any-return]
    return ShardpointError(f"{type(error).__name__}: {error}")


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Gives a sentence for a message about a name that does not exist."""
    known = list(choices)
    close = difflib.get_close_matches(word, known, n=1)
    return f"Did you mean {close[0]}?" if close else f"There are: {', '.join(known) or 'none'}"
