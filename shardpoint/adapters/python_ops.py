"""Keeping tf.numpy_function from writing to memory that a snapshot is still copying.

TensorFlow copies a variable before an op writes to it while a read is held. But it hands Python functions the
variable's own memory, and what they write there it does not notice.
"""

import functools
import os
import threading
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.ops import script_ops

from shardpoint.adapters import private
from shardpoint.adapters.patches import Function, Patch

# By the event that ends each copy: where its tensors begin and end, or None if that was not worth finding out.
_copies: dict[threading.Event, list[tuple[int, int]] | None] = {}


def hold_back(tensors: Iterable[tf.Tensor]) -> Callable[[], None]:
    """Makes a Python op wait if it gets the memory of one of these tensors, until the result has been called."""
    _install()
    ended, on_host = threading.Event(), (one for one in tensors if private.is_host(one.backing_device))
    _copies[ended] = [_span(private.host_view(one)) for one in on_host] if script_ops._py_funcs.size() else None

    def release() -> None:
        del _copies[ended]
        ended.set()

    return release


def _span(array: Any) -> tuple[int, int]:
    return array.ctypes.data, array.ctypes.data + array.nbytes


def _waiting(stock: Function) -> Function:
    def call(registry: object, token: bytes, device: str, args: list[object]) -> object:
        for ended, spans in list(_copies.items()):
            given = [one.ctypes.data for one in args if isinstance(one, np.ndarray)]
            if spans is None or any(start <= address < end for address in given for start, end in spans):
                ended.wait()
        return stock(registry, token, device, args)

    return call


@functools.cache
def _install() -> None:
    Patch.PYTHON_OP.keep(_waiting)
    os.register_at_fork(after_in_child=_copies.clear)  # a child has none of the threads that would end them
