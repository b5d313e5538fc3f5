"""What a worker tells the coordinator of an exception in the training function."""

import itertools
import re
import traceback

import tensorflow as tf

from shardpoint.errors import ShardpointError, TrainingError, UsageError, plain
from shardpoint.protocol.messages import Failed
from shardpoint_workers.frames import frame_at
from shardpoint_workers.retries import Kinds, reason_to_retry

_FROM_A_LOST_PEER = (
    tf.errors.UnavailableError,
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
    tf.errors.InternalError,
    tf.errors.UnknownError,
)
_STYLE = re.compile(r"\x1b\[\d+m")  # of Keras's messages
_PREAMBLE = re.compile(r"(\w+: )?Exception encountered when calling|in user code:|File \"")
_QUOTED_FRAME = re.compile(r'File "(.*)", line (\d+), in (\S+)')
_CAUSE_CHARACTERS, _INNER_FRAMES = 500, 4
# For the errors that a script meets on its way to becoming a training function.
_HINTS = {
    r"Mixing different tf\.distribute\.Strategy|was not created in the distribution strategy": (
        "Make the model and the optimizer, and compile, inside `with run.strategy.scope():`"
    ),
    r"Attempt to convert a value \(PerReplica": "Keras's own model.fit fails on several workers. Use run.fit",
    r"all-reduce does not support datatype": "On a GPU, cast int32 to int64 and bfloat16 to float32 before you reduce",
}


def failure_of(error: BaseException, retried: Kinds, has_peers: bool, train: str) -> Failed:
    if isinstance(error, ShardpointError):
        is_located = isinstance(error, UsageError) and "in user code" not in str(error)
        return Failed(plain(error).reworded(f"{error}{_own_line(error, train) * is_located}"))
    in_python = "Traceback (most recent call last)" in getattr(error, "message", "")  # from a py_function
    is_refused = "does not support datatype" in str(error)  # by a GPU's all-reduce, as an InternalError
    is_passing = isinstance(error, _FROM_A_LOST_PEER) and not (in_python or is_refused)
    text = _STYLE.sub("", _traceback(error, train))
    hints = [hint for sign, hint in _HINTS.items() if re.search(sign, text)]
    lines = [f"the training function raised {_cause(error)}{_own_line(error, train)}", text, *hints]
    from_op = isinstance(error, tf.errors.OpError) and has_peers
    return Failed(TrainingError("\n".join(lines)), from_op, is_passing, retry=reason_to_retry(error, retried))


def _cause(error: BaseException) -> str:
    """Keras, AutoGraph and TensorFlow's runtime each put their own preamble before it."""
    lines = [line.strip() for line in _STYLE.sub("", str(error)).partition("[[{{node")[0].splitlines() if line.strip()]
    if lines and lines[0].startswith("Graph execution error"):
        tells = [n for n, line in enumerate(lines) if line.startswith("Traceback")]
        lines = lines[tells[0] - 1 :] if tells else lines[-1:]
    plain_lines = (line for line in lines if not _PREAMBLE.match(line))
    inner = next((line for line in lines if re.match(rf"{type(error).__name__}: (?!Exception enc)", line)), None)
    return inner or ": ".join([type(error).__name__, *itertools.islice(plain_lines, 1)])[:_CAUSE_CHARACTERS]


def _own_line(error: BaseException, train: str) -> str:
    """Gives the program's innermost line. In a traced function, only the message knows it."""
    places = [(one.filename, one.lineno or 0, one.name) for one in traceback.extract_tb(error.__traceback__)]
    if "in user code" in str(error):
        places += [(file, int(line), name) for file, line, name in _QUOTED_FRAME.findall(str(error))]
    own = [frame for place in places if (frame := frame_at(*place, train)).is_own]
    return f"\n  in {own[-1]}" if own else ""


def _traceback(error: BaseException, train: str) -> str:
    """Keeps the program's own frames and the innermost others. `run --debug` shows all."""
    shown = traceback.TracebackException.from_exception(error)
    frames = [one for one in shown.stack if "__autograph_generated" not in one.filename]
    inner = len(frames) - (0 if "in user code" in str(error) else _INNER_FRAMES)
    own = [frame_at(one.filename, 0, one.name, train).is_own for one in frames]
    first = own.index(True) if True in own else 0
    shown.stack[:] = [one for n, one in enumerate(frames) if own[n] or n >= max(inner, first)]
    return "".join(shown.format()).rstrip()
