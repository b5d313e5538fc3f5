"""What a worker tells the coordinator of an exception in the training function."""

import os
import re
import traceback
from pathlib import Path

import tensorflow as tf

import shardpoint
from shardpoint.errors import ShardpointError, TrainingError, plain
from shardpoint.protocol.messages import Failed
from shardpoint_workers.retries import Kinds, reason_to_retry

_FROM_A_LOST_PEER = (
    tf.errors.UnavailableError,
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
    tf.errors.InternalError,
    tf.errors.UnknownError,
)
# For the errors that a script meets on its way to becoming a training function.
_HINTS = {
    r"Mixing different tf\.distribute\.Strategy|was not created in the distribution strategy": (
        "Make the model and the optimizer, and compile, inside `with run.strategy.scope():`"
    ),
    r"Attempt to convert a value \(PerReplica": "Keras's own model.fit fails on several workers. Use run.fit",
    r"all-reduce does not support datatype": "On a GPU, cast int32 to int64 and bfloat16 to float32 before you reduce",
}


def failure_of(error: BaseException, retried: Kinds, has_peers: bool) -> Failed:
    if isinstance(error, ShardpointError):
        return Failed(plain(error))
    in_python = "Traceback (most recent call last)" in getattr(error, "message", "")  # from a py_function
    is_refused = "does not support datatype" in str(error)  # by a GPU's all-reduce, as an InternalError
    is_passing = isinstance(error, _FROM_A_LOST_PEER) and not (in_python or is_refused)
    text = _traceback(error)
    lines = ["the training function raised:", text, *(hint for sign, hint in _HINTS.items() if re.search(sign, text))]
    from_op = isinstance(error, tf.errors.OpError) and has_peers
    return Failed(TrainingError("\n".join(lines)), from_op, is_passing, retry=reason_to_retry(error, retried))


def _traceback(error: BaseException) -> str:
    """Leaves out the frames before the user's first."""
    ours = (str(Path(__file__).parent) + os.sep, str(Path(shardpoint.__file__).parent) + os.sep, "<frozen")
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(ours):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()
